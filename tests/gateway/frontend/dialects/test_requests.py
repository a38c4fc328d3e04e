"""Which request bodies are taken, and what the others are told."""

import json

import pytest

from sdcp.frontend.dialects.chat.request import ChatRequest
from sdcp.frontend.dialects.completions.request import CompletionRequest
from sdcp.frontend.errors import ApiError

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def parse(**fields):
    return ChatRequest.parse(json.dumps(HELLO | fields).encode())


def test_values_that_change_nothing_are_taken():
    no_op_values = {
        "presence_penalty": 0,
        "tools": [],
        "n": 1,
        "service_tier": "auto",
        "audio": None,
        "stop": "",
    }
    assert parse(**no_op_values, temperature=None) == parse()


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 2.5},
        {"tools": [{"type": "function"}]},
        {"max_token": 5},
        {"max_tokens": 0},
        {"max_tokens": "5"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"stop": [1]},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]},
        {"sdcp": {"speculat": False}},
        {"stream_options": {"include_use": True}},
        {"n": 0},
        {"top_logprobs": 21},
    ],
)
def test_a_refusal_names_the_field(fields):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert refusal.value.status == 400
    assert refusal.value.param.startswith(next(iter(fields)))


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"a": "\\ud800"}', b"[" * 100_000], ids=lambda _: None
)
def test_a_body_that_is_no_json_object(body):
    with pytest.raises(ApiError, match="JSON"):
        ChatRequest.parse(body)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    (message,) = parse(messages=[{"role": "developer", "content": parts}]).messages
    assert message.translate().for_template() == {"role": "system", "content": "a\nb"}


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]])],
)
def test_a_prompt_is_one_or_many(prompt, prompts):
    assert CompletionRequest.parse(json.dumps({"prompt": prompt}).encode()).prompt == prompts


@pytest.mark.parametrize("prompt", [1, [1.5], [True], [1, "a"], [["a"]], {}])
def test_what_is_no_prompt(prompt):
    with pytest.raises(ApiError, match="prompt: must be text"):
        CompletionRequest.parse(json.dumps({"prompt": prompt}).encode())


def test_a_body_saved_with_a_byte_order_mark():
    assert ChatRequest.parse(json.dumps(HELLO).encode("utf-8-sig")) == parse()
