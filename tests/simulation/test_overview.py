"""What the live page is told of a simulated cluster."""

import asyncio
from itertools import groupby

from sdcp.frontend.dashboard.overview import JUDGED_S, Overview
from sdcp.protocol.extensions.activity import MAX_ROUNDS
from sdcp.roles.verifier.journal import Counts, Journal
from tests.simulation.scenario import session_request
from tests.simulation.stories import BACKING_OFF, USELESS, ask, holder, rounds_of, story


def overview_at(node):
    return Overview(node, node.routers, lambda _: True)


async def watched(world, *requests, meanwhile=None):
    """The overview after the requests, and how long they took."""
    overview = overview_at(world.front_end(1)[0])

    async def watch():
        while True:
            await overview.current()
            await asyncio.sleep(1)

    watching = asyncio.create_task(watch())
    await asyncio.sleep(0.5)
    started = world.loop.time()
    await asyncio.gather(*(ask(world, request, meanwhile) for request in requests))
    seconds = world.loop.time() - started
    await asyncio.sleep(2)
    watching.cancel()
    return await overview.current(), seconds


async def payoff_of(world, streams=1, tokens=100, **options):
    requests = [session_request(world.rng, tokens, **options) for _ in range(streams)]
    seen, seconds = await watched(world, *requests)
    return seen["payoff"], seconds


def is_off(payoff, reason):
    return (payoff["state"], payoff["reason"]) == ("off", reason)


@story(limits=BACKING_OFF)
async def test_the_speedup_is_the_one_that_clients_get(world):
    plain, plain_s = await payoff_of(world, tokens=200, speculate=False)
    assert is_off(plain, "not_requested")
    drafted, drafted_s = await payoff_of(world, tokens=200)
    assert drafted["state"] == "pays"
    assert 0.85 < drafted["speedup"] / (plain_s / drafted_s) < 1.15


@story(drafters=[{"error": 0}])
async def test_a_speedup_is_only_a_bound_until_the_target_is_timed_alone(world):
    assert (await payoff_of(world, tokens=40))[0]["state"] == "may_pay"
    await payoff_of(world, tokens=10, speculate=False)
    assert (await payoff_of(world, tokens=40))[0]["state"] == "pays"


@story(limits=BACKING_OFF)
async def test_a_saturated_verifier_is_named(world):
    assert is_off((await payoff_of(world, streams=32))[0], "saturated")


@story(drafters=[])
async def test_the_lack_of_a_drafter_is_named(world):
    assert is_off((await payoff_of(world))[0], "no_drafter")


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_a_drafter_that_gives_up_is_named(world):
    assert is_off((await payoff_of(world))[0], "does_not_pay")


@story(drafters=[USELESS])
async def test_rejected_drafts_are_named(world):
    early, _ = await payoff_of(world, tokens=8)
    assert (early["state"], early["reason"]) == ("loses", "low_acceptance")
    assert is_off((await payoff_of(world))[0], "rejected")


@story(verifiers=2, routers=2)
async def test_the_totals_outlast_a_verifier_and_a_router(world):
    request, dead = session_request(world.rng, 100), [world.routers[0]]

    async def fault():
        await asyncio.sleep(1.5)
        dead.append(await holder(world, request, "verifier"))
        for machine in dead:
            world.kill(machine, silently=True)

    seen, _ = await watched(world, request, meanwhile=fault)
    members = seen["routers"] + seen["instances"]
    assert [m["uri"] for m in members if m["state"] != "up"] == [machine.uri for machine in dead]
    assert sum(point["takeovers"] for point in seen["history"]) == 1
    # What the verifier committed after its last sample died with it.
    assert 50 < sum(point["tokens"] for point in seen["history"]) <= 100


@story()
async def test_work_is_reported_from_the_start_of_an_answer_to_its_end_through_a_failover(world):
    overview, request, seen = (
        overview_at(world.front_end(1)[0]),
        session_request(world.rng, 200),
        [],
    )

    async def watch():
        while True:
            seen.append((await overview.current())["work"])
            await asyncio.sleep(1)

    async def fault():
        await asyncio.sleep(1)
        world.kill(world.verifiers[0], silently=True)
        await asyncio.sleep(10)
        world.boot(world.verifiers[0])

    watching = asyncio.create_task(watch())
    await asyncio.sleep(0.5)
    await ask(world, request, fault)
    await asyncio.sleep(3)
    watching.cancel()
    states = [state for state, _ in groupby(seen)]
    assert states == ["none", "running", "interrupted", "running", "none"]


@story()
async def test_the_verifiers_are_still_asked_with_no_router(world):
    overview = overview_at(world.front_end()[0])
    await overview.current()
    world.kill(world.routers[0])
    await asyncio.sleep(JUDGED_S)
    seen = await overview.current()
    assert [member["state"] for member in seen["routers"]] == ["silent"]
    assert {i["role"]: i["state"] for i in seen["instances"]} == {
        "drafter": "unknown",
        "verifier": "up",
    }


@story(verifiers=2)
async def test_viewers_share_one_sample(world):
    node, _ = world.front_end()
    overview, send, paths = overview_at(node), node.transport.send, []

    def counted(uri, request, timeout_s):
        paths.append(request.path)
        return send(uri, request, timeout_s)

    node.transport.send = counted
    for _ in range(2):
        await asyncio.gather(*(overview.current() for _ in range(50)))
    await asyncio.sleep(60)
    assert paths == ["instances", "activity", "activity"]


@story()
async def test_rounds_come_a_bounded_number_at_a_time(world):
    request = session_request(world.rng, 20)
    await ask(world, request)
    logged = await rounds_of(world, request)
    journal = Journal(Counts(), logged * MAX_ROUNDS)
    assert len(journal.rounds_from(1)) == MAX_ROUNDS
    last = journal.rounds_from(len(logged) * (MAX_ROUNDS - 1) + 1)
    assert [(r.m, r.accepted) for r in last] == [(r.m, r.verdict.accepted) for r in logged]
