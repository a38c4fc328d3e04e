"""Sampling profiles (section 4.1) against a plain full sort."""

import numpy as np
import pytest
from scipy.special import softmax

from sdcp_models.sampling import Distribution, Profile, apply_profile, most_probable, published_row


def by_full_sort(logits, profile):
    order = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    order = order[: profile.top_k or None]
    probs = softmax(logits[order].astype(float) / profile.temperature)
    if profile.top_p < 1:
        probs = probs[: 1 + np.argmax(np.cumsum(probs) >= profile.top_p)]
    return np.array(order[: len(probs)]), probs / probs.sum()


@pytest.mark.parametrize("temperature", [0.3, 1, 5])
@pytest.mark.parametrize("top_k", [0, 1, 7, 100, 5000])
@pytest.mark.parametrize("top_p", [0, 0.37, 0.99, 1])
def test_profiles(temperature, top_k, top_p):
    # Rounded, so that every cut falls among ties; the last token is among the best.
    logits = np.random.default_rng(0).normal(0, 3, 3001).round().astype(np.float32)
    logits[-1] = logits.max()
    profile = Profile(temperature=temperature, top_k=top_k, top_p=top_p)
    ids, probs = by_full_sort(logits, profile)

    actual = apply_profile(logits, profile)
    np.testing.assert_array_equal(actual.ids, np.sort(ids))
    np.testing.assert_allclose(actual.probs, probs[np.argsort(ids)], rtol=1e-12)

    q_ids, q_probs = published_row(logits, profile)
    np.testing.assert_array_equal(q_ids, np.sort(ids[:32]))
    np.testing.assert_allclose(q_probs, probs[np.argsort(ids[:32])] / probs[:32].sum(), rtol=1e-6)


def test_top_p_stops_at_a_prefix_that_reaches_it_exactly():
    assert apply_profile(np.zeros(4, np.float32), Profile(top_p=0.5)).ids.tolist() == [0, 1]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-4}, {"top_p": 1e-4}])
@pytest.mark.parametrize("draw", [0, 0.5, 1 - 2**-53])
def test_extreme_profiles_give_the_most_probable_token(settings, draw):
    logits = np.array([29, -np.inf, 30, 29.9], np.float32)
    assert apply_profile(logits, Profile(**settings)).pick(draw) == 2
    assert Distribution.from_weights(*published_row(logits, Profile(**settings))).pick(draw) == 2


def test_ties_go_to_the_smallest_id():
    logits = np.log(np.array([0.2, 0.4, 0.4], np.float32))
    assert apply_profile(logits, Profile(temperature=0)).ids.tolist() == [1]
    assert most_probable(logits) == (1, pytest.approx(0.4))


def test_a_draw_picks_the_first_token_whose_mass_exceeds_it():
    row = Distribution.from_weights(np.array([9, 1, 4, 12]), np.array([3.0, 0, 1, 0]))
    assert [row.pick(draw) for draw in (0, 0.249, 0.25, 1 - 2**-53)] == [4, 4, 9, 9]
