"""The acceptance rules (section 6.4), alone and through the draft and verify calls."""

import hmac
import json
import struct
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models

from sdcp.protocol.rules.draws import noise_keys
from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.runner import LoadedModel, tokens_of
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.sampling import acceptance, noise
from sdcp_models.sampling.processors import Processor
from sdcp_models.sampling.profiles import argmax
from tests.models.client import Client, positional, verify

VECTORS = json.loads((Path(__file__).parents[2] / "vectors.json").read_text())
SIGNIFICANCE = 1e-3
TRIALS = 1500

# Row t is the distribution of the token after t.
P = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.35, 0.6, 0.05]])
Q = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.05, 0.15, 0.8]])


@pytest.fixture(autouse=True)
def few_threads(monkeypatch):
    """Rows of three logits and masks of three bits take far less time than waking a thread."""
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads._MOST_THREADS", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def first_refusal(stands, tokens):
    accepted = stands.tolist().index(False)
    return accepted, int(tokens[accepted])


def rule_2(p, q, draft, accept_draws, token_draws):
    """On dense rows, of which p has one more than q."""
    p, q, accept_draws, token_draws = (
        torch.tensor(values, dtype=torch.float64)
        for values in (p, [*q, [0] * len(q[0])], [*accept_draws, 0], token_draws)
    )
    draft = torch.tensor([*draft, acceptance.NO_DRAFT])
    proposed = acceptance.Proposed(torch.arange(q.numel()), q.flatten(), q[range(len(q)), draft])
    return first_refusal(
        *acceptance.speculative_sampling(p, proposed, draft, accept_draws, token_draws)
    )


def verifier_draw(case, i, purpose):
    place = bytes.fromhex(case["session"]) + struct.pack(">IIB", case["round"], i, purpose)
    mac = hmac.digest(case["seed"].to_bytes(8), b"SDCP-VERIFY-1\0" + place, "sha256")
    return (int.from_bytes(mac[:8]) >> 11) / 2**53


@pytest.mark.parametrize("case", VECTORS["rule2"])
def test_rule_2_vectors(case):
    draft = case["tokens"]
    accepted, token = rule_2(
        case["p"],
        case["q"],
        draft,
        [verifier_draw(case, i + 1, 0) for i in range(len(draft))],
        [verifier_draw(case, i + 1, 1) for i in range(len(draft) + 1)],
    )
    assert (accepted, [*draft[:accepted], token]) == (case["accepted"], case["emitted"])


@pytest.mark.parametrize(
    ("draft", "expected"), [([1, 0], (2, 2)), ([1, 1], (1, 0)), ([2, 0], (0, 1))]
)
def test_rule_1_stops_at_the_first_difference_and_breaks_ties_low(draft, expected):
    logits = torch.tensor([[0.0, 1, 1], [5, 5, 5], [0, 0, 3]])
    draft = torch.tensor([*draft, acceptance.NO_DRAFT])
    assert first_refusal(*acceptance.greedy(argmax(logits)[1], draft)) == expected


@pytest.mark.parametrize(("draw", "expected"), [(0.2, 0), (0.7, 1)])
def test_a_rejection_with_no_residual_draws_from_p(draw, expected):
    p = [[0.5 - 2**-53, 0.5]] * 2
    assert rule_2(p, [[0.5, 0.5]], [0], [1 - 2**-53], [draw, 0]) == (0, expected)


def test_a_token_that_the_target_excludes_is_never_accepted():
    assert rule_2([[0, 1, 0]] * 2, [[1 / 3] * 3], [2], [0], [0, 0]) == (0, 1)


class Bigrams:
    """A runner whose next token depends on the last alone, so its law is known exactly."""

    max_rows = 256

    def __init__(self, table):
        self.logits = torch.tensor(table, dtype=torch.float32).log()

    def forward(self, spans, drawn=None):
        selected = batch_of(spans, self.max_rows).selected
        return self.logits[np.array(tokens_of(spans, drawn))[selected]]


def bigram_client(table, runs_ahead=False, grammars=None):
    place = {"pool": None, "device": torch.device("cpu"), "runs_ahead": runs_ahead}
    sizes = {"vocab": len(table), "context": 16, "pages_total": TRIALS, "weight_bytes": 0}
    model = LoadedModel(
        Bigrams(table), **place, **sizes, page_bytes=1, kv_format="", grammars=grammars
    )
    return Client(model, arrays=True)


def sample(p, q, length, sampling, draft_sampling, floor=0.0, runs_ahead=False, trials=TRIALS):
    """Continuations of token 0, each made in rounds of drafting and verifying."""
    target, drafter = bigram_client(p), bigram_client(q, runs_ahead)
    drafting = {"sampling": draft_sampling, "confidence_floors": [floor]}
    return sample_from(target, drafter, length, {"sampling": sampling}, drafting, trials)


def sample_from(target, drafter, length, verifying, drafting, trials=TRIALS):
    rng = np.random.default_rng(0)
    texts = [[0] for _ in range(trials)]
    while active := [text for text in texts if len(text) <= length]:
        drafts = drafter.send(
            *(
                positional("draft", str(i), [], text, m=2, draws=rng.random(2).tolist(), **drafting)
                for i, text in enumerate(active)
            )
        )
        calls = [
            verify(str(i), [], text, draft["tokens"], rule=2, **verifying)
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


def fit_of_three_tokens(draft_sampling, floor=0.0, runs_ahead=False):
    texts = sample(P, Q, 3, {}, draft_sampling, floor, runs_ahead)
    return fit(texts @ [9, 3, 1], np.einsum("a,ab,bc->abc", P[0], P, P).ravel())


@pytest.mark.parametrize(
    ("draft_sampling", "floor"), [({}, 0), ({"temperature": 0.7, "top_k": 2}, 0.82)]
)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_rule_2_samples_the_target(draft_sampling, floor, runs_ahead):
    assert fit_of_three_tokens(draft_sampling, floor, runs_ahead) > SIGNIFICANCE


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
    texts = sample([[0.4, 0.6], [0.6, 0.4]], [[0.5] * 2] * 2, 2, {"temperature": 0}, {}, trials=100)
    assert (texts == [1, 0]).all()


def test_the_additional_token_uses_the_draw_after_the_accepted_ones():
    def call(draft, accept_draws, token_draws):
        draws = {"accept_draws": accept_draws, "token_draws": token_draws}
        request = verify("s", [], [0], draft, rule=2, q_lengths=[1, 1], **draws)
        return bigram_client(P).call(request, q_ids=draft, q_probs=[1, 1])

    assert call([0, 1], [0, 0.9], [0, 0.99, 0]) == {"accepted": 1, "token": 2}
    assert call([0, 0], [0, 0], [0, 0, 0.6]) == {"accepted": 2, "token": 1}


# Rule 2 with logits processors

PENALTIES = {"frequency_penalty": 0.8, "presence_penalty": -0.3, "repetition_penalty": 1.4}
NO_B_THEN_A = "start: /([ac]|b+c)*b*/"


@pytest.fixture(scope="module")
def abc_grammars(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(file := tmp_path_factory.mktemp("abc") / "tokenizer.json"))
    compiler = GrammarCompiler(file, 3)
    # Compiling the grammar for each of thousands of sessions would take most of these tests' time.
    compiled = cache(compiler.compile)
    compiler.compile = lambda grammar: compiled(grammar).deep_copy()
    return compiler


def processed_chance(output):
    """The chance of this output after token 0, from the definitions and one token at a time."""
    chance, text = 1, [0]
    for token in output:
        counts = np.bincount(text[1:], minlength=3)
        # Every logit here is negative, so the repetition penalty multiplies it.
        logits = np.log(P[text[-1]]) * np.where(np.isin(range(3), text), 1.4, 1)
        weights = np.exp(logits - 0.8 * counts + 0.3 * (counts > 0))
        weights[0] *= text[-1] != 1
        chance *= weights[token] / weights.sum()
        text.append(token)
    return chance


def fit_with_processors(grammars, drafter_has_them):
    target, drafter = (bigram_client(table, grammars=grammars) for table in (P, Q))
    params = PENALTIES | {"grammar": NO_B_THEN_A}
    verifying = target.prepare([0], **params) | {"sampling": {}}
    drafting = (drafter.prepare([0], **params) if drafter_has_them else {}) | {"sampling": {}}
    outcomes = sample_from(target, drafter, 3, verifying, drafting) @ [9, 3, 1]
    law = np.array([processed_chance(output) for output in product(range(3), repeat=3)])
    assert law[outcomes].all(), "an output breaks the grammar"
    # The test is sound only where several are expected, so the rare outputs count as one.
    common = law * TRIALS >= 5
    cells = common.cumsum() * common
    return fit(cells[outcomes], np.bincount(cells, law))


@pytest.mark.parametrize("drafter_has_them", [True, False])
def test_rule_2_samples_the_masked_and_penalised_target(abc_grammars, drafter_has_them):
    assert fit_with_processors(abc_grammars, drafter_has_them) > SIGNIFICANCE


def test_the_chi_square_test_notices_counts_that_miss_the_rounds_drafts(abc_grammars, monkeypatch):
    penalties = Processor._penalties

    def without_the_drafts(self, drafted, guesses):
        first = penalties(self, drafted, [])
        return first._replace(amounts=first.amounts.repeat(len(guesses) + 1, 0))

    monkeypatch.setattr(Processor, "_penalties", without_the_drafts)
    assert fit_with_processors(abc_grammars, drafter_has_them=True) < SIGNIFICANCE**3


# Rule 65280


def sample_with_noise(q, length, sampling, m):
    """A continuation of token 0 for each of TRIALS seeds, and how many drafts were accepted."""
    target, drafter, accepted = bigram_client(P), bigram_client(q), 0
    texts = [[0] for _ in range(TRIALS)]
    while active := [(seed, text) for seed, text in enumerate(texts) if len(text) <= length]:
        calls = [
            verify(str(seed), [], text, rule=65280, sampling=sampling)
            | {"noise_keys": noise_keys(seed, len(text), m + 1)}
            for seed, text in active
        ]
        if m:
            drafts = drafter.send(*(call | {"op": "draft", "m": m} for call in calls))
            for call, draft in zip(calls, drafts, strict=True):
                call["draft"] = draft["tokens"]
        for (_, text), call, verdict in zip(active, calls, target.send(*calls), strict=True):
            draft = call["draft"]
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
    keys = torch.tensor([0, noise.signed(2**64 - 1)])
    of_zero, of_largest = noise.gumbel(keys, torch.arange(9)).numpy()
    assert of_zero[:3] == pytest.approx(-np.log(-np.log(uniforms)), rel=1e-14)
    assert of_largest[7] == noise.gumbel(keys, torch.tensor([7]))[1, 0]
