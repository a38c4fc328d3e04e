"""A stream's pace alone, and beside a long prompt, an echo of it, and a slow grammar.

    python benchmarks/neighbours.py http://127.0.0.1:8080

The server's context must hold 6,000 words. The stream is the same greedy request each time. Its
neighbour starts first, is sent again whenever it ends, and is hung up on once the stream has ended.
"""

import argparse
import asyncio
import json
import time
from contextlib import suppress
from random import Random
from uuid import uuid4

import aiohttp

STORY = "Write a long story about a lighthouse keeper."
WORDS = ["time", "year", "people", "way", "day", "thing", "world", "life", "hand", "part", "place"]
LONG_PROMPT = " ".join(Random(0).choices(WORDS, k=6000))
AMBIGUOUS = "root ::= s\ns ::= w | s s\nw ::= [a-z ]"
NEIGHBOURS = {
    "prompt": {"prompt": LONG_PROMPT, "max_tokens": 1},
    "echo": {"prompt": LONG_PROMPT, "max_tokens": 1, "echo": True, "logprobs": 1},
    "grammar": {"prompt": STORY, "max_tokens": 500, "min_tokens": 500, "guided_grammar": AMBIGUOUS},
}


async def chunks(http, route, body):
    """Stream a request's chunks, under a new salt so that no cache helps."""
    common = {"stream": True, "temperature": 0, "cache_salt": uuid4().hex}
    async with http.post(route, json=common | body) as response:
        if not response.ok:
            raise SystemExit(await response.text())
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


async def stream(http, tokens):
    """Return the seconds to the first token, and the tokens a second after it."""
    messages = [{"role": "user", "content": STORY}]
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True}
    started, arrivals = time.perf_counter(), []
    async for chunk in chunks(http, "/v1/chat/completions", body):
        if "error" in chunk:
            raise SystemExit(chunk["error"]["message"])
        if any(choice["delta"].get("content") for choice in chunk["choices"]):
            arrivals.append(time.perf_counter())
    return arrivals[0] - started, (tokens - 1) / (arrivals[-1] - arrivals[0])


async def keep_asking(http, body):
    while True:
        async for chunk in chunks(http, "/v1/completions", body):
            if "error" in chunk:
                print(f"  (the neighbour failed: {chunk['error']['message']})")


async def main(url, tokens, head_start_s, neighbours):
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        await stream(http, 16)  # The first request also times the model's passes.
        first_s, alone = await stream(http, tokens)
        print(f"{'Beside':10}{'First token':>12}{'Tokens/s':>10}{'Of alone':>10}")
        print(f"{'nothing':10}{first_s:10.1f} s{alone:10.1f}{1:10.0%}", flush=True)
        for name in neighbours:
            neighbour = asyncio.create_task(keep_asking(http, NEIGHBOURS[name]))
            await asyncio.sleep(head_start_s)
            first_s, pace = await stream(http, tokens)
            print(f"{name:10}{first_s:10.1f} s{pace:10.1f}{pace / alone:10.0%}", flush=True)
            neighbour.cancel()
            with suppress(asyncio.CancelledError):
                await neighbour
            await asyncio.sleep(3)  # The server finishes the pass that it has begun.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=128, help="the length of the stream")
    parser.add_argument("--head-start-s", type=float, default=5, help="the neighbour's lead")
    parser.add_argument("--neighbours", nargs="+", choices=NEIGHBOURS, default=list(NEIGHBOURS))
    asyncio.run(main(**vars(parser.parse_args())))
