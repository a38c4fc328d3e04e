"""Decoding many rounds in a call, and with the target's own head. The clock is virtual."""

import asyncio
from itertools import pairwise

import pytest

from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action, Options, Policy, Sampling
from sdcp.rpc.peers import VerifierClient
from sdcp_models.interface.messages import DecodeRequest
from tests.simulation.fakes.models import greedy
from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    BACKING_OFF,
    GOOD,
    USELESS,
    ask,
    holder,
    restart_verifiers,
    rounds_of,
    story,
)
from tests.simulation.world import TIMING

LONG_BATCHES = TIMING.model_copy(update={"batch_s": 0.5})  # A pass takes 0.08 s.


async def use_vllm(world, **head):
    for machine in world.verifiers:
        machine.server.become_vllm(**head)
    await restart_verifiers(world)
    await ask(world, session_request(world.rng, 3))  # This times a pass.
    world.verifiers[0].server.batches.clear()


def decodes(world):
    requests = [request for batch in world.verifiers[0].server.batches for request in batch]
    return [request for request in requests if isinstance(request, DecodeRequest)]


async def shares(world, request):
    """Return the share of an answer's tokens that came in rounds of the head, and of a drafter."""
    tokens, _ = await ask(world, request)
    rounds = await rounds_of(world, request)
    by_head = sum(len(r.verdict.emitted) for r in rounds if r.m and not r.drafter)
    by_drafter = sum(len(r.verdict.emitted) for r in rounds if r.drafter)
    return by_head / len(tokens), by_drafter / len(tokens)


@story(drafters=[], limits=BACKING_OFF, timing=LONG_BATCHES)
async def test_plain_decoding_takes_a_call_for_many_tokens_but_the_first(world):
    await use_vllm(world)
    await ask(world, session_request(world.rng, 60, speculate=False))
    first, *others = decodes(world)
    assert (first.rounds, first.max_tokens) == (1, 1)
    assert len(others) <= 12
    assert not world.verifiers[0].server.misses


@pytest.mark.parametrize("from_round", [40, 41])
def test_a_policy_begins_at_its_round_in_the_middle_of_a_call(from_round):
    @story(drafters=[], limits=BACKING_OFF, timing=LONG_BATCHES)
    async def check(world):
        await use_vllm(world)
        request = session_request(world.rng, 60, temperature_milli=2000, speculate=False)
        policy = Policy(session=request.session, from_round=from_round, sampling=Sampling(top_k=1))

        async def change():
            transport = world.node("https://other", Role.ROUTER).transport
            await VerifierClient(transport, world.verifiers[0].uri, 1).change_policy(policy)

        tokens, _ = await ask(world, request, change)
        assert max(own.rounds for own in decodes(world)) > 2
        is_greedy = [token == greedy(request.prompt + tokens[:n]) for n, token in enumerate(tokens)]
        assert all(is_greedy[from_round - 1 :])
        assert not all(is_greedy[: from_round - 1])

    check()


@story(drafters=[GOOD], limits=BACKING_OFF, timing=LONG_BATCHES)
async def test_a_session_that_drafts_waits_for_no_long_call(world):
    await use_vllm(world)
    drafting = asyncio.create_task(ask(world, session_request(world.rng, 200)))
    await asyncio.sleep(1)
    await ask(world, session_request(world.rng, 10, speculate=False))
    assert not drafting.done()
    assert {request.rounds for request in decodes(world)} == {1}


@pytest.mark.parametrize(
    ("drafter", "head_error", "winner"),
    [(USELESS, 0.1, 0), ({"error": 0.5}, 0.1, 0), (GOOD, 0.7, 1)],
)
def test_the_faster_of_the_head_and_the_drafter_drafts(drafter, head_error, winner):
    @story(drafters=[drafter], limits=BACKING_OFF)
    async def check(world):
        await use_vllm(world, head_tokens=5, head_error=head_error)
        await ask(world, session_request(world.rng, 100))
        assert (await shares(world, session_request(world.rng, 200)))[winner] > 0.8

    check()


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_a_prediction_beats_a_head(world):
    await use_vllm(world, head_tokens=3, head_error=0.3)
    request = session_request(world.rng, 100, m_max=32)
    text = list(request.prompt)
    while len(text) < len(request.prompt) + 100:
        text.append(greedy(text))
    options = Options(prediction=text[len(request.prompt) :])
    assert (await shares(world, request.model_copy(update={"options": options})))[1] > 0.8


@story(drafters=[], limits=BACKING_OFF)
async def test_a_request_without_speculation_gets_none_from_the_head(world):
    await use_vllm(world, head_tokens=3)
    assert await shares(world, session_request(world.rng, 90, speculate=False)) == (0, 0)


@story(drafters=[], verifiers=2, limits=BACKING_OFF, timing=LONG_BATCHES)
async def test_a_heads_answer_outlives_its_verifier_and_keeps_its_periods(world):
    await use_vllm(world, head_tokens=3)
    request = session_request(world.rng, 100, self_max=10)

    async def kill():
        await asyncio.sleep(1)
        world.kill(await holder(world, request, "verifier"))

    tokens, final = await ask(world, request, kill)
    rounds = await rounds_of(world, request)
    assert len(tokens) == 100
    assert {record.verdict.epoch for record in rounds if record.m} == {1, 2}
    assert final.tally.accepted == sum(record.verdict.accepted for record in rounds) > 40
    ends = [0, *(r.verdict.committed for r in rounds if r.verdict.action != Action.SELF_DECODE)]
    assert max(after - before for before, after in pairwise(ends)) == 10
