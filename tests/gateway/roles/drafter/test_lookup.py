import pytest

from sdcp.roles.drafter.sources.lookup import PromptLookup


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ("a", ""),
        ("abc", ""),
        ("abca", "b"),
        ("xabcdefgh-abc", "def"),
        ("ab1 cb2 ab", "1 "),
        ("ab1 ab2-ab", "2-"),
    ],
)
def test_the_guess_follows_the_longest_and_latest_match(text, guess):
    whole, stepwise = PromptLookup(text.encode()), PromptLookup([])
    for token in text.encode():
        stepwise.extend([token])
    offer = whole.offer(None)
    assert offer == stepwise.offer(None)
    assert (offer.tokens if offer else []) == list(guess.encode())


def test_a_long_match_outranks_a_later_short_one_and_is_proposed_whole():
    text = b"def add(self, item): return 1\ndef drop(item): pass\ndef add(self, item)"
    offer = PromptLookup(text).offer(None)
    assert bytes(offer.tokens).startswith(b": return 1\ndef drop(item): pass")
    assert not offer.is_hint
    assert PromptLookup(b"xabcdefgh-abc").offer(None).is_hint
