"""The acceptance rules (section 6.4), alone and through the draft and verify calls."""

import hmac
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

from sdcp.protocol.draws import noise_keys
from sdcp_models import acceptance, noise
from sdcp_models.runner import LoadedModel
from sdcp_models.sampling import Distribution
from tests.models.client import Client, positional, verify

VECTORS = json.loads((Path(__file__).parents[1] / "vectors.json").read_text())
SIGNIFICANCE = 1e-3
TRIALS = 3000

# Row t is the distribution of the token after t.
P = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.35, 0.6, 0.05]])
Q = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.05, 0.15, 0.8]])


def dense(probs):
    return Distribution.from_weights(np.arange(len(probs)), np.array(probs))


def verifier_draw(case, i, purpose):
    place = bytes.fromhex(case["session"]) + struct.pack(">IIB", case["round"], i, purpose)
    mac = hmac.digest(case["seed"].to_bytes(8), b"SDCP-VERIFY-1\0" + place, "sha256")
    return (int.from_bytes(mac[:8]) >> 11) / 2**53


@pytest.mark.parametrize("case", VECTORS["rule2"])
def test_rule_2_vectors(case):
    draft = case["tokens"]
    accepted, token = acceptance.speculative_sampling(
        lambda i: dense(case["p"][i]),
        [dense(row) for row in case["q"]],
        draft,
        [verifier_draw(case, i + 1, 0) for i in range(len(draft))],
        [verifier_draw(case, i + 1, 1) for i in range(len(draft) + 1)],
    )
    assert (accepted, [*draft[:accepted], token]) == (case["accepted"], case["emitted"])


@pytest.mark.parametrize(
    ("draft", "expected"), [([1, 0], (2, 2)), ([1, 1], (1, 0)), ([2, 0], (0, 1))]
)
def test_rule_1_stops_at_the_first_difference_and_breaks_ties_low(draft, expected):
    logits = np.array([[0, 1, 1], [5, 5, 5], [0, 0, 3]], np.float32)
    assert acceptance.greedy(logits, draft) == expected


@pytest.mark.parametrize(("draw", "expected"), [(0.2, 0), (0.7, 1)])
def test_a_rejection_with_no_residual_draws_from_p(draw, expected):
    q = dense([0.5, 0.5])
    p = Distribution(q.ids, np.array([0.5 - 2**-53, 0.5]))
    result = acceptance.speculative_sampling(lambda _: p, [q], [0], [1 - 2**-53], [draw, 0])
    assert result == (0, expected)


def test_a_token_that_the_target_excludes_is_never_accepted():
    p = Distribution(np.array([1]), np.ones(1))
    result = acceptance.speculative_sampling(lambda _: p, [dense([1, 1, 1])], [2], [0], [0, 0])
    assert result == (0, 1)


class Bigrams:
    """A runner whose next token depends on the last alone, so its law is known exactly."""

    def __init__(self, table):
        self.logits = np.log(np.array(table, np.float32))

    def forward(self, spans):
        tails = (span.tokens[len(span.tokens) - span.logit_rows :] for span in spans)
        return self.logits[[token for tail in tails for token in tail]]


def bigram_client(table):
    return Client(LoadedModel(Bigrams(table), "", "", len(table), 16, 64, 0, 1, ""))


def sample(p, q, length, sampling, draft_sampling, floor=0.0):
    """TRIALS continuations of token 0, each made in rounds of drafting and verifying."""
    target, drafter, rng = bigram_client(p), bigram_client(q), np.random.default_rng(0)
    texts = [[0] for _ in range(TRIALS)]
    while active := [text for text in texts if len(text) <= length]:
        settings = {"m": 2, "sampling": draft_sampling, "confidence_floors": [floor]}
        drafts = drafter.send(
            *(
                positional("draft", str(i), [], text, draws=rng.random(2).tolist(), **settings)
                for i, text in enumerate(active)
            )
        )
        calls = [
            verify(str(i), [], text, draft["tokens"], rule=2, sampling=sampling)
            | {
                "accept_draws": rng.random(len(draft["tokens"])).tolist(),
                "token_draws": rng.random(len(draft["tokens"]) + 1).tolist(),
                "q_lengths": draft["q_lengths"],
            }
            for i, (text, draft) in enumerate(zip(active, drafts, strict=True))
        ]
        rows = drafter.response
        verdicts = target.send(*calls, q_ids=rows.q_ids, q_probs=rows.q_probs)
        for text, draft, verdict in zip(active, drafts, verdicts, strict=True):
            text += [*draft["tokens"][: verdict["accepted"]], verdict["token"]]
    return np.array([text[1 : length + 1] for text in texts])


def fit(observations, law):
    """The chi-square test's p-value."""
    counts = np.bincount(observations, minlength=len(law))
    return chisquare(counts, np.array(law) * len(observations)).pvalue


def fit_of_three_tokens(draft_sampling, floor=0.0):
    texts = sample(P, Q, 3, {}, draft_sampling, floor)
    return fit(texts @ [9, 3, 1], np.einsum("a,ab,bc->abc", P[0], P, P).ravel())


@pytest.mark.parametrize(
    ("draft_sampling", "floor"), [({}, 0), ({"temperature": 0.7, "top_k": 2}, 0.82)]
)
def test_rule_2_samples_the_target(draft_sampling, floor):
    assert fit_of_three_tokens(draft_sampling, floor) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("part", "broken"),
    [("residual", lambda p, q: p), ("accepts", lambda p_token, q_token, draw: draw < p_token)],
)
def test_the_chi_square_test_notices_a_broken_rule(monkeypatch, part, broken):
    monkeypatch.setattr(acceptance, part, broken)
    assert fit_of_three_tokens({}) < SIGNIFICANCE**3


def test_top_k_applies_to_the_target_whatever_the_drafter_proposes():
    tokens = sample([[0.5, 0.3, 0.2]] * 3, [[0.2, 0.3, 0.5]] * 3, 1, {"top_k": 2}, {"top_k": 2})
    assert tokens.max() == 1
    assert fit(tokens[:, 0], [0.625, 0.375]) > SIGNIFICANCE


def test_a_greedy_drafter_does_not_bias_rule_2():
    tokens = sample([[0.6, 0.4]] * 2, [[0.8, 0.2]] * 2, 1, {}, {"temperature": 0})
    assert fit(tokens[:, 0], [0.6, 0.4]) > SIGNIFICANCE


def test_rule_2_at_temperature_zero_is_greedy():
    assert (
        sample([[0.4, 0.6], [0.6, 0.4]], [[0.5] * 2] * 2, 2, {"temperature": 0}, {}) == [1, 0]
    ).all()


def test_the_additional_token_uses_the_draw_after_the_accepted_ones():
    def call(draft, accept_draws, token_draws):
        draws = {"accept_draws": accept_draws, "token_draws": token_draws}
        request = verify("s", [], [0], draft, rule=2, q_lengths=[1, 1], **draws)
        return bigram_client(P).call(request, q_ids=draft, q_probs=[1, 1])

    assert call([0, 1], [0, 0.9], [0, 0.99, 0]) == {"accepted": 1, "token": 2}
    assert call([0, 0], [0, 0], [0, 0, 0.6]) == {"accepted": 2, "token": 1}


# Rule 65280


def sample_with_noise(q, length, sampling, m):
    """A continuation of token 0 for each of TRIALS seeds, and how many drafts were accepted."""
    target, drafter, accepted = bigram_client(P), bigram_client(q), 0
    texts = [[0] for _ in range(TRIALS)]
    while active := [(seed, text) for seed, text in enumerate(texts) if len(text) <= length]:
        for seed, text in active:
            keys, draft = noise_keys(seed, len(text), m + 1), []
            if m:
                call = positional("draft", "s", [], text, m=m, sampling=sampling, noise_keys=keys)
                draft = drafter.call(call)["tokens"]
            call = verify("s", [], text, draft, rule=65280, sampling=sampling, noise_keys=keys)
            verdict = target.call(call)
            text += [*draft[: verdict["accepted"]], verdict["token"]]
            accepted += verdict["accepted"]
    return np.array([text[1 : length + 1] for text in texts]), accepted


def test_shared_noise_samples_the_target_and_no_drafter_changes_a_seeds_text():
    texts, accepted = sample_with_noise(Q, 3, {}, m=2)
    assert 0 < accepted < 2 * TRIALS
    law = np.einsum("a,ab,bc->abc", P[0], P, P).ravel()
    assert fit(texts @ [9, 3, 1], law) > SIGNIFICANCE
    assert (sample_with_noise(Q, 3, {}, m=0)[0] == texts).all()
    by_twin, accepted = sample_with_noise(P, 3, {}, m=3)
    assert (by_twin == texts).all()
    assert accepted == 3 * TRIALS


def test_shared_noise_follows_the_profile():
    texts, _ = sample_with_noise(Q, 1, {"temperature": 0.5, "top_k": 2}, m=1)
    assert texts.max() == 1
    assert fit(texts[:, 0], [25 / 34, 9 / 34]) > SIGNIFICANCE


def test_the_chi_square_test_notices_noise_that_is_not_gumbel(monkeypatch):
    gumbel = noise.gumbel
    monkeypatch.setattr(noise, "gumbel", lambda key, ids: 0.7 * gumbel(key, ids))
    assert fit(sample_with_noise(Q, 1, {}, m=0)[0][:, 0], P[0]) < SIGNIFICANCE**3


def test_the_noise_is_as_documented():
    """A change here would change the text of every seed."""
    (key,) = noise_keys(7, 3, 1)
    assert (
        key.to_bytes(8)
        == hmac.digest(bytes(7) + b"\7", b"SDCP-NOISE-1" + bytes(8) + b"\3", "sha256")[:8]
    )
    splitmix64_of_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    uniforms = [((bits >> 12) + 0.5) / 2**52 for bits in splitmix64_of_zero]
    assert noise.gumbel(0, np.arange(3)) == pytest.approx(-np.log(-np.log(uniforms)), rel=1e-14)
    assert noise.gumbel(2**64 - 1, np.arange(9))[7] == noise.gumbel(2**64 - 1, np.array([7]))
