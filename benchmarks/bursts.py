"""What bursts and hang-ups do to a running local cluster: `python -m benchmarks.bursts KEY KEY`.

Start the cluster with a file of two API keys that have no limits.
"""

import asyncio
import json
import resource
import sys
import time
from collections import Counter

import aiohttp

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.settings.loading import load_config
from sdcp.protocol.wire.identifiers import to_base64url

SHORT_REQUESTS, STREAMS, BURSTS, RESUMED = 1000, 400, 5, 8


class Client:
    def __init__(self, http, url, key):
        self._http, self._url = http, f"{url}/v1/completions"
        self._headers = {"Authorization": f"Bearer {key}"}

    async def ask(self, number, tokens):
        async with self._post(number, tokens, {}, stream=False) as reply:
            await reply.read()
            return reply.status, reply.headers.get("X-Request-Id")

    async def stream(self, number, tokens, after=None, most_tokens=None):
        """Return the token ids and the last event's id, hanging up after `most_tokens`."""
        received, event_id = [], after
        headers = {"Last-Event-ID": after} if after else {}
        async with self._post(number, tokens, headers, stream=True) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"id: "):
                    event_id = line[4:].strip().decode()
                elif line.startswith(b"data: {"):
                    received += json.loads(line[6:])["choices"][0]["token_ids"]
                    if most_tokens and len(received) >= most_tokens:
                        break
        return received, event_id

    def _post(self, number, tokens, headers, stream):
        body = {"prompt": f"Story {number}:", "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": stream, "sdcp": {"token_ids": True}}
        return self._http.post(self._url, json=body, headers=self._headers | headers)


async def short_requests(busy, other, console):
    started = time.monotonic()
    burst = [asyncio.create_task(busy.ask(number, 2)) for number in range(SHORT_REQUESTS)]
    waits = []
    while not all(task.done() for task in burst):
        started_before = len(await console.routers.sessions())
        ended_before, asked_at = sum(task.done() for task in burst), time.monotonic()
        status, answer = await other.ask(len(waits), 2)
        assert status == 200
        seconds = round(time.monotonic() - asked_at, 2)
        ended = sum(task.done() for task in burst) - ended_before
        # A router lists sessions in the order of their creation.
        names = [to_base64url(own.session) for own in await console.routers.sessions()]
        waits.append((names.index(answer.removeprefix("cmpl-")) - started_before, ended, seconds))
        await asyncio.sleep(1)
    return {
        "statuses": Counter(task.result()[0] for task in burst),
        "s": round(time.monotonic() - started),
        "another key's: of the burst, started ahead of it and ended meanwhile; seconds": waits,
    }


async def bursts_of_streams(client, console):
    lengths, started = Counter(), time.monotonic()
    for _ in range(BURSTS):
        answers = await asyncio.gather(*(client.stream(number, 8) for number in range(STREAMS)))
        lengths.update(len(tokens) for tokens, _ in answers)
    moved = sum(location.epoch > 1 for location in await console.routers.sessions())
    return {"lengths": lengths, "failed over": moved, "s": round(time.monotonic() - started)}


async def hang_ups(client, console, members, tokens=48):
    streams = (client.stream(number, tokens, most_tokens=2) for number in range(STREAMS))
    begun = await asyncio.gather(*streams)
    left_at, held = time.monotonic(), None
    while held != 0 and time.monotonic() - left_at < 60:
        instances = (await console.describe(members))["instances"]
        held = sum(instance["kv_pages"] or 0 for instance in instances)
    freed_s = round(time.monotonic() - left_at, 1)
    await asyncio.sleep(60)

    async def resumes_exactly(number):
        first, event_id = begun[number]
        rest, _ = await client.stream(number, tokens, after=event_id)
        return first + rest == (await client.stream(number, tokens))[0]

    exact = await asyncio.gather(*map(resumes_exactly, range(0, STREAMS, STREAMS // RESUMED)))
    return {"KV pages held": held, "after s": freed_s, "resumed exactly": Counter(exact)}


async def main(busy_key, other_key):
    home = Home.from_environment()
    config, members = load_config(home.operator_config), home.running_state().members
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**unlimited) as http, AdminClient(config) as console:
        busy, other = (Client(http, config.api.url, key) for key in (busy_key, other_key))
        print("Short requests:", await short_requests(busy, other, console), flush=True)
        print("Bursts of streams:", await bursts_of_streams(busy, console), flush=True)
        print("Hang-ups:", await hang_ups(busy, console, members), flush=True)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(main(*sys.argv[1:]))
