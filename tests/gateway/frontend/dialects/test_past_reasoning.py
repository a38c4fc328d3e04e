"""Reasoning that a client sends back reaches the prompt, whichever field the client has kept."""

import pytest

from tests.gateway.frontend.posting import CHAT, post

pytestmark = pytest.mark.parametrize("family", ["glm-5"])

QUESTION, MORE = ({"role": "user", "content": text} for text in ("Sum?", "More?"))
PAST = "<think>Easy é.</think>4<end>"


@pytest.fixture(autouse=True)
def reply(say):
    say("Easy é.</think>4")


@pytest.mark.parametrize("thinking", ["Easy é.", [{"type": "text", "text": "Easy é."}]])
async def test_a_thinking_part_and_a_list_of_strings_in_a_chat(http, prompt, thinking):
    past = {"role": "assistant", "content": [{"type": "thinking", "thinking": thinking}, "4"]}
    status, _ = await post(
        http, CHAT, {"messages": [QUESTION, past, {"role": "user", "content": ["a", "b"]}]}
    )
    assert status == 200
    assert f"{PAST}<start>user:a\nb<end>" in prompt()


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
async def test_a_reasoning_item(client, prompt, kept):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    first = await client.responses.create(model="tiny", input=[QUESTION], store=False, **asked)
    reasoning, message = first.output
    item = reasoning.model_dump(include={"type", kept})
    await client.responses.create(model="tiny", input=[QUESTION, item, message, MORE])
    assert PAST in prompt()


async def test_a_summary_is_streamed_only_if_it_is_asked_for(client):
    for summary, expected in (("detailed", "Easy é."), (None, "")):
        ask = {"model": "tiny", "input": "Sum?", "reasoning": {"summary": summary}}
        async with client.responses.stream(**ask) as stream:
            kind = "response.reasoning_summary_text.delta"
            assert "".join([e.delta async for e in stream if e.type == kind]) == expected
            reasoning, _ = (await stream.get_final_response()).output
        assert "".join(part.text for part in reasoning.summary) == expected


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Easy é."), ("omitted", "")])
async def test_a_thinking_block(http, prompt, display, shown):
    body = {"max_tokens": 50, "thinking": {"type": "adaptive", "display": display}}
    _, first = await post(http, "/v1/messages", body | {"messages": [QUESTION]})
    assert first["content"][0]["thinking"] == shown
    past = {"role": "assistant", "content": first["content"]}
    await post(http, "/v1/messages", body | {"messages": [QUESTION, past, MORE]})
    assert PAST in prompt()
