"""Answers whose memos are of versions 1 and 2 are rendered as they were."""

import cbor2
import pytest

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.protocol.wire import codec
from tests.gateway.frontend.streams import BODIES

FLAGS = {"include_usage": True, "continuous_usage": True, "token_ids": True, "origins": True}
FLAGGED = {
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "sdcp": {"token_ids": True, "origins": True},
}


@pytest.mark.parametrize(
    ("route", "fields", "members"),
    [
        ("/v1/chat/completions", {}, {"v": 1, "chat": True}),
        ("/v1/completions", FLAGGED, {"v": 1, "chat": False} | FLAGS),
        ("/v1/completions", {"echo": True}, {"v": 2, "chat": False, "echo": "before"}),
        (
            "/v1/chat/completions",
            {"continue_final_message": True},
            {"v": 2, "chat": True, "continues": True},
        ),
        ("/v1/responses", {}, {"v": 2, "chat": True, "response": True}),
    ],
)
async def test_an_older_memo_means_the_same(http, backend, route, fields, members):
    async def renderings():
        replies = [await http.get(f"{route}/{name}?stream={own}") for own in ("false", "true")]
        return [(reply.status, await reply.text()) for reply in replies]

    name = (await (await http.post(route, json=BODIES[route] | fields)).json())["id"]
    expected, first = await renderings(), backend.last
    current = cbor2.loads(first.memo)
    assert (current["v"], expected[0][0]) == (3, 200)
    kept = ("first_session", "owner", "model", "created", "prompts", "n", "stop")
    memo = cbor2.dumps({key: current[key] for key in kept} | dict.fromkeys(FLAGS, False) | members)
    backend.sessions[first.session] = first.model_copy(update={"memo": memo})
    assert await renderings() == expected
    assert codec.decode(AnswerMetadata, memo) == codec.decode(AnswerMetadata, first.memo)
