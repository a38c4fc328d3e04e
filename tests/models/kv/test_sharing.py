"""Level 1 of the cache: pages shared by prefix, and pages that leave and enter the pool."""

import dataclasses
import random

import pytest

from sdcp_models.interface.hashes import extend_page_hashes
from sdcp_models.loading.load import load
from tests.models.client import Client, positional, verify
from tests.models.engine.test_engine import MISS, PAGE_MB, Recorder, release

PROMPT = list(range(50, 100))
PAGES = 12


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny(), kv_mb=PAGES * PAGE_MB)


@pytest.fixture
def client(model):
    client = Client(dataclasses.replace(model, runner=(recorder := Recorder(model.runner))))
    client.passes = recorder.passes
    return client


def ask(client, session, tokens, scope="a", held=(), draft=()):
    """The result, whose log probabilities show any difference in the KV, and what was reused."""
    result = client.call(verify(session, held, tokens, draft, scope=scope, logprobs=3))
    return result, result.pop("reused", 0)


def test_a_prefix_is_computed_once_and_outlives_its_session(client):
    cold, _ = ask(client, "first", PROMPT)
    assert ask(client, "second", PROMPT) == (cold, 48)
    assert client.info()["pages_used"] == 5
    client.send(release("first"), release("second"))
    assert [client.info()[name] for name in ("pages_used", "pages_spare")] == [0, 3]
    assert ask(client, "third", PROMPT) == (cold, 48)
    assert client.passes == [[50], [2], [2]]


def test_only_the_same_text_in_the_same_scope_is_shared(client):
    ask(client, "first", PROMPT)
    assert ask(client, "s", PROMPT, scope="b")[1] == 0
    assert [ask(client, "s", PROMPT, scope=None)[1] for _ in range(2)] == [0, 0]
    assert ask(client, "s", [*PROMPT[:20], 1, *PROMPT[21:]])[1] == 16
    assert ask(client, "s", [1, *PROMPT[1:]])[1] == 0
    assert ask(client, "first", [1], scope="b", held=PROMPT)[0] == MISS


def test_a_page_that_holds_a_guess_is_not_shared(client):
    ask(client, "first", PROMPT[:12], draft=PROMPT[12:20])
    assert ask(client, "second", PROMPT)[1] == 0


def test_a_prefix_is_evicted_from_its_end(client):
    ask(client, "first", PROMPT)
    client.call(release("first"))
    ask(client, "large", [7] * 16 * (PAGES - 2))
    assert ask(client, "again", PROMPT)[1] == 32


def test_no_history_of_sharing_rollback_and_eviction_changes_a_logit(client, tiny):
    rng, unshared = random.Random(0), Client(load(tiny(), kv_mb=PAGES * PAGE_MB))
    stems = [rng.choices(range(256), k=70) for _ in range(3)]
    texts, reused = dict.fromkeys("abcde", ()), 0
    for _ in range(600):
        session = rng.choice(list(texts))
        held = texts[session][: rng.randint(0, 60)]
        tokens = rng.choice(stems)[len(held) :][: rng.randint(1, 60)]
        draft = rng.choices(range(256), k=rng.randint(0, 4))
        result, count = ask(client, session, tokens, held=held, draft=draft)
        texts[session], reused = () if result == MISS else (*held, *tokens), reused + count
        if result != MISS:
            assert result == ask(unshared, "s", texts[session], None, draft=draft)[0]
        if rng.random() < 0.2:
            client.call(release(session))
    assert reused > 600
    client.send(*map(release, texts))
    assert client.info()["pages_used"] == 0


def saved_pages(client):
    names = []
    extend_page_hashes(names, "a", PROMPT, 16)
    client.send(*({"op": "save", "page": name.hex()} for name in names))
    return client.response.kv


def test_pages_move_to_another_pool(client, tiny):
    cold, _ = ask(client, "first", PROMPT)
    kv, other = saved_pages(client), Client(load(tiny(), kv_mb=PAGES * PAGE_MB))
    assert len(saved_pages(other)) == 0
    adopt = positional("adopt", "s", [], PROMPT[:-1], scope="a", kv_bytes=len(kv))
    assert other.call(adopt, kv=kv) == {"held": 48, "reused": 0}
    assert ask(other, "s", PROMPT[48:], held=PROMPT[:48]) == (cold, 0)
    assert other.call(adopt | {"session": "t", "kv_bytes": 0}) == {"held": 48, "reused": 48}


@pytest.mark.parametrize(
    ("announced", "sent", "tokens"), [(100, 100, 16), (8192, 100, 16), (8192, 8192, 15)]
)
def test_pages_that_do_not_add_up_are_refused(client, announced, sent, tokens):
    adopt = positional("adopt", "s", [], PROMPT[:tokens], scope="a", kv_bytes=announced)
    assert "error" in client.call(adopt, kv=bytes(sent))
    assert client.info()["pages_spare"] == client.info()["pages_used"] == 0


def test_precision_and_configuration_are_part_of_the_format(model, tiny):
    others = load(tiny(), kv_mb=1, quantize=True), load(tiny(rms_norm_eps=0.1), kv_mb=1)
    assert len({model.kv_format, *(other.kv_format for other in others)}) == 3
