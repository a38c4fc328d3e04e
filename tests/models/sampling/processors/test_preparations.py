"""How a session's processors are compiled, kept and refused."""

import dataclasses
import json
import threading

import pytest
from tokenizers import Tokenizer, decoders, models

from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.sampling import processors
from tests import tiny_models
from tests.models.client import Client, prepare, verify
from tests.models.sampling.processors.calls import DIGITS, PROMPT, decode, ids

UNPREPARED = {"unprepared": True}


@pytest.fixture
def held_back(monkeypatch):
    """Grammars compile only once the event is set. The list has those that have started."""
    go, started, compile_ = threading.Event(), [], GrammarCompiler.compile

    def compile_later(self, source):
        started.append(source)
        assert go.wait(10), "the engine waited for a grammar"
        return compile_(self, source)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_later)
    yield go, started
    go.set()


def test_a_slow_grammar_holds_up_no_other_session(tiny, client, held_back):
    name = json.dumps({"grammar": DIGITS})
    slow = verify("slow", [], PROMPT, processors=name, prompt_tokens=len(PROMPT))
    *waiting, other = client.send(prepare(name, grammar=DIGITS), slow, verify("other", [], PROMPT))
    assert waiting == [UNPREPARED] * 2
    tiny_models.assert_greedy(tiny(), PROMPT, [other["token"]])
    assert len(decode(client, 2, **client.prepare(PROMPT, presence_penalty=1))) == 2
    held_back[0].set()
    client.prepare(PROMPT, grammar=DIGITS)
    assert client.call(slow)["token"] in ids("0123456789")


def test_grammars_in_a_burst_do_not_push_each_other_out(loaded, held_back, monkeypatch):
    monkeypatch.setattr(processors, "_KEPT_UNUSED", 2)
    client, (go, started) = Client(loaded), held_back
    burst = [prepare(str(n), grammar=f'start: "{n}"') for n in range(5)]
    assert client.send(*burst, *burst) == [UNPREPARED] * 10
    go.set()
    client.engine._preparations._threads.shutdown()
    assert len(started) == 5


def test_settings_are_kept_while_a_session_uses_them(loaded, monkeypatch):
    monkeypatch.setattr(processors, "_KEPT_UNUSED", 1)
    client = Client(loaded)
    call = verify("s", [], PROMPT, **client.prepare(PROMPT, min_tokens=1))
    result = client.call(call)
    client.prepare(PROMPT, min_tokens=2)
    assert client.call(call) == result != UNPREPARED
    client.call({"op": "release", "session": "s"})
    assert client.call(call) == UNPREPARED


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (prepare("n", grammar="start: missing"), "cannot be compiled"),
        (prepare("n", repetition_penalty=0), "repetition_penalty"),
        (prepare("n", typical_p=0.5), "typical_p"),
        (verify("s", [], [1], processors="n"), "prompt_tokens"),
        (verify("s", [], [1], processors="n", prompt_tokens=2), "prompt_tokens"),
    ],
)
def test_bad_settings_are_refused(client, call, reason):
    while (result := client.call(call)) == UNPREPARED and call["op"] == "prepare":
        pass
    assert reason in result["error"]


def test_a_model_whose_tokenizer_has_no_grammars_serves_the_other_processors(loaded):
    client = Client(dataclasses.replace(loaded, grammars=None))
    assert set(Client(loaded).info()["features"]) - set(client.info()["features"]) == {"grammar"}
    assert "cannot be used with a grammar" in client.call(prepare("n", grammar=DIGITS))["error"]
    assert decode(client, 2, **client.prepare(PROMPT, bias=[(9, 100)])) == [9, 9]


def test_a_tokenizer_that_llguidance_cannot_use_has_no_compiler(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert GrammarCompiler.of(tmp_path / "tokenizer.json", 2) is None
