"""One caller cannot use up a gateway."""

import asyncio

import pytest

from sdcp.adapters.server import asgi
from sdcp.runtime.ports import Response


async def accept(*_):
    return Response(204)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_REQUESTS_A_CALLER", 3), ("MAX_ARRIVING_BYTES_A_CALLER", 35)]
)
async def test_a_caller_past_its_share_is_refused_and_no_other(monkeypatch, limit, value):
    monkeypatch.setattr(asgi, limit, value)
    endpoint = asgi.Endpoint(accept, lambda scope: scope["caller"], "", 100, receive_s=60)

    async def status(caller, finished):
        events, sent = asyncio.Queue(), asyncio.Queue()
        events.put_nowait({"type": "http.request", "body": bytes(10), "more_body": not finished})
        scope = {"caller": caller, "method": "PUT", "path": "/", "query_string": b"", "headers": []}
        await endpoint(scope, events.get, sent.put)
        return sent.get_nowait()["status"]

    stalled = [asyncio.create_task(status("greedy", finished=False)) for _ in range(3)]
    await asyncio.sleep(0)
    assert [await status(caller, finished=True) for caller in ("greedy", "other")] == [429, 204]
    stalled[0].cancel()
    await asyncio.wait(stalled[:1])
    assert [await status("greedy", finished=True) for _ in range(5)] == [204] * 5
