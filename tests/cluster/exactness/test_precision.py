"""In every precision, draft trees, repeats and failovers change nothing in the text."""

import asyncio
import re
from signal import SIGKILL

import aiohttp
import pytest

from sdcp_models.backends.runner import Span
from sdcp_models.loading.load import load
from tests.cluster.faults.test_failures import instance_of, rounds_of
from tests.cluster.harness import Cluster

PROMPT, LENGTH = list(range(40)), 400


def plain_greedy(model):
    """One token a pass, with no engine or gateway."""
    tokens, done = list(PROMPT), 0
    while len(tokens) < len(PROMPT) + LENGTH:
        logits = model.runner.forward([Span(tokens[done:], done, range(model.pages_total), 1)])
        done = len(tokens)
        tokens.append(int(logits[0, : model.vocab].argmax()))
    return tokens[len(PROMPT) :]


async def branch_tokens(cluster):
    total = 0
    for member in cluster.members("verifier"):
        async with aiohttp.request("GET", f"http://{member.metrics}/metrics") as response:
            total += float(
                re.search(r"^sdcp_branch_tokens_total\S* (.+)", await response.text(), re.M)[1]
            )
    return total


@pytest.mark.parametrize("precision", ["exact", "bf16", "int8"])
async def test_the_text_is_that_of_plain_decoding(tmp_path, llama, precision):
    target, draft = llama
    model = load(str(target), kv_mb=1, threads=1, precision=precision)
    expected, limits = plain_greedy(model), {"suffix_tokens": 10_000}
    with Cluster(
        tmp_path, target, [draft], limits=limits, verifiers=2, precision=precision
    ) as cluster:

        async def kill(answer):
            cluster.signal((await instance_of(cluster, answer, "verifier")).name, SIGKILL)

        seeded = {"temperature": 1, "seed": 7, "cache_salt": "apart"}
        sampled, alone = await asyncio.gather(
            cluster.stream(PROMPT, 100, **seeded),
            cluster.stream(PROMPT, 100, None, False, **seeded),
        )
        assert (sampled.tokens, sampled.drafts[0] > 0) == (alone.tokens, True)
        assert (of_the_seeded := await branch_tokens(cluster)) > 0

        first = await cluster.stream(PROMPT, LENGTH, kill, user="ada")
        history = await cluster.history(first.session)
        assert history.opening.contract.target.hex() == model.weights_digest
        assert (first.tokens, history.fence.epoch) == (expected, 2)

        await cluster.healthy()
        await cluster.idle()
        assert await branch_tokens(cluster) > of_the_seeded
        repeat = await cluster.stream(PROMPT, LENGTH, user="ada")
        assert repeat.tokens == expected
        assert len(await rounds_of(cluster, repeat.session)) < LENGTH / 10
