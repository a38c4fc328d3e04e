import pytest

from sdcp.roles.drafter.sources.lookup import LookupIndex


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
    whole, stepwise = LookupIndex(text.encode()), LookupIndex([])
    for token in text.encode():
        stepwise.extend([token])
    assert whole.guess() == stepwise.guess() == list(guess.encode())
