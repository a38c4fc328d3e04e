"""Finding the place in a prediction, after the edits that an answer makes to it."""

from random import Random

import pytest

from sdcp.speculation.prediction import Prediction

TEXT = list(range(100, 160))


def after(answer, expected=TEXT):
    prediction = Prediction(list(expected))
    prediction.extend(answer)
    return prediction


@pytest.mark.parametrize(
    ("removed", "added"), [(0, 5), (7, 0), (3, 9), (1, 1)], ids=["insert", "delete", "grow", "swap"]
)
@pytest.mark.parametrize("at", [0, 2, 20])
def test_the_place_is_guessed_one_token_after_an_edit_and_followed_after_four(removed, added, at):
    prediction, rest = after([*TEXT[:at], *range(added)]), TEXT[at + removed :]
    for count in range(1, 5):
        prediction.extend([rest[count - 1]])
        assert prediction.ahead(6) == rest[count:][:6]
        assert prediction.is_followed == (count == 4)
    prediction.extend(rest[4:])
    assert (prediction.appeared, prediction.is_followed) == (len(TEXT) - removed, False)


def test_random_edits_to_a_text_that_repeats_itself_cost_only_a_few_tokens_each():
    for seed in range(100):
        rng = Random(seed)
        # Like lines of code, these share their starts and ends, and each has a name of its own.
        lines = [[1, 1, rng.randint(2, 4), 100 + n, *rng.choices(range(9), k=6)] for n in range(40)]
        prediction, hits = Prediction([token for line in lines for token in line]), []
        for number, line in enumerate(lines):
            if number % 5 == 2:
                new = rng.choices(range(9), k=rng.randint(1, 20))
                prediction.extend(rng.choice([[], new, line + new, line[:3] + new + line[5:]]))
                continue
            for place, token in enumerate(line):
                if number % 5 != 3 or place > 3:
                    hits.append(prediction.ahead(1) == [token])
                prediction.extend([token])
        assert all(hits), seed


def test_of_two_equal_matches_the_next_one_wins():
    prediction = after([*b"abcd1 first-X", *b"abcd"], b"abcd1 first, abcd2 second, abcd3")
    assert bytes(prediction.ahead(3)) == b"2 s"


def test_a_chance_match_is_neither_followed_nor_counted():
    prediction = after([TEXT[9], 0, *TEXT[30:33]])
    assert (prediction.is_followed, prediction.appeared, prediction.edit_length) == (False, 0, 5)


def test_tokens_that_the_answer_repeats_are_counted_once():
    assert after(TEXT[:20] * 3).appeared == 20


@pytest.mark.parametrize(("expected", "appeared"), [([], 0), ([7, 8], 2)])
def test_a_very_short_prediction_is_used_up(expected, appeared):
    prediction = after([1, 7, 8, 2], expected)
    assert (prediction.ahead(4), prediction.appeared, prediction.edit_length) == (
        [],
        appeared,
        None,
    )


def test_a_long_good_run_is_soon_forgotten_once_the_prediction_keeps_failing():
    expected = list(range(1, 3000))
    prediction = after(expected[:2000], expected)
    assert prediction.alpha > 0.99
    prediction.extend(token if token % 6 else 0 for token in expected[2000:2042])
    assert prediction.alpha < 0.8
