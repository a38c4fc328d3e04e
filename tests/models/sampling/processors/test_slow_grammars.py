"""A grammar that is slow, or that passes a limit, harms no other request."""

import threading
import time
from types import SimpleNamespace

import pytest
from llguidance import LLParserLimits

from sdcp_models.interface import grammar
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.interface.messages import GRAMMAR_TOO_COMPLEX
from tests import tiny_models
from tests.models.client import positional, verify
from tests.models.sampling.processors.calls import DIGITS, PROMPT, ids, text_of

UNPREPARED = {"unprepared": True}
SLOW = "start: /[a-z]+/"


@pytest.fixture(autouse=True)
def wait_for_all_masks():
    """This replaces the fixture in `conftest.py`, so that engines wait as they do in a cluster."""


def until_answered(client, call):
    while (result := client.call(call)) == UNPREPARED:
        time.sleep(0.002)
    return result


@pytest.fixture
def slow(monkeypatch):
    """After `free` masks, each mask of the grammar SLOW takes `cpu_s`, and then waits for `go`."""
    state = SimpleNamespace(free=0, cpu_s=0.02, go=threading.Event(), masks=0)
    compile_ = GrammarCompiler.compile

    class SlowMatcher:
        def __init__(self, matcher):
            self._matcher = matcher

        def __getattr__(self, name):
            return getattr(self._matcher, name)

        def deep_copy(self):
            return SlowMatcher(self._matcher.deep_copy())

        def compute_bitmask(self):
            state.masks += 1
            if state.masks > state.free:
                until = time.thread_time() + state.cpu_s
                while time.thread_time() < until:
                    pass
                assert state.go.wait(10), "a forward pass waited for a mask"
            return self._matcher.compute_bitmask()

    def compile_slow(self, source):
        return SlowMatcher(compile_(self, source)) if source == SLOW else compile_(self, source)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slow)
    yield state
    state.go.set()


@pytest.mark.parametrize(
    "call", [verify("s", [], PROMPT, ids("ab")), positional("draft", "s", [], PROMPT, m=1)]
)
def test_a_pass_goes_ahead_without_a_request_whose_masks_are_slow(tiny, client, slow, call):
    call = call | client.prepare(PROMPT, grammar=SLOW)
    quick = verify("quick", [], PROMPT, **client.prepare(PROMPT, grammar=DIGITS))
    waiting, plain, digit = client.send(call, verify("plain", [], PROMPT), quick)
    assert waiting == UNPREPARED
    tiny_models.assert_greedy(tiny(), PROMPT, [plain["token"]])
    assert digit["token"] in ids("0123456789")
    slow.go.set()
    late = until_answered(client, call)
    assert slow.masks <= 3
    slow.cpu_s = 0
    assert late == until_answered(client, call | {"session": "again"})


def test_a_draft_ends_where_its_masks_turn_slow_and_the_others_go_on(client, slow):
    slow.free = 2
    call = positional("draft", "s", [], PROMPT, m=8, **client.prepare(PROMPT, grammar=SLOW))
    short, whole = client.send(call, positional("draft", "plain", [], PROMPT, m=8))
    assert (len(short["tokens"]), len(whole["tokens"])) == (2, 8)
    assert text_of(short["tokens"]).islower()


def test_a_mask_that_takes_too_long_fails_its_request_and_names_the_limit(
    client, slow, monkeypatch
):
    monkeypatch.setattr("sdcp_models.sampling.grammar.parser.MAX_MASK_S", 0.015)
    slow.free = 2
    slow.go.set()
    fields = client.prepare(PROMPT, grammar=SLOW, bias=[(ids("a")[0], 100)])
    verdict = until_answered(client, verify("s", [], PROMPT, ids("aaaa"), **fields))
    assert verdict == {"accepted": 1, "token": ids("a")[0]}
    slow.cpu_s = 0  # Plain decoding would have had no second try either.
    refusal = until_answered(client, verify("s", [*PROMPT, *ids("a")], ids("a"), **fields))
    assert refusal["code"] == GRAMMAR_TOO_COMPLEX
    assert "0.015 seconds of CPU time for one token" in refusal["error"]


def test_a_released_session_computes_no_more_masks(client, slow):
    call = verify("s", [], PROMPT, ids("a" * 20), **client.prepare(PROMPT, grammar=SLOW))
    assert client.send(call, verify("plain", [], PROMPT))[0] == UNPREPARED
    client.call({"op": "release", "session": "s"})
    slow.go.set()
    client.engine._mask_threads.pool.shutdown()
    assert slow.masks == 1


def test_a_request_that_exhausts_the_lexer_fails_no_later_one_with_its_grammar(client, monkeypatch):
    limits = LLParserLimits(step_lexer_fuel=2000, verbose_errors=False)
    monkeypatch.setattr(grammar, "_LIMITS", limits)
    fields = client.prepare(PROMPT, grammar=r"start: /(\w+\W*){1,201}/")
    before = until_answered(client, verify("before", [], PROMPT, ids("abcd"), **fields))
    refusal = until_answered(client, verify("long", [], PROMPT + ids("ab," * 60), **fields))
    assert until_answered(client, verify("after", [], PROMPT, ids("abcd"), **fields)) == before
    assert "token" in before
    assert refusal["code"] == GRAMMAR_TOO_COMPLEX
    assert "step_lexer_fuel of 2,000" in refusal["error"]


@pytest.fixture
def rests(monkeypatch):
    """The lengths of the rests that sessions have taken, which here take no time."""
    taken = []
    clock = SimpleNamespace(**vars(time) | {"sleep": taken.append})
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads.time", clock)
    return taken


@pytest.fixture
def compilations(monkeypatch):
    """Every grammar compiles slowly. After its first time, SLOW also waits for `go`."""
    state, compile_ = SimpleNamespace(go=threading.Event(), begun=[]), GrammarCompiler.compile

    def compile_slowly(self, source):
        state.begun.append(source)
        if source == SLOW and state.begun.count(SLOW) > 1:
            assert state.go.wait(10), "another grammar waited for this one"
        return compile_(self, source)

    monkeypatch.setattr("sdcp_models.sampling.grammar.masks.CREDIT_S", -1)
    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    yield state
    state.go.set()


def test_many_sessions_of_a_slow_grammar_leave_room_to_compile_another(client, compilations):
    fields = client.prepare(PROMPT, grammar=SLOW)
    many = [verify(f"slow {number}", [], PROMPT, **fields) for number in range(6)]
    client.send(*many)
    fields = client.prepare(PROMPT, grammar=DIGITS)
    for session in ("first", "second"):
        reply = until_answered(client, verify(session, [], PROMPT, **fields))
        assert reply["token"] in ids("0123456789")
    assert compilations.begun.count(SLOW) <= 2
    compilations.go.set()
    assert len({until_answered(client, call)["token"] for call in many}) == 1


def test_a_grammars_first_session_waits_for_no_compilation(client, compilations):
    client.engine._mask_threads.slow_compilations = None
    fields = client.prepare(PROMPT, grammar=DIGITS)
    client.send(call := verify("s", [], PROMPT, **fields), verify("plain", [], PROMPT))
    client.engine._mask_threads.pool.shutdown()
    assert client.call(call)["token"] in ids("0123456789")


def test_a_session_rests_after_a_slow_compilation(client, compilations, rests):
    fields = client.prepare(PROMPT, grammar=DIGITS)
    client.send(*(verify(str(number), [], PROMPT, **fields) for number in range(4)))
    client.engine._mask_threads.pool.shutdown()
    assert len(rests) >= len(compilations.begun) - 1 == 3


def test_an_ambiguous_grammar_is_followed_outside_a_plain_sessions_passes(
    tiny, client, monkeypatch
):
    """Its first rest lasts until the plain session has ended, which so must wait for no mask."""
    resting, go = threading.Event(), threading.Event()

    def rest(_):
        resting.set()
        assert go.wait(30), "a forward pass waited for the grammar"

    clock = SimpleNamespace(**vars(time) | {"sleep": rest})
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads.time", clock)
    # With no top-up the credit runs out on a machine of any speed.
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads.CREDIT_S", 0.001)
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads._CREDIT_PER_STEP_S", 0)
    fields = client.prepare(PROMPT, grammar="start: s\ns: w | s s\nw: /[a-z ]/")
    call, output = verify("s", [], PROMPT + ids("a" * 230), **fields), []
    try:
        for _ in range(8):
            waiting, plain = client.send(call, verify("plain", [], PROMPT + output))
            assert waiting == UNPREPARED
            assert resting.wait(30)
            output.append(plain["token"])
    finally:
        client.call({"op": "release", "session": "s"})
        go.set()
    tiny_models.assert_greedy(tiny(), PROMPT, output)
