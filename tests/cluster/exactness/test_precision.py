"""In every precision, draft trees, repeats and failovers change nothing in the text."""

import asyncio
import re
from functools import partial
from signal import SIGKILL

import aiohttp
import pytest

from sdcp_models.backends.runner import Span
from sdcp_models.loading.load import load
from tests.cluster.faults.test_failures import instance_of, rounds_of
from tests.cluster.harness import Cluster

PROMPT, LENGTH = list(range(40)), 300
PRECISIONS = ["exact", "bf16", "int8"]


def plain_greedy(model):
    """One token a pass, with no engine or gateway."""
    tokens, done = list(PROMPT), 0
    while len(tokens) < len(PROMPT) + LENGTH:
        logits = model.runner.forward([Span(tokens[done:], done, range(model.pages_total), 1)])
        done = len(tokens)
        tokens.append(int(logits[0, : model.vocab].argmax()))
    return tokens[len(PROMPT) :]


async def branch_tokens(verifier):
    async with aiohttp.request("GET", f"http://{verifier.metrics}/metrics") as response:
        return float(
            re.search(r"^sdcp_branch_tokens_total\S* (.+)", await response.text(), re.M)[1]
        )


@pytest.fixture(scope="module")
def precisions(tmp_path_factory, llama):
    """One cluster that serves the same weights in each precision, under that precision's name."""
    target, draft = map(str, llama)
    models = [
        {"target": target, "drafts": [draft], "precision": name, "name": name}
        for name in PRECISIONS[1:]
    ]
    settings = {"api": {"name": "exact"}, "limits": {"suffix_tokens": 10_000}, "models": models}
    with Cluster(tmp_path_factory.mktemp("precisions"), target, [draft], **settings) as cluster:
        yield cluster


@pytest.mark.parametrize("precision", PRECISIONS)
async def test_the_text_is_that_of_plain_decoding(precisions, precision):
    cluster, stream = precisions, partial(precisions.stream, PROMPT, model=precision)
    model = load(cluster.target, kv_mb=1, threads=1, precision=precision)
    expected = plain_greedy(model)

    async def kill(answer):
        cluster.signal((await instance_of(cluster, answer, "verifier")).name, SIGKILL)

    seeded = {"temperature": 1, "seed": 7, "cache_salt": f"apart from {precision}"}
    sampled, alone = await asyncio.gather(stream(100, **seeded), stream(100, None, False, **seeded))
    assert (sampled.tokens, sampled.drafts[0] > 0) == (alone.tokens, True)
    verifier = await instance_of(cluster, sampled, "verifier")
    assert await branch_tokens(verifier) > 0

    first = await stream(LENGTH, kill, user=precision)
    history = await cluster.history(first.session)
    assert history.opening.contract.target.hex() == model.weights_digest
    assert (first.tokens, history.fence.epoch) == (expected, 2)

    await cluster.healthy()
    await cluster.idle()
    assert await branch_tokens(verifier) > 0, "the count began again when the verifier restarted"
    repeat = await stream(LENGTH, user=precision)
    assert repeat.tokens == expected
    assert len(await rounds_of(cluster, repeat.session)) < LENGTH / 10
