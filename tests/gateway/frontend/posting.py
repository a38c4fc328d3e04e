"""The routes' paths, and ways to post a body to one and to watch what it sets off."""

import io
import json

from sdcp.frontend.request.json_body import MAX_BODY_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


async def post(http, route, body):
    body = body if isinstance(body, bytes) else compact(body)
    assert len(body) <= MAX_BODY_BYTES
    response = await http.post(route, data=io.BytesIO(body))
    return response.status, await response.json()


def spy(monkeypatch, owner, name, note):
    """A list that gains `note(*arguments)` at each call of a function."""
    calls, original = [], getattr(owner, name)

    def noting(*arguments, **options):
        calls.append(note(*arguments))
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, noting)
    return calls


async def ask(http, model, **fields):
    body = {"model": model, "prompt": [1], "max_tokens": 1} | fields
    response = await http.post("/v1/completions", json=body)
    return response.status, await response.json()
