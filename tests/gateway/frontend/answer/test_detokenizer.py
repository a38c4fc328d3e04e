"""Text as it is streamed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp.frontend.answer.detokenizer import Detokenizer
from tests.gateway.frontend.answer.byte_tokens import PIECES, TOKENIZER, ids, token_bytes


def stream(tokens, stop_strings=()):
    text = Detokenizer(token_bytes, stop_strings)
    return [text.push(token) for token in tokens if not text.stopped_at] + [text.flush()]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [("a END b c d", "END", "a "), ("DEFGHIJ", "DEFGHIJ", ""), ("a EN", "END", "a EN")],
)
def test_no_part_of_a_stop_string_is_sent(text, stop, expected):
    assert "".join(stream(ids(text), [stop])) == expected


def test_a_character_is_sent_whole():
    assert stream(ids("🙂")) == ["", "", "", "🙂", ""]


@settings(derandomize=True, deadline=None)
@given(st.text("ab 日本é🙂DEF", max_size=30), st.text("ab日🙂", min_size=1, max_size=3))
def test_streamed_text_is_the_text_before_the_stop_string(text, stop):
    assert "".join(stream(ids(text), [stop])) == text.partition(stop)[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, len(PIECES) - 1), max_size=30))
def test_any_tokens_stream_as_they_decode(tokens):
    tokens += ids(".")
    assert "".join(stream(tokens)) == TOKENIZER.decode(tokens)


def test_an_answer_that_ends_inside_a_character_sends_none_of_it():
    assert "".join(stream(ids("a🙂")[:-1])) == "a"
