"""A GPU's sampling kernels, in the interpreter, against a full sort and the CPU's code."""

import numpy as np
import pytest
import torch

from sdcp_models.interface.messages import SamplingParams
from sdcp_models.sampling import acceptance
from sdcp_models.sampling import gpu_kernels as kernels
from sdcp_models.sampling import profiles as sampling
from tests.models.sampling.test_profiles import by_full_sort, distributions

PROFILES = [
    SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p)
    for temperature, top_k, top_p in [
        *[(1, 0, 1), (0.3, 1, 1), (5, 7, 1), (1, 900, 1), (1, 5000, 1)],
        *[(1, 0, 0), (1, 0, 0.37), (5, 0, 0.99), (5, 100, 0.37), (0.3, 7, 0.99)],
    ]
]


@pytest.fixture
def in_kernels(monkeypatch):
    """A function that calls another as if its tensors were on a GPU. A row is three blocks."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sampling, "kernels_for", lambda _: kernels)
            patch.setattr(kernels, "_BLOCK", 512)
            return function(*arguments)

    return call


@pytest.mark.parametrize("has_ties", [True, False])
def test_top_k_and_top_p_keep_what_a_full_sort_keeps(in_kernels, has_ties):
    logits = np.random.default_rng(0).normal(0, 3, 1201).astype(np.float32)
    logits = logits.round() if has_ties else logits
    logits[-1], logits[5] = logits.max(), -np.inf
    wider = torch.from_numpy(np.append(logits, np.float32(99))).repeat(len(PROFILES), 1)
    rows = in_kernels(distributions, wider[:, :-1], PROFILES).numpy()
    for profile, row in zip(PROFILES, rows, strict=True):
        ids, probs = by_full_sort(logits, profile)
        np.testing.assert_array_equal(np.flatnonzero(row), np.sort(ids[probs > 0]))
        np.testing.assert_allclose(row[ids], probs, rtol=1e-4)


@pytest.fixture
def weights():
    """Some rows have whole blocks of no weight."""
    torch.manual_seed(0)
    weights = torch.rand(12, 1201) * (torch.rand(12, 1201) < 0.1)
    weights[::2, :600] = weights[::3, 1000:] = 0
    return weights


def test_a_draw_picks_the_same_token_as_on_a_cpu(in_kernels, weights):
    draws = torch.rand(12, dtype=torch.float64)
    draws[:4] = torch.tensor([0, 0, 1 - 2**-53, 1 - 2**-53], dtype=torch.float64)
    picked = in_kernels(sampling.pick, weights, draws)
    assert picked.tolist() == sampling.pick(weights, draws).tolist()


def test_shared_noise_picks_the_same_token_as_on_a_cpu(in_kernels, weights):
    keys, draft = torch.randint(-(2**63), 2**63 - 1, (12,)), torch.zeros(12, dtype=torch.long)
    _, picked = in_kernels(acceptance.shared_noise, weights, draft, keys)
    assert picked.tolist() == acceptance.shared_noise(weights.double(), draft, keys)[1].tolist()
