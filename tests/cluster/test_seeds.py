"""A seed fixes the text, whoever drafts and whatever dies."""

import asyncio
from signal import SIGKILL

from sdcp.protocol.records import Round
from tests.cluster.harness import Cluster

PROMPT, LENGTH = [2, 7, 1], 250


async def test_one_seed_gives_one_text(cluster, llama, tmp_path):
    async def ask(cluster, seed=11, **options):
        return await cluster.stream(PROMPT, LENGTH, temperature=1, seed=seed, **options)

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

    with Cluster(tmp_path, llama[0], ["lookup"]) as with_another_drafter:
        looked_up = await ask(with_another_drafter)
    assert looked_up.tokens == alone.tokens
    assert sum(looked_up.drafts) > 0
