"""`make fuzz`: malformed and mutated messages at every role, while other sessions look on."""

import argparse
import asyncio
import json
import random
import shutil
import socket
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import aiohttp
import cbor2
import numpy as np
import psutil
from rich.progress import track

from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.certs import Authority
from sdcp.protocol.wire.codec import MEDIA_TYPE
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE, SPARSE_MEDIA_TYPE, QRows
from sdcp.runtime.ports import Request
from tests import tiny_models
from tests.cluster.harness import (
    Cluster,
    build_pair,
    eventually,
    peak_bytes,
    reset_peak,
    stored_statuses,
)
from tests.cluster.mutations import JSON_PIECES, TEXTS, mutated_bytes, mutated_cbor, mutated_json

DEADLINE_S = 30
API_DEADLINE_S = 120  # a request that is still valid may ask for a whole context of tokens
SPARE_MEMORY = 256 << 20
PROMPT = [10, 20, 30]
QUERIES = [*TEXTS, "0", "1", "-1", "1e3", "٣", "9" * 19, "9" * 30]


class Parties:
    """A certificate for each role. Their address is a port of ours that takes no connection."""

    def __init__(self, cluster, port):
        self.uris = {m.role: m.uri for m in reversed(cluster.members())}
        self.drafter, self.honest = (f"https://127.0.0.1:{port}/{name}" for name in "ab")
        authority = Authority(cluster.home.root / "certs/gateways")
        holders = {role: (role, self.drafter) for role in ("router", "frontend", "drafter")}
        self._transports = {
            name: Http2Transport(authority.issue(f"fuzz-{name}", *holder))
            for name, holder in (holders | {"honest": ("drafter", self.honest)}).items()
        }

    async def send(self, party, server, method, path, body=b"", media=MEDIA_TYPE, **query):
        body = body if isinstance(body, bytes) else cbor2.dumps(body)
        request = Request(method, path, query, body, media)
        response = await self._transports[party].send(
            self.uris.get(server, server), request, DEADLINE_S
        )
        assert response.status < 500, (server, request, response)
        return response

    async def read(self, *request, **query):
        response = await self.send(*request, **query)
        assert response.status == 200, response
        return cbor2.loads(response.body)

    def status(self, uri):
        status = {"instance": uri, "role": 1, "load": 0, "queue": 0, "ttl_ms": 500}
        return status | {"accept_milli": 1, "context": 9999, "capacity": 8, "boot_id": bytes(16)}


class FuzzedSession:
    """At a verifier, with us as its router and its drafter."""

    def __init__(self, parties, model, rng, rule, drafter=None):
        self.parties, self.drafter = parties, drafter or parties.drafter
        self.id = rng.randbytes(16)
        self.path = f"sessions/{to_base64url(self.id)}"
        sampling = {"temperature_milli": 900, "top_k": 40, "top_p_milli": 950, "seed": 1}
        contract = {"target": model.model, "tokenizer": model.tokenizer, "rule": rule}
        contract |= {"sampling": sampling, "m_max": 8, "max_new": 40, "stop": [258]}
        contract |= {"low_rounds": 30, "low_ratio": 10, "fallback": [1, 3, 2], "scope": bytes(16)}
        contract |= {"self_load": 100, "self_max": 2}
        self.common = {"session": self.id, "epoch": 1, "contract": contract, "prompt": PROMPT}
        self.state = {"round": 0, "committed": 0, "digest": bytes(32), "state": 5}

    def opening(self):
        options = {"logprobs": 1, "background": False}
        return self.common | {"commit_log": f"etcd://local/{self.path}", "options": options}

    def assignment(self, drafter=None):
        position = {name: self.state[name] for name in ("round", "committed", "digest")}
        peers = {"verifier": self.parties.uris["verifier"], "drafter": drafter or self.drafter}
        cost = {"pass_us": 900, "row_us": 10, "sessions": 1}
        return self.common | position | peers | {"m_init": 8, "cost": cost}

    def proposal(self, **changes):
        message = {"session": self.id, "epoch": 1, "round": self.state["round"] + 1}
        message |= {"base": self.state["committed"], "base_digest": self.state["digest"]}
        drafter = changes.get("drafter", self.drafter)
        message |= {"drafter": drafter, "status": self.parties.status(drafter)}
        return message | {"tokens": [7, 8]} | changes

    async def as_router(self, method, tail="", *body, **query):
        return await self.parties.read(
            "router", "verifier", method, self.path + tail, *body, **query
        )

    async def start(self):
        self.state = await self.parties.read(
            "router", "verifier", "POST", "sessions", self.opening()
        )
        self.state = await self.as_router("PUT", "/drafter", self.assignment())
        return self


class Fuzzer:
    """Each `fuzz_` method sends one damaged message, and returns its status."""

    def __init__(self, cluster, parties, model, bystander, http, rng):
        self.cluster, self.parties, self.model = cluster, parties, model
        self.bystander, self.http, self.rng = bystander, http, rng
        self.victims = {}
        self.answer = None

    def fresh(self):
        return FuzzedSession(self.parties, self.model, self.rng, self.rng.choice([1, 2, 65280]))

    async def victim(self, rule=None):
        """A session that the messages are allowed to ruin."""
        rule = rule or self.rng.choice([1, 2])
        if session := self.victims.get(rule):
            session.state = await session.as_router("GET")
            if session.state["state"] == 0 and session.state["m_cap"] > 1:
                return session
            await session.as_router("DELETE")
        self.victims[rule] = await FuzzedSession(self.parties, self.model, self.rng, rule).start()
        return self.victims[rule]

    async def send(self, party, server, method, path, message, media=MEDIA_TYPE, **query):
        body = mutated_cbor(self.rng, message) if isinstance(message, dict) else message
        if self.rng.random() < 0.01:
            media = self.rng.choice(["", "text/plain", f"{MEDIA_TYPE};;", SPARSE_MEDIA_TYPE])
        return await self.parties.send(party, server, method, path, body, media, **query)

    async def create(self, party, server, message):
        response = await self.send(party, server, "POST", "sessions", message)
        if response.status == 200:
            path = f"sessions/{to_base64url(cbor2.loads(response.body)['session'])}"
            if server == "router":
                sampling = message["contract"]["sampling"]
                await self.send(party, server, "POST", f"{path}/policy", sampling)
            await self.parties.send(party, server, "DELETE", path)
        return response.status

    async def fuzz_open(self):
        return await self.create("router", "verifier", self.fresh().opening())

    async def fuzz_session_request(self):
        extras = {"speculate": True, "memo": b"m", "group": bytes(16), "options": {"logprobs": 1}}
        return await self.create("frontend", "router", self.fresh().common | extras)

    async def fuzz_naming_a_drafter(self):
        session = await self.victim()
        path = f"{session.path}/drafter"
        status = (await self.send("router", "verifier", "PUT", path, session.assignment())).status
        if status == 200:
            await session.as_router("PUT", "/drafter", session.assignment())
        return status

    async def fuzz_assignment(self):
        session = await self.victim()
        message = session.assignment(self.parties.uris["drafter"])
        message |= {"sampling": {"top_k": 2}, "assign_seq": 1}
        return (await self.send("router", "drafter", "POST", "assignments", message)).status

    async def fuzz_policy(self):
        session = await self.victim(2)
        message = {"session": session.id, "from_round": session.state["round"] + 1}
        message["sampling"] = session.common["contract"]["sampling"]
        path = f"{session.path}/policy"
        return (await self.send("router", "verifier", "POST", path, message)).status

    async def fuzz_proposal(self):
        message = (await self.victim(1)).proposal()
        return (await self.send("drafter", "verifier", "POST", "proposals", message)).status

    async def fuzz_q_rows(self):
        session, rng, parties = await self.victim(2), self.rng, self.parties
        dense = np.eye(tiny_models.VOCAB, dtype="<f4")[[7, 8]].tobytes()
        sparse = cbor2.loads(QRows.from_dense(dense, tiny_models.VOCAB).to_sparse())
        rows, media = rng.choice(
            [(sparse, SPARSE_MEDIA_TYPE), (mutated_bytes(rng, dense), DENSE_MEDIA_TYPE)]
        )
        path = f"objects/{rng.randbytes(8).hex()}"
        if (status := (await self.send("drafter", "cache", "PUT", path, rows, media)).status) > 204:
            return status
        message = session.proposal(q_rows=f"{parties.uris['cache']}/{path}")
        status = (await parties.send("drafter", "verifier", "POST", "proposals", message)).status
        for method in ("GET", "DELETE"):
            await parties.send("drafter", "cache", method, path)
        return status

    async def fuzz_anothers_session(self):
        claimed = self.rng.choice([self.parties.honest, self.parties.drafter])
        message = self.bystander.proposal(drafter=claimed)
        status = (await self.send("drafter", "verifier", "POST", "proposals", message)).status
        assert status >= 400
        return status

    async def fuzz_status(self):
        path = f"instances/{to_base64url(self.parties.drafter.encode())}/status"
        message = self.parties.status(self.parties.drafter)
        return (await self.send("drafter", "router", "PUT", path, message)).status

    async def fuzz_event(self):
        message = {"session": self.bystander.streaming, "epoch": 1, "kind": 5, "committed": 1}
        message["digest"] = bytes(32)
        return (await self.send("drafter", "router", "POST", "events", message)).status

    async def fuzz_lookup(self):
        message = {"names": [self.rng.randbytes(32).hex(), "0" * 64], "reading": True}
        return (await self.send("drafter", "cache", "POST", "lookups", message)).status

    async def fuzz_path_and_query(self):
        session, rng = await self.victim(), self.rng
        server, method, path, parameter = rng.choice(
            [
                ("verifier", "GET", f"{session.path}/rounds", "from"),
                ("verifier", "POST", f"{session.path}/self-decode", "tokens"),
                ("verifier", "GET", f"{session.path}A/output", "from"),
                (
                    "drafter",
                    "DELETE",
                    session.path.replace("sessions", "assignments"),
                    "assign_seq",
                ),
                ("router", "GET", f"{session.path}/request", "x"),
                ("cache", "GET", f"pages/{'0' * 64}", "x"),
                ("cache", "DELETE", "objects/x", "lease_ms"),
            ]
        )
        if rng.random() < 0.5:
            path = quote(mutated_bytes(rng, path.encode()))
        party = rng.choice(["router", "frontend", "drafter"])
        query = {parameter: rng.choice(QUERIES)}
        return (await self.send(party, server, method, path, b"", **query)).status

    async def fuzz_api(self):
        rng, headers = self.rng, {}
        # The stop string ends most answers whose limit is mutated away.
        body = {"max_tokens": 2, "stop": ["\ufffd", "e"], "temperature": 0.5, "top_p": 0.9, "n": 1}
        body |= {"top_k": 9, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
        body |= {"cache_salt": "s", "sdcp": {"speculate": True, "origins": True, "token_ids": True}}
        parts = [{"type": "text", "text": "Hi"}]
        turns = [
            {"role": "system", "content": "a", "name": "b"},
            {"role": "user", "content": parts},
        ]
        schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
        function = {"name": "f", "parameters": schema, "strict": True}
        call = {"name": "f", "arguments": '{"a": 1}'}
        history = [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ]
        with_tools = {"messages": turns + history, "tool_choice": "required"}
        with_tools["tools"] = [{"type": "function", "function": function}]
        with_processors = {"messages": turns, "structured_outputs": {"json": schema}, "min_p": 0.1}
        with_processors |= {"presence_penalty": 1, "logit_bias": {"7": 2}, "stop_token_ids": [7]}
        with_processors |= {"min_tokens": 1, "prediction": {"type": "content", "content": parts}}
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c"} | call,
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ]
        response_request = {"input": items, "max_output_tokens": 2, "stream": True}
        response_request["text"] = {
            "format": {"type": "json_schema", "name": "n", "schema": schema}
        }
        route, body = rng.choice(
            [
                ("v1/chat/completions", body | with_tools),
                ("v1/chat/completions", body | with_processors),
                ("v1/completions", body | {"prompt": "ab", "echo": True, "logprobs": 1}),
                ("v1/responses", response_request),
                ("tokenize", {"messages": turns, "add_generation_prompt": False}),
                ("detokenize", {"tokens": [1, 2]}),
                ("v1/chat/completions", body | {"messages": turns, "logprobs": True}),
                ("v1/completions", body | {"prompt": ["a", [1, 2]], "logprobs": 1}),
                (f"v1/completions/{self.answer}/sampling", {"temperature": 1, "top_k": 2}),
            ]
        )
        if route == "v1/completions" and rng.random() < 0.2:
            event_id = mutated_bytes(rng, f"{self.answer}:2.2".encode(), JSON_PIECES[3:4])
            headers["Last-Event-ID"] = quote(event_id, safe=":")
        async with self.http.post(
            f"/{route}", data=mutated_json(rng, body), headers=headers
        ) as response:
            text = await response.text()
        assert response.status < 500, text
        assert "server_error" not in text, text
        if response.ok and route == "v1/completions":
            self.answer = response.headers["X-Request-Id"]
        return response.status


class Bystander(FuzzedSession):
    """One session that stands still, and answers that stream. None of them may change."""

    streaming = bytes(16)

    async def snapshot(self):
        state = await self.as_router("GET")
        return state["state"], state["m_cap"], await self.as_router("GET", "/output")

    async def watch(self, cluster, stopping):
        async def note(answer):
            self.streaming = answer.session

        proposed = "honest", "verifier", "POST", "proposals"
        self.state = await self.parties.read(*proposed, self.proposal())
        before, answers = await self.snapshot(), 0
        expected = (await cluster.stream(PROMPT, 60)).tokens
        tiny_models.assert_greedy(cluster.target, PROMPT, expected)
        while not (answers and stopping.is_set()):
            answer = await cluster.stream(PROMPT, 60, note)
            assert (answer.error, answer.tokens) == (None, expected)
            answers += 1
            assert await self.snapshot() == before
            await self.parties.read("frontend", "verifier", "GET", f"{self.path}/output")
            await asyncio.sleep(0.5)
        assert (await self.parties.read(*proposed, self.proposal()))["round"] == 2
        return answers


@contextmanager
def capped(cluster):
    """Each gateway may take SPARE_MEMORY more. Yields how far its resident memory then peaked."""
    members = [member for member in cluster.members() if member.metrics]
    processes, peaks = {m.name: m.process.find() for m in members}, {}
    before = {name: process.memory_info() for name, process in processes.items()}
    limits = {name: process.rlimit(psutil.RLIMIT_DATA) for name, process in processes.items()}
    for name, process in processes.items():
        process.rlimit(psutil.RLIMIT_DATA, (before[name].data + SPARE_MEMORY, limits[name][1]))
        reset_peak(process)
    try:
        yield peaks
    finally:
        for name, process in processes.items():
            peaks[name] = round((peak_bytes(process) - before[name].rss) / 1e6)
            process.rlimit(psutil.RLIMIT_DATA, limits[name])


async def run(cluster, messages, seed, at_once=2):
    kinds = [name for name in vars(Fuzzer) if name.startswith("fuzz_")]
    statuses, slowest = defaultdict(Counter), {}
    numbers, stopping = iter(track(range(messages), "Fuzzing")), asyncio.Event()
    members = cluster.members()

    async def fuzz(fuzzer):
        for number in numbers:
            fuzzer.rng = random.Random(f"{seed} {number}")
            kind, started = kinds[number % len(kinds)], time.monotonic()
            try:
                async with asyncio.timeout(API_DEADLINE_S if kind == "fuzz_api" else DEADLINE_S):
                    status = await getattr(fuzzer, kind)()
            except Exception as error:
                error.add_note(f"Message {number} of seed {seed}, from {kind}")
                raise
            name, took_s = kind.removeprefix("fuzz_"), round(time.monotonic() - started, 2)
            statuses[name][status] += 1
            slowest[name] = max(slowest.get(name, (0, 0)), (took_s, number))
        for session in fuzzer.victims.values():
            await session.as_router("DELETE")

    async def withdraw():
        """Call it only once, since routers keep the record for a while after each withdrawal."""
        path = f"instances/{to_base64url(parties.drafter.encode())}/status"
        for router in cluster.members("router"):
            status = parties.status(parties.drafter) | {"ttl_ms": 0}
            await parties.send("drafter", router.uri, "PUT", path, status)

    async def withdrawn():
        return not any(parties.drafter.encode() in own for own in await stored_statuses(console))

    with socket.socket() as closed_port, capped(cluster) as peaks:
        closed_port.bind(("127.0.0.1", 0))
        parties = Parties(cluster, closed_port.getsockname()[1])
        async with cluster.console() as console, aiohttp.ClientSession(cluster.api) as http:
            model = await console.usage(cluster.member("verifier-1"))
            rng = random.Random(seed)
            bystander = await Bystander(parties, model, rng, 1, parties.honest).start()
            fuzzers = [
                Fuzzer(cluster, parties, model, bystander, http, rng) for _ in range(at_once)
            ]
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(bystander.watch(cluster, stopping))
                await asyncio.gather(*map(fuzz, fuzzers))
                stopping.set()
            await bystander.as_router("DELETE")
            await withdraw()
            await eventually(withdrawn)
        await cluster.idle()
        assert cluster.members() == members, "a process died"
    return {
        "statuses": {kind: dict(sorted(counts.items())) for kind, counts in statuses.items()},
        "undisturbed answers": watching.result(),
        "slowest": {name: "{} s, message {}".format(*worst) for name, worst in slowest.items()},
        "peak growth, MB": peaks,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.fuzz", description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sdcp-fuzz-"))
    print(f"If the run fails, its logs stay in {folder}")
    target, draft = build_pair(folder)
    with Cluster(folder, target, [draft]) as cluster:
        report = asyncio.run(run(cluster, at_once=4, **vars(options)))
    print(json.dumps(report, indent=2))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
