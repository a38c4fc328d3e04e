"""Answers whose memos are of versions 1 to 3 are rendered as they were.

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
from tests.gateway.frontend.streams import BODIES, events_in
from tests.gateway.frontend.tool_calls import ONE, OSLO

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
    assert (current["v"], expected[0][0]) == (4, 200)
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


MALFORMED = '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>'


@pytest.mark.parametrize("family", ["qwen3"])
@pytest.mark.parametrize("version", [2, 3])
async def test_a_stored_answer_keeps_its_whole_calls_and_its_malformed_ones_as_text(
    http, backend, say, version
):
    say(f"<think>\nHm.\n</think>\n\n{MALFORMED}<tool_call>{ONE}</tool_call>")
    body = BODIES["/v1/responses"] | {"max_output_tokens": 300}
    name = (await (await http.post("/v1/responses", json=body)).json())["id"]
    first, reply = backend.last, {"reasoning": "optional", "calls": "hermes"}
    memo = cbor2.loads(first.memo) | {"v": version, "chat": True, "response": True, "reply": reply}
    attachment = json.dumps(json.loads(first.attachment) | {"v": 1}).encode()
    older = {"memo": cbor2.dumps(memo), "attachment": attachment}
    backend.sessions[first.session] = first.model_copy(update=older)
    events = events_in(await (await http.get(f"/v1/responses/{name}?stream=true")).text())
    reasoning, message, _ = events[-1][1]["response"]["output"]
    assert [own["content"][0]["text"] for own in (reasoning, message)] == ["\nHm.\n", MALFORMED]
    kind = "response.function_call_arguments.delta"
    assert [data["delta"] for _, data in events if data["type"] == kind] == [OSLO]
