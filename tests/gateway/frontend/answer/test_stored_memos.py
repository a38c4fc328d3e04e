"""Answers whose memos are of versions 1 and 2 are rendered as they were.

stored_memos.json was recorded from the front end of commit 92d041f: the bytes of each answer's
sessions, and that front end's replies to a fetch. Never record it again with newer code.
"""

import json
from pathlib import Path

import cbor2
import pytest

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.protocol.extensions.resources import SessionRequest
from sdcp.protocol.wire import codec
from tests.gateway.frontend.streams import BODIES

RECORDED = json.loads(Path(__file__).with_name("stored_memos.json").read_text())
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


@pytest.mark.parametrize("family", ["qwen3"])
@pytest.mark.parametrize("case", RECORDED)
async def test_a_recorded_answer_is_rendered_as_it_was(http, backend, say, case):
    recorded = RECORDED[case]
    say(recorded["said"])
    sessions = [codec.decode(SessionRequest, bytes.fromhex(own)) for own in recorded["sessions"]]
    for session in sessions:
        backend.create(session)
    assert cbor2.loads(sessions[0].memo)["v"] == recorded["version"] < 3
    assert await (await http.get(recorded["path"])).text() == recorded["whole"]
    if len(sessions) == 1:  # The chunks of several choices may come in any order.
        stream = await http.get(recorded["path"], params={"stream": "true"})
        assert await stream.text() == recorded["stream"]
