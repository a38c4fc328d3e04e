"""Draft and verify calls under a grammar."""

import dataclasses
import re

import numpy as np
import pytest
from llguidance import LLParserLimits

from sdcp_models.interface import grammar
from sdcp_models.interface.messages import (
    GRAMMAR_TOO_COMPLEX,
    NO_TOKEN_LEFT,
)
from tests import tiny_models
from tests.models.client import Client, Recorder, positional, verify
from tests.models.sampling.processors.calls import DIGITS, PROMPT, accept, decode, ids, text_of
from tests.tiny_models import EOS, VOCAB

OPEN_CALL = VOCAB - 2  # a special token, which stands for the one that opens a tool call


def test_a_grammar_binds_from_the_draft_after_the_token_that_opens_a_call(client):
    source = f"start: /[a-z]*/ (<[{OPEN_CALL}]> /[0-9]+/)?"
    fields = client.prepare(PROMPT, grammar=source, stop=[EOS])
    opening = [*ids("x"), OPEN_CALL]
    assert accept(client, opening + ids("123"), **fields)["accepted"] == 5
    verdict = accept(client, opening + ids("x23"), **fields)
    assert verdict["accepted"] == 2
    assert verdict["token"] in ids("0123456789")


def test_a_forbidden_draft_is_rejected_and_the_answer_goes_on(client):
    fields = client.prepare(PROMPT, grammar=DIGITS)
    verdict = accept(client, ids("4x2"), **fields)
    assert verdict["accepted"] == 1
    assert verdict["token"] in ids("0123456789")
    assert accept(client, ids("2"), [*ids("4"), verdict["token"]], **fields)["accepted"] == 1


@pytest.mark.parametrize(
    "rule",
    [{}, {"rule": 2, "token_draws": [0.5]}, {"rule": 65280, "noise_keys": [1], "logprobs": 1}],
)
def test_a_bias_and_a_grammar_that_leave_no_token_fail_their_call_alone(tiny, client, rule):
    fields = client.prepare(PROMPT, grammar=DIGITS, bias=[(t, -100) for t in ids("0123456789")])
    bad, good = client.send(verify("bad", [], PROMPT, **fields | rule), verify("good", [], PROMPT))
    assert bad["code"] == NO_TOKEN_LEFT
    assert "the grammar, logit_bias" in bad["error"]
    tiny_models.assert_greedy(tiny(), PROMPT, [good["token"]])


def test_the_tokens_before_a_row_with_none_left_go_out_as_in_plain_decoding(client):
    fields = client.prepare(PROMPT, grammar='start: "abc"', bias=[(ids("c")[0], -100)])
    assert accept(client, ids("abc"), **fields) == {"accepted": 1, "token": ids("b")[0]}
    assert accept(client, [], ids("ab"), **fields)["code"] == NO_TOKEN_LEFT


@pytest.mark.parametrize("sampling", [None, {}])
def test_a_draft_ends_at_a_row_with_no_token_left(client, sampling):
    fields = client.prepare(
        PROMPT, grammar="start: /[ab][cd]/", bias=[(t, -100) for t in ids("cd")]
    )
    call = positional("draft", "s", [], PROMPT, m=9, sampling=sampling, draws=[0.5] * 9, **fields)
    assert len(client.call(call)["tokens"]) == 2
    assert np.isfinite(client.response.q_probs).all()


def test_a_stop_token_ends_only_a_whole_match(client):
    (stop,) = ids("7")
    fields = client.prepare(PROMPT, grammar="start: /[0-9]{3}/", stop=[stop], bias=[(stop, 100)])
    assert [token == stop for token in decode(client, 4, **fields)] == [False, False, False, True]


def test_a_grammar_may_name_a_special_stop_token_itself(client):
    fields = client.prepare(PROMPT, grammar=f'start: "a" <[{EOS}]>', stop=[EOS])
    assert decode(client, 9, **fields) == [*ids("a"), EOS]


def test_a_drafted_stop_token_after_a_whole_match_counts_as_accepted(client):
    fields = client.prepare(PROMPT, grammar='start: "ab"', stop=[EOS])
    assert accept(client, [*ids("ab"), EOS], **fields)["accepted"] == 3


def test_a_grammar_that_is_too_complex_to_follow_says_so(client, monkeypatch):
    monkeypatch.setattr(
        grammar, "_LIMITS", LLParserLimits(max_items_in_row=20, verbose_errors=False)
    )
    fields = client.prepare(PROMPT, grammar="start: s\ns: s s | /[ab]/")
    refusal = accept(client, [], ids("a" * 40), **fields)
    assert refusal["code"] == GRAMMAR_TOO_COMPLEX
    assert "max_items_in_row of 20" in refusal["error"]
    assert accept(client, ids("a"), **fields)["accepted"] == 1


# Forced tokens


@pytest.mark.parametrize("how", [{}, {"sampling": {}, "draws": [0.4] * 32}])
def test_forced_tokens_cost_no_pass(model, how):
    recorder = Recorder(model.runner)
    client = Client(dataclasses.replace(model, runner=recorder), arrays=True)
    source = 'start: "name=" /[a-z]/ ",age=" /[0-9]/ ",sex=" /[fm]/'
    fields = client.prepare(PROMPT, grammar=source, stop=[EOS])
    result = client.call(positional("draft", "s", [], PROMPT, m=18, **fields | how))
    assert re.fullmatch("name=[a-z],age=[0-9],sex=[fm]", text_of(result["tokens"]))
    assert sorted(set(range(18)) - set(result["forced"])) == [5, 11, 17]
    assert recorder.passes == [[len(PROMPT) + 5], [6], [6]]
    # The KV of the forced tokens is as if each had had a pass of its own.
    held = PROMPT + result["tokens"][:-1]
    kept, fresh = verify("s", held, [1], logprobs=3), verify("t", [], [*held, 1], logprobs=3)
    assert client.call(kept) == client.call(fresh)


@pytest.mark.parametrize(("floors", "length"), [([2], 3), ([0, 2], 6), ([0, 0, 2], 7), ([], 8)])
def test_the_confidence_floors_count_only_the_tokens_that_the_model_chose(client, floors, length):
    fields = client.prepare(PROMPT, grammar='start: "ab" /[0-9]/ "cd" /[0-9]{2}/ "efgh"')
    call = positional("draft", "s", [], PROMPT, m=8, confidence_floors=floors, **fields)
    assert len(client.call(call)["tokens"]) == length


@pytest.mark.parametrize("hint", ["a", "ab1c", "ab1x", "x", "abx"])
def test_a_hint_changes_no_draft_under_a_grammar(client, hint):
    fields = client.prepare(PROMPT, grammar='start: "ab" /[12]/ "cd" /[0-9]+/', presence_penalty=2)
    call = positional("draft", "s", [], PROMPT, m=8, **fields)
    assert client.call(call | {"hint": ids(hint)}) == client.call(call)
