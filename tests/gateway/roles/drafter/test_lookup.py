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
