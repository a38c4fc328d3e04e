"""Verify requests with branches: the same tokens and KV as a chain, in fewer passes."""

import dataclasses

import numpy as np
import pytest

from sdcp_models.backends.runner import Span, forward_all
from sdcp_models.interface.messages import RUNNERS_UP
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.models.client import Client, Recorder, positional, verify

PROMPT = list(range(30, 43))
KEYS = [7919 * (place + 1) for place in range(100)]
TARGETS = {
    "exact": ("llama", {}, {}),
    "bf16": ("llama", {}, {"precision": "bf16"}),
    "int8": ("llama", {}, {"precision": "int8"}),
    "wide heads": ("qwen3", {"head_dim": 32}, {}),
    "sliding window": ("mistral", {"sliding_window": 8}, {}),
}


def target(tiny, name="exact", kv_mb=1):
    architecture, shape, options = TARGETS[name]
    return load(tiny(architecture, **shape), kv_mb=kv_mb, **options)


def terms(seeded, place, count):
    """The fields of a request whose first token is the output's at this place."""
    return {"sampling": {"top_k": 20}, "noise_keys": KEYS[place:][:count]} if seeded else {}


def plain(client, count, seeded=False, **fields):
    """The tokens and logprobs of decoding without drafts."""
    text, rows = list(PROMPT), []
    for place in range(count):
        call = verify("plain", [], text, logprobs=2, **terms(seeded, place, 1), **fields)
        reply = client.call(call | {"rule": 65280 if seeded else 1})
        text.append(reply["token"])
        rows += reply["logprobs"]
    client.call({"op": "release", "session": "plain"})
    return text[len(PROMPT) :], rows


def wrong_from(place, answer, length=6):
    return [*answer[:place], *(token ^ 1 for token in answer[place:length])]


# The prompt ends three positions before its page does.
@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("name", TARGETS)
def test_the_second_branch_wins_and_leaves_the_kv_of_a_fresh_pass(tiny, name, place):
    model = target(tiny, name)
    recorder = Recorder(model.runner)
    client = Client(dataclasses.replace(model, runner=recorder), arrays=True)
    answer, logprobs = plain(client, 8)
    branches = [(place, answer[place] ^ 2), (place, answer[place]), (5, answer[5] ^ 4)]
    recorder.passes.clear()
    call = verify("s", [], PROMPT, wrong_from(place, answer), branches=branches, logprobs=2)
    reply = client.call(call)
    assert reply == {
        "accepted": place + 1,
        "token": answer[place + 1],
        "branch": 1,
        "logprobs": logprobs[: place + 2],
    }
    assert recorder.passes == [[len(PROMPT) + 6, 1, 1, 1]]
    assert client.call(call) == reply

    path = PROMPT + answer[: place + 1]
    assert client.info()["pages_used"] == -(-len(path) // 16)
    after = client.call(verify("s", path, [reply["token"]], logprobs=2))
    assert after["logprobs"] == [logprobs[place + 2]]


def test_a_branch_of_a_model_on_the_general_runner(tiny):
    client = Client(load(tiny("gpt2"), kv_mb=1))
    answer, _ = plain(client, 8)
    reply = client.call(verify("s", [], PROMPT, wrong_from(4, answer), branches=[(4, answer[4])]))
    assert reply == {"accepted": 5, "token": answer[5], "branch": 0}


def test_a_branch_counts_only_where_the_draft_first_fails(tiny):
    client = Client(target(tiny))
    answer, _ = plain(client, 8)
    branches = [(1, answer[1]), (1, answer[2]), (3, answer[3]), (3, answer[2])]
    reply = client.call(verify("s", [], PROMPT, wrong_from(2, answer), branches=branches))
    assert reply == {"accepted": 2, "token": answer[2]}
    assert client.info()["pages_used"] == 2


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize(
    "params", [{}, {"frequency_penalty": 1.5, "repetition_penalty": 1.3}], ids=["bare", "penalised"]
)
def test_trees_give_the_text_of_plain_decoding_in_fewer_rounds(tiny, seeded, params):
    client = Client(target(tiny), arrays=True)
    drafter = Client(load(tiny(noise=2 * tiny_models.DRAFT_NOISE), kv_mb=1), arrays=True)
    fields = client.prepare(PROMPT, **params) if params else {}
    expected, _ = plain(client, 80, seeded, **fields)

    def rounds(uses_branches):
        text, keep, count = list(PROMPT), 0, 0
        while (place := len(text) - len(PROMPT)) < 80:
            draft = drafter.call(positional("draft", "s", [], text, m=3, **terms(seeded, place, 3)))
            branches = [(i // RUNNERS_UP, token) for i, token in enumerate(draft["runners_up"])]
            own = terms(seeded, place, 4) | fields | {"rule": 65280 if seeded else 1}
            own |= {"branches": branches * uses_branches, "scope": "shared"}
            reply = client.call(verify("s", text[:keep], text[keep:], draft["tokens"], **own))
            text += draft["tokens"][: reply["accepted"]]
            if "branch" in reply:
                text[-1] = branches[reply["branch"]][1]
            keep, count = len(text), count + 1
            text.append(reply["token"])
        assert text[len(PROMPT) :][:80] == expected
        return count

    assert rounds(True) < 0.9 * rounds(False)


def test_a_branch_follows_the_grammar_and_may_end_it(tiny):
    client = Client(target(tiny))
    a, b, c = (ord(letter) - ord("!") for letter in "abc")
    grammar = '{"grammars": [{"lark_grammar": "start: \\"abc\\""}]}'
    fields = client.prepare(PROMPT, grammar=grammar, stop=[tiny_models.EOS])
    reply = client.call(verify("s", [], PROMPT, [a, c], branches=[(1, b)], **fields))
    assert reply == {"accepted": 2, "token": c, "branch": 0}
    # Nothing may follow the stop token, and that must not fail the round that reaches it.
    end = [(3, tiny_models.EOS)]
    reply = client.call(verify("s", [], PROMPT, [a, b, c, a], branches=end, **fields))
    assert [*[a, b, c, tiny_models.EOS][: reply["accepted"]], reply["token"]][3] == tiny_models.EOS


def test_a_branch_ignores_the_processors_of_an_earlier_request(tiny):
    client = Client(target(tiny))
    answer, _ = plain(client, 8)
    client.call(verify("s", [], PROMPT, **client.prepare(PROMPT, bias=[(answer[3], -100)])))
    reply = client.call(verify("s", [], PROMPT, wrong_from(2, answer), branches=[(2, answer[2])]))
    assert reply["token"] == answer[3]


def test_a_full_pool_drops_the_branches_and_no_session(tiny):
    client = Client(target(tiny, kv_mb=2 / 128))
    answer, _ = plain(client, 8)
    reply = client.call(verify("s", [], PROMPT, wrong_from(2, answer), branches=[(2, answer[2])]))
    assert reply == {"accepted": 2, "token": answer[2]}


def test_a_pass_that_raises_frees_its_branches_pages(tiny, monkeypatch):
    model = target(tiny)
    client = Client(model)
    monkeypatch.setattr(model.runner, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        client.call(verify("s", [], PROMPT, [1, 2], branches=[(0, 3), (1, 4)]))
    client.call({"op": "release", "session": "s"})
    assert client.info()["pages_used"] == 0


def test_a_branch_may_fall_in_a_later_pass_than_its_draft(tiny):
    runner = target(tiny).runner
    runner.max_rows = 20
    text = list(range(20))
    spans = [Span(text, 0, [0, 1], 0), Span([99], 18, [0, 2], 1, parent_page=1)]
    expected = forward_all(runner, [Span([*text[:18], 99], 0, [3, 4], 1)])
    np.testing.assert_array_equal(forward_all(runner, spans), expected)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"branches": [(2, 5)]}, "at a place below M"),
        ({"branches": [(0, 5)] * 65}, "at most 64 branches"),
        ({"branches": [(0, 999)]}, "outside the vocabulary"),
        ({"branches": [(0, 5)], "rule": 0}, "need rule 1 or 65280"),
    ],
)
def test_bad_branches_are_refused(tiny, fields, reason):
    assert reason in Client(target(tiny)).call(verify("s", [], PROMPT, [1, 2], **fields))["error"]


def test_an_engine_without_trees_says_so(tiny):
    client = Client(dataclasses.replace(target(tiny), runs_branches=False))
    assert "draft-trees" not in client.info()["features"]
    assert "no branches" in client.call(verify("s", [], PROMPT, [1], branches=[(0, 2)]))["error"]


def test_runners_up_are_the_next_most_probable_tokens(tiny):
    reply = Client(target(tiny)).call(positional("draft", "s", [], PROMPT, m=2))
    rows = tiny_models.reference_logits(tiny(), PROMPT + reply["tokens"][:1])[-2:]
    chances, ids = rows.softmax(1).topk(1 + RUNNERS_UP)
    assert reply["runners_up"] == ids[:, 1:].ravel().tolist()
    assert reply["runner_up_confidences"] == pytest.approx(chances[:, 1:].ravel(), abs=1e-4)
