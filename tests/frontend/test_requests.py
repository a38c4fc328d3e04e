"""Which request bodies are taken, and what the others are told."""

import json

import pytest

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.requests import ChatRequest

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def parse(**fields):
    return ChatRequest.parse(json.dumps(HELLO | fields).encode())


def test_values_that_change_nothing_are_taken():
    harmless = {"presence_penalty": 0, "tools": [], "n": 1, "user": "ada", "audio": None}
    assert parse(**harmless, temperature=None) == parse()


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 0.5},
        {"tools": [{"type": "function"}]},
        {"max_token": 5},
        {"max_tokens": 0},
        {"max_tokens": "5"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"stop": [""]},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"sdcp": {"speculat": False}},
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
    assert message.for_template() == {"role": "system", "content": "a\nb"}
