"""A seed fixes the text, whoever drafts and whatever dies."""

import asyncio
import json
from signal import SIGKILL

import jsonschema
import pytest

from sdcp.protocol.stored.records import Round
from tests import tiny_models
from tests.cluster.api.test_agents import NOTE, seeded_call
from tests.cluster.exactness.test_exactness import check_greedy, prompts
from tests.cluster.harness import CONTEXT, Cluster

PROMPT, LENGTH = [2, 7, 1], 250


@pytest.fixture(scope="module")
def poor_drafters(tmp_path_factory, llama):
    """The shared cluster's target, with prompt lookup and a draft model called `nonsense`."""
    folder = tmp_path_factory.mktemp("poor")
    nonsense = tiny_models.build(folder / "nonsense", seed=9, context=CONTEXT)
    with Cluster(folder, llama[0], [nonsense, "lookup"]) as cluster:
        yield cluster


async def ask(cluster, seed=11, **options):
    return await cluster.stream(PROMPT, LENGTH, temperature=1, seed=seed, **options)


async def test_one_seed_gives_one_text(cluster):
    async def kill_the_verifier(answer):
        cluster.signal((await cluster.locate(answer.session)).verifier, SIGKILL)

    alone = await ask(cluster, speculate=False)
    assert (len(alone.tokens), alone.drafts) == (LENGTH, (0, 0))

    drafted, *others = await asyncio.gather(*(ask(cluster, seed) for seed in range(11, 17)))
    assert drafted.tokens == alone.tokens
    assert all(drafted.drafts)
    assert len({answer.text for answer in (drafted, *others)}) == 6

    disturbed = await ask(cluster, meanwhile=kill_the_verifier)
    assert disturbed.tokens == alone.tokens
    records = (await cluster.history(disturbed.session)).records
    assert {record.verdict.epoch for record in records if isinstance(record, Round)} == {1, 2}


async def test_the_lookup_drafter_needs_no_model_and_changes_no_text(cluster, poor_drafters):
    tritons = sorted(member.name for member in poor_drafters.members("triton"))
    assert tritons == ["triton-draft-1", "triton-target-1"]
    assert len(poor_drafters.members("drafter")) == 2
    by_lookup = {"sdcp": {"drafter": "lookup", "token_ids": True}}
    for options in (by_lookup, by_lookup | {"temperature": 1, "top_k": 1}):
        assert all(await check_greedy(poor_drafters, prompts(4, longest=50), 120, **options))
    looked_up = await ask(poor_drafters, **by_lookup)
    assert looked_up.tokens == (await ask(cluster, speculate=False)).tokens
    assert sum(looked_up.drafts) > 0


async def test_one_seed_gives_one_call_whoever_drafts_and_whatever_dies(cluster, poor_drafters):
    async def kill_the_verifier(session):
        cluster.signal((await cluster.locate(session)).verifier, SIGKILL)

    alone, usage, _ = await seeded_call(cluster, speculate=False)
    jsonschema.validate(json.loads(alone), NOTE)
    assert usage["accepted_draft_tokens"] == 0

    drafted, usage, _ = await seeded_call(cluster)
    assert drafted == alone

    disturbed, _, session = await seeded_call(cluster, kill_the_verifier)
    assert disturbed == alone
    records = (await cluster.history(session)).records
    assert {record.verdict.epoch for record in records if isinstance(record, Round)} == {1, 2}

    misdrafted, worse, _ = await seeded_call(poor_drafters, drafter="nonsense")
    assert misdrafted == alone
    assert usage["accepted_draft_tokens"] > worse["accepted_draft_tokens"]
    assert worse["rejected_draft_tokens"]
