"""The child processes that try out grammars: whose fault their death is, and when they end."""

import asyncio
import os
import shutil
import signal
import subprocess
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.errors import ApiError
from sdcp.frontend.grammar.building import Grammar, Grammars
from sdcp.frontend.grammar.checking import GrammarChecker
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.sessions.shards import Shards
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.stored.catalogue import Catalogue, Version
from tests import tiny_models
from tests.gateway.frontend.stand_ins import TOKENIZER, WEIGHTS


def grammar(word):
    return Grammar(
        ["guided_grammar"], ReplyFormat(), {}, {"lark_grammar": f'start: "{word}"'}, None
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_models.build(tmp_path_factory.mktemp("tiny")) / "tokenizer.json"


@pytest.fixture
def tokenizer_file(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


@pytest.fixture
def children(monkeypatch):
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


async def test_a_checker_that_dies_of_a_missing_file_is_the_servers_fault(tokenizer_file, original):
    grammars = Grammars(tokenizer_file, tiny_models.VOCAB, {})
    tokenizer_file.unlink()
    with pytest.raises(ApiError) as failure:
        await grammars.checked(grammar("a"))
    assert (failure.value.status, failure.value.code) == (500, "grammar_checker_failed")
    assert str(tokenizer_file) not in str(failure.value)
    shutil.copy(original, tokenizer_file)
    await grammars.checked(grammar("a"))


async def test_a_checker_that_died_while_idle_is_replaced(tokenizer_file, children):
    grammars = Grammars(tokenizer_file, tiny_models.VOCAB, {})
    await grammars.checked(grammar("a"))
    os.kill(children[0].pid, signal.SIGKILL)
    children[0].wait()
    await grammars.checked(grammar("b"))
    assert len(children) == 2


async def test_no_child_outlives_its_checker(tokenizer_file, children):
    checker = GrammarChecker(tokenizer_file, tiny_models.VOCAB)
    assert await checker.fault_in(grammar("a").text, b"") is None
    del checker
    assert children[0].wait(30) == -signal.SIGKILL


@pytest.fixture
def held(monkeypatch):
    """A grammar with the word "slow" keeps its child until `go` is set. `begun` lists them."""
    state, ask = SimpleNamespace(go=threading.Event(), begun=[]), GrammarChecker._ask

    def ask_later(self, text):
        if "slow" in text:
            state.begun.append(text)
            assert state.go.wait(30), "another key's grammar waited"
        return ask(self, text)

    monkeypatch.setattr(GrammarChecker, "_ask", ask_later)
    yield state
    state.go.set()


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_key_uses_one_child_at_a_time(tokenizer_file, held, hangs_up):
    grammars = Grammars(tokenizer_file, tiny_models.VOCAB, {})
    first, *others = (
        asyncio.create_task(grammars.checked(grammar(word), b"greedy"))
        for word in ("slow 1", "slow 2", "slow 2")
    )
    await grammars.checked(grammar("a"), b"other")
    if hangs_up:
        first.cancel()
    await grammars.checked(grammar("b"), b"other")
    await grammars.checked(grammar("b"), b"greedy")  # A known grammar needs no turn.
    assert len(held.begun) == 1
    held.go.set()
    await asyncio.gather(*others)
    assert len(held.begun) == 2


async def test_no_checker_outlives_its_model(node, backend, tokenizer_folder, children):
    """The test holds every model, as the settings and a request under way do."""

    def load(name, version=None):
        target = TargetTracker(TOKENIZER, Wanted(WEIGHTS))
        return ServedModel(name, Vocabulary(tokenizer_folder("plain")), target, version=version)

    async def publish(catalogue):
        backend.catalogue = catalogue.model_copy(update={"revision": next(revisions)})
        await models.refresh()
        await asyncio.gather(*models._loading.values())

    async def check(model, word):
        await model.vocabulary.grammars.checked(grammar(word))

    revisions, held = count(1), [load("own")]
    models = ServedModels(node, Shards(node, {}), held[:], load, "own")
    await publish(Catalogue())
    await check(held[0], "a")
    version = Version(model=WEIGHTS, tokenizer=TOKENIZER, source="folder", created=1)
    for name in ("own", "b", "c", "d", "e"):
        await publish(backend.catalogue.with_version(name, version))
        held.append(models.by_name[name])
        await check(held[-1], "a")
        assert children[-1].poll() is None
        await publish(backend.catalogue.with_version(name, None))
    await check(held[0], "late")
    assert [child.wait(10) for child in children] == [-signal.SIGKILL] * 7

    await publish(Catalogue())  # The model of the settings is back, and keeps its child again.
    for word in "bc":
        await check(held[0], word)
    assert [child.poll() for child in children[7:]] == [None]
