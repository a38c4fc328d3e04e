"""Sampling profiles (section 4.1) against a plain full sort."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import softmax

from sdcp_models.interface.messages import GREEDY, SamplingParams
from sdcp_models.sampling import profiles as sampling
from sdcp_models.sampling.profiles import most_probable, pick
from sdcp_models.sampling.rows import DraftRows
from sdcp_models.sampling.table import row_table


def filters(profiles):
    batch = [DraftRows(GREEDY, [], profile) for profile in profiles]
    return row_table(batch, 10**6, torch.device("cpu")).rows


def distributions(logits, profiles):
    return sampling.distributions(logits, filters(profiles))


def published_rows(logits, profiles):
    return sampling.published_rows(logits, filters(profiles))


def by_full_sort(logits, profile):
    order = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    order = order[: profile.top_k or None]
    probs = softmax(logits[order].astype(float) / profile.temperature)
    if profile.top_p < 1:
        probs = probs[: 1 + np.argmax(np.cumsum(probs) >= profile.top_p)]
    return np.array(order[: len(probs)]), probs / probs.sum()


PROFILES = [
    SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p)
    for temperature, top_k, top_p in product([0.3, 1, 5], [0, 1, 7, 100, 5000], [0, 0.37, 0.99, 1])
]


def picked(weights, draw):
    return int(pick(weights, torch.tensor([draw], dtype=torch.float64)))


@pytest.mark.parametrize("profiles", [*([profile] for profile in PROFILES), PROFILES])
def test_profiles_alone_and_in_one_batch(profiles):
    # Rounded, so that every cut falls among ties; the last token is among the best.
    logits = np.random.default_rng(0).normal(0, 3, 3001).round().astype(np.float32)
    logits[-1] = logits.max()
    batch = torch.from_numpy(logits).repeat(len(profiles), 1)
    results = distributions(batch, profiles), *published_rows(batch, profiles)
    for profile, p, q_ids, q in zip(profiles, *(rows.numpy() for rows in results), strict=True):
        ids, probs = by_full_sort(logits, profile)
        np.testing.assert_array_equal(np.flatnonzero(p), np.sort(ids))
        np.testing.assert_allclose(p[ids], probs, rtol=1e-12)

        np.testing.assert_array_equal(q_ids[q > 0], np.sort(ids[:32]))
        expected = probs[np.argsort(ids[:32])] / probs[:32].sum()
        np.testing.assert_allclose(q[q > 0], expected, rtol=1e-6)


def test_top_p_stops_at_a_prefix_that_reaches_it_exactly():
    assert distributions(torch.zeros(1, 4), [SamplingParams(top_p=0.5)]).tolist() == [
        [0.5, 0.5, 0, 0]
    ]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-4}, {"top_p": 1e-4}])
@pytest.mark.parametrize("draw", [0, 0.5, 1 - 2**-53])
def test_extreme_profiles_give_the_most_probable_token(settings, draw):
    logits, profiles = torch.tensor([[29, -np.inf, 30, 29.9]]), [SamplingParams(**settings)]
    assert picked(distributions(logits, profiles), draw) == 2
    ids, probs = published_rows(logits, profiles)
    assert ids[0, picked(probs, draw)] == 2


def test_ties_go_to_the_smallest_id():
    logits = torch.tensor([[0.2, 0.4, 0.4]]).log()
    assert distributions(logits, [SamplingParams(temperature=0)]).tolist() == [[0, 1, 0]]
    assert [value.item() for value in most_probable(logits, 1)] == [1, pytest.approx(0.4)]


def test_a_draw_picks_the_first_token_whose_mass_exceeds_it():
    weights = torch.tensor([[0.0, 1, 3, 0]])
    assert [picked(weights, draw) for draw in (0, 0.249, 0.25, 1 - 2**-53)] == [1, 1, 2, 2]
