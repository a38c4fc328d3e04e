"""Sessions that repeat an earlier one, and are drafted from the suffix index."""

import asyncio

import pytest
from scipy.stats import binomtest

from sdcp.protocol.wire.messages import Options
from sdcp_models.interface.messages import DraftRequest
from tests.simulation.fakes.models import PLAIN_SAMPLING, distribution
from tests.simulation.scenario import greedy_answer, session_request
from tests.simulation.stories import GOOD, ask, holder, story
from tests.simulation.verifier.test_options import sent
from tests.simulation.world import LIMITS

AUTHOR = bytes(16)


def written_by(author, request):
    """Every author here is behind one key, and so in one cache scope."""
    contract = request.contract.model_copy(update={"scope": b"one key's scope."})
    return request.model_copy(update={"options": Options(author=author), "contract": contract})


def again(world, request, **terms):
    contract = request.contract.model_copy(update=terms)
    return request.model_copy(update={"session": world.rng.randbytes(16), "contract": contract})


async def answered_once(world, author=AUTHOR):
    request = written_by(author, session_request(world.rng, 120, prompt_length=40))
    await ask(world, request)
    await asyncio.sleep(1)
    world.drafters[0].server.batches.clear()
    return request


@story(drafters=[GOOD])
async def test_a_repeated_answer_takes_few_rounds_and_no_draft_model(world):
    _, final = await ask(world, again(world, await answered_once(world)))
    assert (final.tally.rounds <= 12, sent(world.drafters[0], DraftRequest)) == (True, [])


@pytest.mark.parametrize(
    ("first", "second", "capacity"),
    [(AUTHOR, b"1" * 16, 1000), (AUTHOR, None, 1000), (None, None, 1000), (AUTHOR, AUTHOR, 0)],
)
def test_an_answer_helps_only_its_own_author(first, second, capacity):
    @story(drafters=[GOOD], limits=LIMITS.model_copy(update={"suffix_tokens": capacity}))
    async def check(world):
        repeat = again(world, await answered_once(world, first))
        _, final = await ask(world, written_by(second, repeat))
        assert len(sent(world.drafters[0], DraftRequest)) >= final.tally.rounds

    check()


@story(verifiers=2, drafters=[GOOD])
async def test_a_repeat_that_strays_and_fails_over_is_still_the_targets_text(world):
    request = again(world, await answered_once(world), max_new=200)
    world.drafters[0].gateway.suffixes.add(
        AUTHOR, request.prompt + greedy_answer(request)[:30] + [0] * 50
    )

    async def kill():
        world.kill(await holder(world, request, "verifier"))

    tokens, final = await ask(world, request, kill)
    assert (tokens, final.epoch) == (greedy_answer(request), 2)


@story(drafters=[GOOD])
async def test_under_rule_2_a_repeated_token_is_accepted_with_the_targets_probability(world):
    request = written_by(AUTHOR, session_request(world.rng, 1, 1000, prompt_length=200))
    accepted = 0
    for _ in range(100):
        world.drafters[0].gateway.suffixes.add(AUTHOR, request.prompt + greedy_answer(request))
        accepted += (await ask(world, again(world, request)))[1].tally.accepted
        await asyncio.sleep(1)
    assert len(sent(world.drafters[0], DraftRequest)) == 0
    assert binomtest(accepted, 100, max(distribution(request.prompt, PLAIN_SAMPLING))).pvalue > 1e-3
