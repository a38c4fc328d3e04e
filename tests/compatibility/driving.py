"""Helpers that use any release as its users do, through the `sdcp` command and the OpenAI API."""

import json
import os
import random
import subprocess
import sys
from contextlib import asynccontextmanager
from enum import StrEnum
from pathlib import Path

import aiohttp
import psutil

from tests.compatibility.release import (
    COMMIT,
    LATER_COMMIT,
    release_python,
    runs_the_release,
)

API_KEY = "a-key-that-both-releases-know"
PAGE_TOKENS = 16
# This is several prefill chunks long, so its pages are published.
PROMPT = random.Random(0).choices(range(256), k=20 * PAGE_TOKENS + 1)
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.9, "top_k": 20, "top_p": 0.95}
SEEDED = SAMPLED | {"seed": 7}
# With tiny models, neither drafting nor fetching pages would be measured to pay.
LIMITS = {"back_off": False, "kv_cache": "always", "publish_share": 1}


class Version(StrEnum):
    OLD = "old"  # the first release
    LATER = "later"
    NEW = "new"  # this checkout

    @property
    def commit(self):
        return {OLD: COMMIT, LATER: LATER_COMMIT}.get(self)

    @property
    def python(self):
        return release_python(self.commit) if self.commit else Path(sys.executable)

    def command(self, *arguments):
        return list(map(str, [self.python, "-m", "sdcp", *arguments]))

    def sdcp(self, *arguments, **variables):
        command = self.command(*arguments)
        result = subprocess.run(command, env=environment(**variables), capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout) if "--json" in arguments else result.stdout.decode()

    def assert_runs_in(self, pid):
        """For a Triton server, this checks the Python process of each of its models."""
        process = psutil.Process(pid)
        hosts = process.children() if process.name() == "tritonserver" else [process]
        assert {runs_the_release(host.pid) for host in hosts} == {self != NEW}, process.cmdline()


OLD, LATER, NEW = Version


def environment(**variables):
    # Bytecode is allowed, or each of the many processes would compile the sources again.
    unwanted = ("SDCP_", "ETCD_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    return {k: v for k, v in os.environ.items() if not k.startswith(unwanted)} | variables


def assert_no_traceback(logs):
    for log in logs.glob("*.log"):
        before, found, after = log.read_text(errors="replace").partition("Traceback")
        assert not found, f"{log.name}: {before[-300:]}{found}{after[:3000]}"


def request(max_tokens, **options):
    body = {"prompt": PROMPT, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    return body | {"sdcp": {"token_ids": True, "background": True}} | options


def tokens_of(*replies):
    """Return the tokens of a whole answer, or of the chunks of a stream."""
    return [token for reply in replies for c in reply["choices"] for token in c["token_ids"]]


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


class Completions:
    """The route /v1/completions of one front end, and the routes of its answers."""

    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/v1/completions"

    @asynccontextmanager
    async def _open(self, path, body=None, last_event=None):
        headers = {"Authorization": f"Bearer {API_KEY}"}
        headers |= {"Last-Event-ID": last_event} if last_event else {}
        method = "GET" if body is None else "POST"
        async with aiohttp.request(method, self._url + path, json=body, headers=headers) as reply:
            assert reply.ok, await reply.text()
            yield reply

    async def call(self, path="", body=None):
        async with self._open(path, body) as reply:
            return await reply.json()

    async def create(self, body):
        return await self.call(body=body)

    async def begin(self, body):
        """Hang up once the answer has a token. Returns the last event's id and its chunk."""
        async with self._open("", body | {"stream": True}) as reply:
            async for event, chunk in _events(reply):
                if tokens_of(chunk):
                    return event, chunk
        raise AssertionError("the answer ended without a token")

    async def resume(self, event, chunk):
        """Take what `begin` returned, and give all the answer's tokens once it has ended."""
        async with self._open(f"/{chunk['id']}?stream=true", last_event=event) as reply:
            return tokens_of(chunk, *[later async for _, later in _events(reply)])


async def _events(reply):
    event = None
    async for line in reply.content:
        field, _, value = line.decode().strip().partition(": ")
        if field == "id":
            event = value
        elif field == "data" and value != "[DONE]":
            chunk = json.loads(value)
            assert "error" not in chunk, chunk
            yield event, chunk
