"""A choice is the same however its tokens are cut into rounds, and wherever a client resumes."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp.frontend.answer.choice import Choice
from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.errors import ApiError
from sdcp.frontend.pacing import Turns
from sdcp.protocol.wire.messages import Logprobs, Options, Output
from tests.gateway.frontend.answer.byte_tokens import ids, token_bytes
from tests.gateway.protocol.samples import SESSION, contract

STOP_TOKEN = 9999
WORDS = [
    "a",
    " ",
    "\n",
    "END",
    "DEF",
    "HI",
    "é",
    "ñ",
    "日本語",
    "Привет",
    "مرحبا",
    "हिन्दी",
    "🙂",
    "👩‍👧",
]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


def deltas(rounds, stop=(), skip=0):
    total = sum(map(len, rounds))

    async def outputs(follow):
        start = 1
        for tokens in rounds:
            logprobs = [Logprobs(ids=[token], values=[-1.0]) for token in tokens]
            position = {"session": SESSION, "epoch": 1, "start": start}
            start += len(tokens)
            yield Output(**position, tokens=tokens, final=start > total, logprobs=logprobs)

    async def read():
        return [delta async for delta in choice.deltas(skip)]

    request = SimpleNamespace(
        contract=contract(max_new=total, stop=[STOP_TOKEN]), options=Options(), session=SESSION
    )
    reader = SimpleNamespace(request=request, outputs=outputs, abandon=lambda: None)
    reader.count_through = lambda length: None
    metadata = AnswerMetadata.model_construct(stop=stop, starts_a_text=False)
    vocabulary = SimpleNamespace(token_bytes=lambda *_: token_bytes, special={})
    choice = Choice(0, reader, metadata, vocabulary, Turns())
    return asyncio.run(read())


def texts(deltas):
    return ["".join(step.text for step in delta.steps) for delta in deltas]


def steps_and_ending(deltas):
    endings = [delta.finish_reason for delta in deltas if delta.finish_reason]
    return [step for delta in deltas for step in delta.steps] + endings


def cut(data, tokens):
    ends = sorted(data.draw(st.sets(st.integers(1, len(tokens)))) | {len(tokens)})
    return [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def test_a_stop_string_in_the_middle_of_a_round():
    sent = deltas([ids("a END b c d")], ["END"])
    assert (texts(sent), sent[-1].finish_reason) == (["a ", ""], "stop")


def test_a_stop_string_over_four_rounds():
    sent = deltas([ids(text) for text in ("DEF", "G", "HI", "J")], ["DEFGHIJ"])
    assert (texts(sent), sent[-1].finish_reason) == ([""] * 5, "stop")
    assert not any(step.logprobs for step in steps_and_ending(sent)[:-1])


def test_an_emoji_over_two_rounds():
    assert texts(deltas([ids("🙂")[:2], ids("🙂")[2:]])) == ["", "🙂", ""]


def test_the_stop_token_releases_what_was_held_back():
    sent = deltas([ids("a EN"), [STOP_TOKEN]], ["END"])
    assert (texts(sent), sent[-1].finish_reason) == (["a ", "EN", ""], "stop")


def test_a_position_beyond_the_end_is_refused():
    with pytest.raises(ApiError, match="beyond"):
        deltas([ids("ab")], skip=4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXTS, TEXTS.map(lambda text: text[:3]), st.data())
def test_any_rounds_give_the_text_before_the_stop_string(text, stop, data):
    sent = deltas(cut(data, ids(text)), [stop])
    expected = text.partition(stop)[0]
    assert "".join(texts(sent)) == expected
    assert sent[-1].finish_reason == ("stop" if stop in text else "length")
    scored = [place.ids[0] for delta in sent for s in delta.steps for _, place in s.logprobs]
    assert expected.encode().startswith(b"".join(token_bytes(token, False) for token in scored))
    assert stop in text or scored == ids(text)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXTS, TEXTS.map(lambda text: text[:3]), st.data())
def test_a_reading_with_other_rounds_gives_exactly_the_rest(text, stop, data):
    first = deltas(cut(data, ids(text)), [stop])
    seen = first[: data.draw(st.integers(1, len(first)))]
    rest = deltas(cut(data, ids(text)), [stop], skip=seen[-1].end)
    assert steps_and_ending(seen + rest) == steps_and_ending(first)
