"""The call interface on tiny models: positions, batching, the pool and bad calls."""

import dataclasses
import math

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from sdcp_models.device_copies import download
from sdcp_models.interface import wire
from sdcp_models.interface.tensors import BadBatch, Tensors
from sdcp_models.kv.block_tables import IDLE_LIMIT_S, KvCache
from sdcp_models.kv.pages import PageAllocator
from sdcp_models.loading.load import load
from sdcp_models.sampling import sampler
from tests import tiny_models
from tests.models.client import Client, Recorder, positional, speculate, verify

PROMPT = list(range(30, 50))
MISS = {"miss": True}
PAGE_MB = 1 / 128


@pytest.fixture(scope="module", params=["step by step", "running ahead"])
def model(tiny, request):
    """The second is how a GPU is scheduled."""
    return dataclasses.replace(load(tiny(), kv_mb=1), runs_ahead=request.param == "running ahead")


@pytest.fixture(params=["json", "arrays"])
def client(model, request):
    return Client(model, arrays=request.param == "arrays")


@pytest.fixture
def recorded(model):
    recorder = Recorder(model.runner)
    return Client(dataclasses.replace(model, runner=recorder)), recorder.passes


def release(session):
    return {"op": "release", "session": session}


def usage(client):
    info = client.info()
    return info["sessions"], info["pages_used"]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize(
    ("drafter", "least", "most"),
    [({"noise": tiny_models.DRAFT_NOISE}, 1, 3), ({"seed": 1}, 0, 0.2)],
)
def test_speculation_is_greedy_decoding(tiny, architecture, drafter, least, most):
    target = Client(load(tiny(architecture), kv_mb=1))
    drafter = Client(load(tiny(architecture, **drafter), kv_mb=1, quantize=True))
    output, accepted = speculate(target, drafter, PROMPT, 100)
    tiny_models.assert_greedy(tiny(architecture), PROMPT, output)
    assert len(set(output)) > 20
    assert least <= np.mean(accepted) <= most
    assert target.call(release("s")) == {}
    assert usage(target) == (0, 0)


def test_assert_greedy_notices_a_wrong_token(tiny, client):
    token = client.call(verify("s", [], PROMPT))["token"]
    with pytest.raises(AssertionError, match="below the best"):
        tiny_models.assert_greedy(tiny(), PROMPT, [token ^ 1])


def test_padding_ids_are_never_chosen(tiny):
    target = Client(load(tiny(padded_vocab=320), kv_mb=1))
    drafter = Client(load(tiny(padded_vocab=277), kv_mb=1, quantize=True))
    output, _ = speculate(target, drafter, PROMPT, 30)
    tiny_models.assert_greedy(tiny(), PROMPT, output)
    last = [1 - 2**-53]
    drafter.call(positional("draft", "s", [], PROMPT, m=1, sampling={}, draws=last))
    assert drafter.response.q_ids.max() < tiny_models.VOCAB
    hot = verify("s", [], PROMPT, rule=2, sampling={"temperature": 100}, token_draws=last)
    assert target.call(hot)["token"] == tiny_models.VOCAB - 1


def test_a_retry_is_harmless(client):
    assert client.call(positional("extend", "s", [], PROMPT)) == {}
    call = verify("s", PROMPT, [1], [2, 3])
    fresh = client.call(verify("other", [], [*PROMPT, 1], [2, 3]))
    assert [client.call(call), *client.send(call, call)] == [fresh] * 3


def test_a_prefix_that_is_not_held_is_a_miss(client):
    client.call(positional("extend", "s", [], PROMPT))
    assert client.call(verify("unknown", PROMPT, [1])) == MISS
    assert client.call(verify("s", PROMPT, [1]) | {"keep": len(PROMPT) + 1}) == MISS
    assert client.call(verify("s", [0, *PROMPT[1:]], [1])) == MISS
    assert usage(client) == (1, 2)
    assert "token" in client.call(verify("s", PROMPT, [1]))


def test_rollback_frees_pages_and_forgets_the_tail(client):
    client.call(positional("extend", "s", [], PROMPT * 3))
    assert usage(client) == (1, 4)
    client.call(verify("s", PROMPT[:5], [1], [2]))
    assert usage(client) == (1, 1)
    assert client.call(verify("s", PROMPT[:7], [1])) == MISS
    assert "token" in client.call(verify("s", [*PROMPT[:5], 1, 2], [3]))


def test_a_batch_is_one_pass_and_drafts_step_together(recorded):
    client, passes = recorded
    calls = [
        positional("draft", "a", [], PROMPT, m=3),
        positional("extend", "b", [], PROMPT[:7]),
        verify("c", [], [1, 2], [3]),
        positional("draft", "d", [], [4], m=2),
    ]
    together = client.send(*calls)
    assert passes == [[3, 20, 1, 7], [1, 1], [1]]
    assert together == [client.call(call) for call in calls]


def test_calls_of_one_session_take_effect_in_order(client):
    last = verify("s", PROMPT, [1])
    results = client.send(positional("extend", "s", [], PROMPT), last, release("s"), last)
    assert results == [{}, client.call(verify("t", [], [*PROMPT, 1])), {}, MISS]


def test_a_restarted_gateway_releases_its_own_sessions_only(client):
    opening = [positional("extend", name, [], PROMPT) for name in ("a 1", "a 2", "ab 1")]
    client.send(*opening, {"op": "release_all", "starting_with": "a "})
    assert usage(client)[0] == 1
    assert client.call(verify("ab 1", PROMPT, [1])) != MISS


def test_the_least_recently_used_session_outside_the_pass_is_evicted(tiny):
    client = Client(load(tiny(), kv_mb=6 * PAGE_MB))
    client.send(*(positional("extend", name, [], PROMPT) for name in "abc"))
    client.call(verify("a", PROMPT, [1]))
    client.send(positional("extend", "d", [], PROMPT), verify("b", PROMPT, [1]))
    results = client.send(*(verify(name, PROMPT, [1]) for name in "cabd"))
    assert results[0] == MISS
    assert results[1] == results[2] == results[3] != MISS


def test_a_session_in_the_pass_is_never_evicted_however_old():
    cache, tables = KvCache(PageAllocator(2)), {}
    for name in ("old", "new"):
        tables[name] = cache.open(name, None, now_s=0)
        cache.reserve({name: 1})
    cache.reserve({"old": 17})
    assert (len(cache), sorted(tables["old"].pages)) == (1, [0, 1])


def test_a_batch_too_large_for_the_pool_is_split(tiny):
    client = Client(load(tiny(), kv_mb=5 * PAGE_MB))
    prompts = [list(range(i, i + 14)) for i in range(7)]
    results = client.send(*(positional("draft", str(p), [], p, m=6) for p in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        tiny_models.assert_greedy(tiny(), prompt, result["tokens"])
    client.send(*(release(str(prompt)) for prompt in prompts))
    assert usage(client) == (0, 0)


def test_a_session_evicted_earlier_in_its_batch_is_a_miss(tiny):
    client = Client(load(tiny(), kv_mb=3 * PAGE_MB))
    client.call(positional("extend", "a", [], PROMPT))
    results = client.send(positional("extend", "b", [], PROMPT), verify("a", PROMPT, [1]))
    assert results == [{}, MISS]


def test_idle_sessions_are_dropped(model):
    now_s = 0
    client = Client(model, clock=lambda: now_s)
    client.send(*(positional("extend", name, [], PROMPT) for name in "ab"))
    now_s = IDLE_LIMIT_S - 1
    client.call(verify("a", [], [1]))
    assert usage(client) == (2, 3)
    now_s += 1
    assert usage(client) == (1, 1)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (verify("s", [], [tiny_models.VOCAB]), "outside the vocabulary"),
        (verify("s", [], [1], [2**70]), "outside the vocabulary"),
        (verify("s", [], [-1]), "tokens"),
        (verify("s", [], [1.0]), "tokens"),
        (verify("s", [], []), "tokens"),
        (verify("s", [], [1] * 250, [1] * 7), "exceed the context"),
        (verify("s", [], [1], rule=3), "rule"),
        (verify("s", [], [1], rule=2), "token_draws"),
        (verify("s", [], [1], rule=2, token_draws=[1]), "token_draws"),
        (verify("s", [], [1], sampling={"temperature": math.nan}), "temperature"),
        (positional("draft", "s", [], [1], m=0), "draft.m"),
        (positional("draft", "s", [], [1], m=2, sampling={}, draws=[0]), "draws"),
        ({"op": "dance"}, "malformed"),
        (7, "malformed"),
    ],
)
def test_a_bad_call_fails_alone(client, call, reason):
    client.call(positional("extend", "s", [], PROMPT))
    good = verify("s", PROMPT, [1])
    bad_result, good_result = client.send(call, good)
    assert reason in bad_result["error"]
    assert good_result == client.call(good) != MISS


@pytest.mark.parametrize("body", [b"", b"\xff", b"{}"])
def test_a_request_must_be_a_json_list(body):
    with pytest.raises(BadBatch):
        wire.decode_requests(Tensors(body))


def test_nan_logits_fail_their_call_alone(tiny, tmp_path):
    file = tiny_models.build(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.embed_tokens.weight"][200] = math.nan
    save_file(weights, file)
    client = Client(load(str(tmp_path), kv_mb=1))
    bad, good = client.send(verify("bad", [], [200] * 9), verify("good", [], PROMPT))
    assert "NaN" in bad["error"]
    assert usage(client) == (1, 2)
    tiny_models.assert_greedy(tiny(), PROMPT, [good["token"]])
    tiny_models.assert_greedy(tiny(), [1], [client.call(verify("heir", [], [1]))["token"]])


def sampled_verify(session, held, token, **fields):
    draws = {"accept_draws": [0], "token_draws": [0, 0], "q_lengths": [1]}
    return verify(session, held, [1], [token], rule=2, **draws | fields)


def test_calls_that_fail_or_miss_still_consume_their_q_rows(client):
    results = client.send(
        sampled_verify("a", [5], 10),
        sampled_verify("b", [], 11, token_draws=[]),
        sampled_verify("c", [], 12),
        sampled_verify("d", [], 13),
        sampled_verify("e", [], 14),
        q_ids=[10, 11, 12, 99],
        q_probs=[1] * 4,
    )
    assert results[0] == MISS
    assert "token_draws" in results[1]["error"]
    assert results[2]["accepted"] == 1
    assert "q row of draft token 13" in results[3]["error"]
    assert "lacks the q rows" in results[4]["error"]


def test_rows_after_unreadable_lengths_are_not_guessed(client):
    calls = sampled_verify("a", [], 10, q_lengths=[-1]), sampled_verify("b", [], 10)
    results = client.send(*calls, q_ids=[10, 10], q_probs=[1, 1])
    assert all("q_lengths" in result["error"] for result in results)


def test_greedy_drafts_and_their_limits(tiny, client):
    def draft(**limits):
        return client.call(positional("draft", "s", [], PROMPT, m=5, **limits))

    result = draft()
    tokens, confidences = result["tokens"], result["confidences"]
    rows = tiny_models.reference_logits(tiny(), PROMPT + tokens[:-1])[-5:].softmax(dim=1)
    assert (tokens, result["q_lengths"]) == (rows.argmax(dim=1).tolist(), [])
    np.testing.assert_allclose(confidences, rows.amax(dim=1), rtol=1e-3)
    assert client.call(verify("s", PROMPT + tokens, [1])) == MISS
    assert client.call(verify("s", PROMPT + tokens[:-1], [1])) != MISS

    assert draft(stop=[tokens[1]])["tokens"] == tokens[:2]
    floors = [0, 0, 1.001 * math.prod(confidences[:3])]
    assert draft(confidence_floors=floors)["tokens"] == tokens[:3]
    assert draft(confidence_floors=[1])["tokens"] == tokens[:1]


@pytest.mark.parametrize("sampling", [None, {"temperature": 1}])
@pytest.mark.parametrize(("right", "wrong", "m"), [(0, 3, 5), (2, 2, 5), (4, 0, 5), (4, 0, 2)])
@pytest.mark.parametrize("model", ["step by step"], indirect=True)
def test_a_hint_saves_passes_and_changes_no_draft(recorded, sampling, right, wrong, m):
    client, passes = recorded
    call = positional("draft", "s", [], PROMPT, m=5, sampling=sampling, draws=[0.3] * 5)
    tokens = client.call(call)["tokens"]
    hint = tokens[:right] + [token ^ 1 for token in tokens[right : right + wrong]]
    passes.clear()
    assert client.call(call | {"hint": hint, "m": m})["tokens"] == tokens[:m]
    assert len(passes) == max(1, m - right)
    assert client.call(verify("s", PROMPT + tokens[:m], [1])) == MISS
    assert client.call(verify("s", PROMPT + tokens[: m - 1], [1])) != MISS


def test_running_ahead_changes_no_draft_and_waits_once(tiny, monkeypatch):
    calls = [
        positional("draft", "a", [], PROMPT, m=6, hint=[1, 2]),
        positional("draft", "b", [], [3] * 15, m=4, sampling={}, draws=[0.3, 0.9, 0.1, 0.5]),
        verify("c", [], [1, 2], [3], logprobs=2),
        positional("draft", "d", [], [4], m=5, sampling={"top_p": 0.9}, noise_keys=[1, 2, 3, 4, 5]),
        positional("draft", "e", [], [5], m=8, confidence_floors=[0, 1]),
    ]
    model, waits = load(tiny(), kv_mb=1), []
    patient, eager = Client(model), Client(dataclasses.replace(model, runs_ahead=True))
    expected = patient.send(*calls)
    monkeypatch.setattr(sampler, "download", lambda *args: waits.append(1) or download(*args))
    assert eager.send(*calls) == expected
    assert len(waits) == 1
    np.testing.assert_array_equal(eager.response.q_probs, patient.response.q_probs)
    assert usage(eager) == usage(patient)


@pytest.mark.parametrize(("length", "drafted"), [(254, 3), (256, 1)])
def test_no_draft_pass_runs_past_the_context(client, length, drafted):
    assert len(client.call(positional("draft", "s", [], [1] * length, m=8))["tokens"]) == drafted


def test_drafts_are_sampled_from_the_published_rows(client):
    draws = [0.1, 0.999, 0.6]
    call = positional("draft", "s", [], PROMPT, m=3, sampling={"temperature": 4}, draws=draws)
    result = client.call(call)
    assert result["q_lengths"] == [32] * 3
    ids, probs = client.response.q_ids.reshape(3, 32), client.response.q_probs.reshape(3, 32)
    mass = probs.astype(float).cumsum(axis=1)
    picks = [ids[i, np.argmax(mass[i] > draws[i] * mass[i, -1])] for i in range(3)]
    assert result["tokens"] == picks
    np.testing.assert_allclose(result["confidences"], 0.4 + 0.6 * probs.max(axis=1), rtol=1e-6)
