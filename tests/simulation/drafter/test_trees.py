"""Draft trees between a drafter and a verifier. The referee checks every token that they commit."""

import asyncio

import pytest

from sdcp.protocol.rules.features import PROPOSES_TREES
from sdcp_models.interface.features import DRAFT_TREES
from sdcp_models.interface.messages import VerifyRequest
from tests.simulation.scenario import greedy_answer, session_request
from tests.simulation.stories import ask, holder, story
from tests.simulation.verifier.test_options import sent
from tests.simulation.world import LIMITS

UNSURE = {"error": 0.4}
LONG_RUN = {"low_rounds": 100}


def branches_at(verifier):
    return sum(len(request.branches) for request in sent(verifier, VerifyRequest))


@pytest.mark.parametrize("terms", [{}, {"temperature_milli": 1000, "seed": 3}])
def test_trees_take_fewer_rounds_and_recompute_nothing(terms):
    rounds = {}
    for branches in (0, 8):

        @story(drafters=[UNSURE], limits=LIMITS.model_copy(update={"branches": branches}))
        async def check(world, branches=branches):
            request = session_request(world.rng, 240, **terms, **LONG_RUN)
            _, final = await ask(world, request)
            rounds[branches] = final.tally.rounds
            verifier = world.verifiers[0]
            assert (branches_at(verifier) > 0, verifier.server.misses) == (branches > 0, 0)
            assert {len(r.tokens) for r in sent(verifier, VerifyRequest)[1:]} == {1}

        check()
    assert rounds[8] < rounds[0]


@story(drafters=[UNSURE])
async def test_rule_2_stays_a_chain(world):
    _, final = await ask(world, session_request(world.rng, 60, 1000))
    assert (final.tally.accepted > 0, branches_at(world.verifiers[0])) == (True, 0)


@pytest.mark.parametrize(
    ("role", "feature"), [("verifiers", DRAFT_TREES), ("drafters", PROPOSES_TREES)]
)
def test_a_peer_without_the_feature_never_hears_of_trees(role, feature):
    @story(drafters=[UNSURE])
    async def check(world):
        gateway = getattr(world, role)[0].gateway
        features = [name for name in gateway.features() if name != feature]
        gateway.features = lambda: features
        await asyncio.sleep(3)
        await ask(world, session_request(world.rng, 60))
        assert {assignment.trees for assignment in world.referee.assignments} == {None}
        assert branches_at(world.verifiers[0]) == 0

    check()


@story(verifiers=2, drafters=[UNSURE])
async def test_trees_go_on_after_a_failover(world):
    request = session_request(world.rng, 200, **LONG_RUN)

    async def kill():
        await asyncio.sleep(0.5)
        world.kill(await holder(world, request, "verifier"))

    tokens, final = await ask(world, request, kill)
    assert (tokens, final.epoch) == (greedy_answer(request), 2)
    assert all(map(branches_at, world.verifiers))
