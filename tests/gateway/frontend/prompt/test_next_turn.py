"""An agent's next turn starts with its last prompt, and its drafter gets what it may copy."""

import json

import pytest

from tests.gateway.frontend.posting import CHAT, post
from tests.gateway.frontend.todays_families import TODAYS_FAMILIES
from tests.gateway.frontend.tool_calls import OSLO, tool

FILE = 'def f():\n    return "é"\n'


def turns(count):
    history = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Go."}]
    for number in map(str, range(count)):
        call = {"id": number, "function": {"name": "weather", "arguments": OSLO}}
        history += [
            {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": number, "content": FILE},
            {"role": "system", "content": f"This is turn {number}."},
        ]
    return {"messages": history, "tools": [tool()], "max_tokens": 1}


@pytest.mark.parametrize("family", ["smollm2", "smollm3", "mistral", *TODAYS_FAMILIES])
async def test_a_turn_only_adds_to_the_prompt(http, prompt):
    earlier = ""
    for count in range(4):
        await post(http, CHAT, turns(count))
        assert prompt().startswith(earlier)
        earlier = prompt().rpartition("<start>assistant")[0]
        assert "Go." in earlier


@pytest.mark.parametrize(
    ("family", "expected"), [("hermes", json.dumps(FILE, ensure_ascii=False)), ("qwen3.5", "")]
)
async def test_a_result_can_be_drafted_as_a_call_would_spell_it(
    http, backend, vocabulary, expected
):
    await post(http, CHAT, turns(1))
    assert backend.last.options.quotable == vocabulary.encode(expected)
    await post(http, CHAT, turns(1) | {"tools": []})
    assert backend.last.options.quotable is None


@pytest.mark.parametrize("family", ["smollm3"])
async def test_a_template_that_knows_neither_gets_empty_reasoning_and_marked_results(http, prompt):
    await post(http, CHAT, turns(1))
    assert "assistant\n<think>\n\n</think>\n<tool_call>" in prompt()
    assert f"user\n<tool_response>\n{FILE}\n</tool_response><end>" in prompt()
    await post(http, CHAT, turns(1) | {"reasoning_effort": "none"})
    assert "assistant\n<tool_call>" in prompt()


@pytest.mark.parametrize("family", ["kimi-k2"])
async def test_an_id_that_a_client_uses_again_gets_a_new_number(http, prompt):
    body = turns(2)
    body["messages"][5]["tool_calls"][0]["id"] = body["messages"][6]["tool_call_id"] = "0"
    await post(http, CHAT, body)
    assert all(f"functions.weather:{number}<" in prompt() for number in (0, 1))
