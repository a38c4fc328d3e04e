from random import Random

import pytest

from sdcp.roles.drafter.sources.source import match_confidence
from sdcp.roles.drafter.sources.suffix_index import SuffixIndex
from sdcp.runtime.tuning import Limits

OURS, THEIRS = b"ours".ljust(16), b"theirs".ljust(16)


def text(seed, length=100):
    return Random(seed).choices(range(50_000), k=length)


def holding(*texts, capacity=100_000):
    index = SuffixIndex(capacity)
    for tokens in texts:
        index.add(OURS, tokens)
    return index


@pytest.mark.parametrize("length", [16, 17, 63, 64, 65, 99])
def test_a_match_has_its_length_and_what_followed(length):
    match = holding(text(0), text(1)).match(OURS, text(2) + text(0)[:length])
    assert (match.confidence, match.tokens) == (match_confidence(length), text(0)[length:][:64])


@pytest.mark.parametrize("tokens", [[], text(0)[:15], text(1) + text(0)[5:20], text(0)], ids=len)
def test_a_short_match_or_one_with_nothing_after_it_is_none(tokens):
    assert holding(text(0)).match(OURS, tokens) is None


def test_a_long_match_beats_a_newer_short_one():
    index = holding(text(0), text(0)[50:80] + text(1))
    assert index.match(OURS, text(0)[:80]).tokens == text(0)[80:]
    assert index.match(OURS, text(0)[60:80]).tokens == text(1)[:64]


@pytest.mark.parametrize("other", [THEIRS, OURS[:8] + THEIRS[:8]], ids=["any", "same slots"])
def test_nothing_crosses_scopes(other):
    assert holding(text(0)).match(other, text(0)[:80]) is None


@pytest.mark.parametrize("capacity", [0, 40, 1000])
def test_the_oldest_texts_go_and_every_match_is_true(capacity):
    index = holding(*map(text, range(200)), capacity=capacity)
    assert index.tokens_held == capacity
    found = 0
    for seed in range(200):
        for cut in range(80, 100):
            if match := index.match(OURS, text(seed)[:cut]):
                assert (seed >= 190, match.tokens) == (True, text(seed)[cut:])
                found += 1
    assert found >= 0.75 * 20 * -(-capacity // 100)


def test_it_is_off_by_default_where_nothing_is_cached():
    assert Limits().suffix_capacity > 0
    assert Limits(kv_cache="off").suffix_capacity == 0
    assert Limits(kv_cache="off", suffix_tokens=99).suffix_capacity == 99
