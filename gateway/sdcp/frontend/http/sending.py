"""Reads a request's body and sends its reply, with breaks in which other streams go on.

With logprobs, a whole answer can run to tens of megabytes. So each array that has an entry for
every token is a `PerToken`, whose entries are built only as `json_fragments` reaches them.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiohttp import web

from sdcp.frontend.answer.steps import MAX_DELTA_TOKENS
from sdcp.frontend.errors import ApiError
from sdcp.frontend.service.request_record import RequestRecord

RECORD = web.RequestKey("record", RequestRecord)

KEEP_ALIVE_S = 10  # the longest silence in a stream; proxies commonly hang up after 30 s or more

_WRITE_BYTES = 32 << 10
# This comment becomes the first line of the next event. If a blank line ended it, the openai
# package would take it for an event with empty data, and fail.
_KEEP_ALIVE = b": keep-alive\n"


@dataclass(frozen=True, slots=True)
class PerToken:
    """A JSON array that is built as it is read, and can be read once."""

    entries: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.entries


def to_json(value: Any) -> str:
    return json.dumps(value, default=list)


def json_fragments(value: Any) -> Iterator[str]:
    """Yield the text of `to_json(value)`, in fragments of a few tokens' entries each."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield f"{', ' if index else ''}{to_json(key)}: "
            yield from json_fragments(member)
        yield "}"
    elif isinstance(value, PerToken):
        yield "[" + to_json(list(islice(value, MAX_DELTA_TOKENS)))[1:-1]
        while batch := list(islice(value, MAX_DELTA_TOKENS)):
            yield ", " + to_json(batch)[1:-1]
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, element in enumerate(value):
            yield ", " if index else ""
            yield from json_fragments(element)
        yield "]"
    else:
        yield to_json(value)


async def read_body(http: web.Request, wait_s: float) -> bytes:
    try:
        async with asyncio.timeout(wait_s):
            return await http.read()
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {wait_s:g} seconds.") from None
    except (ConnectionResetError, web.RequestPayloadError):
        raise ApiError(400, "The body was cut short, or its encoding is broken.") from None


async def send_json(http: web.Request, value: Any, answer_id: str = "") -> web.StreamResponse:
    """Send a JSON reply. A long one is serialized as it is sent."""
    headers = {"Content-Type": "application/json; charset=utf-8"}
    headers |= {"X-Request-Id": answer_id} if answer_id else {}
    fragments = json_fragments(value)
    if len(block := _next_block(fragments)) < _WRITE_BYTES:
        return web.Response(body=block, headers=headers)
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # the client hung up
        await response.prepare(http)
        while block:
            await response.write(block)
            await asyncio.sleep(0)  # A write yields only when the socket's buffer is full.
            block = _next_block(fragments)
    return response


async def send_events(
    http: web.Request, events: AsyncGenerator[bytes], answer_id: str
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # Otherwise nginx holds the events back.
            "X-Request-Id": answer_id,
        }
    )
    was_silent, record = False, http[RECORD]
    record.has_more_to_stream = True

    async def keep_alive() -> None:
        nonlocal was_silent
        with suppress(ConnectionError):
            while True:
                was_silent = True
                await asyncio.sleep(KEEP_ALIVE_S / 2)
                if was_silent:
                    await response.write(_KEEP_ALIVE)

    with suppress(ConnectionError):  # the client hung up
        await response.prepare(http)
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            async with aclosing(events):
                async for event in events:
                    if event:
                        was_silent = False
                        await response.write(event)
            record.has_more_to_stream = False
        finally:
            keeping_alive.cancel()
    return response


def _next_block(fragments: Iterator[str]) -> bytes:
    """Join fragments until they have `_WRITE_BYTES`, or run out."""
    block = bytearray()
    for fragment in fragments:
        block += fragment.encode()
        if len(block) >= _WRITE_BYTES:
            break
    return bytes(block)
