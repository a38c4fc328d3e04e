"""Small requests for each route, and ways to read the streams that answer them."""

import asyncio
import json

import pytest

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 20}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a", "max_tokens": 20},
    "/v1/responses": {"input": "a", "max_output_tokens": 20},
}
every_route = pytest.mark.parametrize("route", BODIES)


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def events_in(text):
    fields = [dict(line.split(": ", 1) for line in e.splitlines()) for e in text.split("\n\n") if e]
    return [(own.get("id"), json.loads(own["data"])) for own in fields if own["data"] != "[DONE]"]


def text_of(events):
    choices = [choice for _, data in events for choice in data.get("choices", [])]
    pieces = [choice.get("text") or choice.get("delta", {}).get("content") for choice in choices]
    return "".join(filter(None, pieces + [data.get("delta") for _, data in events]))
