"""A seed fixes the text, whoever drafts and whatever dies."""

import asyncio
from signal import SIGKILL

from sdcp.protocol.stored.records import Round
from tests.cluster.exactness.test_exactness import check_greedy, prompts

PROMPT, LENGTH = [2, 7, 1], 250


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
        assert all(await check_greedy(poor_drafters, prompts(4, longest=50), 200, **options))
    looked_up = await ask(poor_drafters, **by_lookup)
    assert looked_up.tokens == (await ask(cluster, speculate=False)).tokens
    assert sum(looked_up.drafts) > 0
