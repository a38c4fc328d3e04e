"""Routers tell a dead instance from a lost message, and from their own restart."""

import asyncio

import pytest

from sdcp.protocol.wire.messages import Action, Options
from sdcp.protocol.wire.problems import Overloaded, Unavailable
from sdcp.roles.router.running import failover
from sdcp.runtime import metrics
from sdcp.runtime.ports import NoAnswer, Response
from sdcp.runtime.tuning import Timing
from tests.simulation.fakes.models import ToyServer
from tests.simulation.faults import drop_feature, lose_one_call
from tests.simulation.scenario import greedy_answer, session_request
from tests.simulation.stories import GOOD, ask, holder, rounds_of, story
from tests.simulation.world import LIMITS, TIMING, World


def request_with(world, max_new, **options):
    return session_request(world.rng, max_new).model_copy(update={"options": Options(**options)})


def restart(world, machine):
    world.kill(machine)
    world.boot(machine)


# Checks


@story(verifiers=2)
async def test_one_lost_check_moves_no_session(world):
    requests = [session_request(world.rng, 200) for _ in range(4)]
    answers = asyncio.gather(*(ask(world, request) for request in requests))
    for reset in (False, True):
        await asyncio.sleep(0.5)
        await lose_one_call(world.routers[0], world.verifiers[0], "GET", reset).wait()
    assert [final.epoch for _, final in await answers] == [1] * 4


def delay_calls(caller, is_slow, seconds):
    node = getattr(caller.gateway, "node", None) or caller.gateway._node
    send, until = node.transport.send, asyncio.get_running_loop().time() + seconds

    async def slow(base_uri, request, timeout_s):
        if asyncio.get_running_loop().time() < until and is_slow(request):
            await asyncio.sleep(timeout_s)
            raise NoAnswer("the call timed out")
        return await send(base_uri, request, timeout_s)

    node.transport.send = slow


def be_full(world, verifier, seconds):
    """It refuses to open a session, as if another router had given out its last place."""
    handle, until = verifier.gateway.handle, world.loop.time() + seconds

    async def refuse(peer, request):
        if request.path == "sessions" and world.loop.time() < until:
            return Response.of_problem(Overloaded("it is full"))
        return await handle(peer, request)

    verifier.gateway.handle = refuse


@story(verifiers=2)
async def test_opens_and_checks_that_time_out_at_a_verifier_that_reports_move_no_session(world):
    delay_calls(world.routers[0], lambda request: request.path.startswith("sessions"), 2.5)
    answers = asyncio.gather(*(ask(world, session_request(world.rng, 50)) for _ in range(6)))
    assert [final.epoch for _, final in await answers] == [1] * 6


@story()
async def test_a_session_is_accepted_although_its_verifier_is_slow_to_open_it(world):
    _, routers = world.front_end()
    delay_calls(world.routers[0], lambda request: request.path == "sessions", 2.5)
    assert (await routers.create(request := session_request(world.rng, 20))).epoch == 1
    assert (await ask(world, request))[0] == greedy_answer(request)


@story()
async def test_a_session_is_accepted_although_its_verifier_refuses_it_for_now(world):
    _, routers = world.front_end()
    be_full(world, world.verifiers[0], 1)
    assert (await routers.create(request := session_request(world.rng, 20))).epoch == 1
    assert (await ask(world, request))[0] == greedy_answer(request)


@pytest.mark.parametrize(("other_has_room", "epoch"), [(True, 2), (False, 1)])
def test_a_full_verifiers_session_moves_only_to_a_free_place_and_is_no_failover(
    other_has_room, epoch
):
    @story(verifiers=2, drafters=[], limits=LIMITS.model_copy(update={"sessions": 1}))
    async def check(world):
        before, request = metrics.failovers._value.get(), session_request(world.rng, 20)
        _, routers = world.front_end()
        first = session_request(world.rng, 1 if other_has_room else 200)
        other = (await routers.create(first)).verifier
        reading_first = asyncio.create_task(ask(world, first))
        be_full(world, next(m for m in world.verifiers if m.uri != other), 4 * TIMING.stall_s)
        tokens, final = await ask(world, request)
        await reading_first
        assert (tokens, final.epoch) == (greedy_answer(request), epoch)
        assert metrics.failovers._value.get() == before

    check()


@story(verifiers=2)
async def test_a_verifier_whose_reports_are_late_keeps_its_sessions_if_it_answers(world):
    answers = asyncio.gather(*(ask(world, session_request(world.rng, 240)) for _ in range(4)))
    await asyncio.sleep(0.5)
    delay_calls(world.verifiers[0], lambda request: request.path.endswith("/status"), 6)
    assert [final.epoch for _, final in await answers] == [1] * 4


@story(verifiers=2)
async def test_a_session_leaves_a_verifier_that_reports_but_never_takes_it(world):
    send = (transport := world.routers[0].gateway._node.transport).send

    async def refused_by_the_first(base_uri, request, timeout_s):
        if request.path == "sessions" and not refusing:
            refusing.append(base_uri)
        if [base_uri] == refusing and request.path == "sessions":
            raise NoAnswer("the call was lost")
        return await send(base_uri, request, timeout_s)

    refusing, transport.send = [], refused_by_the_first
    assert (await ask(world, session_request(world.rng, 20)))[1].epoch == 2


@pytest.mark.parametrize(
    ("fault", "reason"), [(World.kill, "does not answer"), (World.drain, "has withdrawn")]
)
def test_a_failovers_log_line_gives_its_reason(fault, reason, monkeypatch):
    lines = []
    monkeypatch.setattr(failover.log, "warning", lambda _, extra: lines.append(extra["reason"]))

    @story(verifiers=2)
    async def check(world):
        request = session_request(world.rng, 100)

        async def strike():
            fault(world, await holder(world, request, "verifier"))

        await ask(world, request, strike)

    check()
    assert lines == [f"its verifier {reason}"]


@story(timing=Timing())
async def test_an_accepted_answer_waits_for_the_only_verifier_to_load_for_twelve_minutes(world):
    request, (verifier,) = session_request(world.rng, 100), world.verifiers

    async def load_slowly():
        world.kill(verifier)
        world.loop.call_later(12 * 60, world.boot, verifier)

    tokens, final = await ask(world, request, load_slowly)
    assert (tokens, final.finish) == (greedy_answer(request), Action.FINISH)


@story(drafters=[GOOD, GOOD])
async def test_one_lost_assignment_takes_no_other_session_from_its_drafter(world):
    requests = [session_request(world.rng, 100) for _ in range(4)]
    answers = [asyncio.create_task(ask(world, request)) for request in requests[:2]]
    await asyncio.sleep(0.3)
    losses = [lose_one_call(world.routers[0], each, "POST", True) for each in world.drafters]
    await asyncio.gather(*answers, *(ask(world, request) for request in requests[2:]))
    assert any(lost.is_set() for lost in losses)
    for request in requests:
        assert len({record.drafter for record in await rounds_of(world, request)}) == 1


@story(verifiers=2, timing=TIMING.model_copy(update={"check_s": 5, "stall_s": 20}))
async def test_a_killed_verifier_is_replaced_without_waiting_for_any_timer(world):
    request = session_request(world.rng, 100)
    answer = asyncio.create_task(ask(world, request))
    await asyncio.sleep(0.5)
    world.kill(await holder(world, request, "verifier"))
    await asyncio.sleep(0.1)
    assert world.referee.opens[-1].epoch == 2
    await answer


# Restarts


@story()
async def test_a_status_from_before_a_restart_is_not_taken_for_a_new_one(world):
    verifier, routers = world.verifiers[0], world.front_end()[1]
    world.kill(verifier)
    restart(world, world.routers[0])
    await asyncio.sleep(0.1)
    assert verifier.uri not in [status.instance for status in await routers.instances()]
    verifier.server = ToyServer(world.loop, context=100)
    world.boot(verifier)
    await asyncio.sleep(1)
    assert [s.context for s in await routers.instances() if s.instance == verifier.uri] == [100]


def restart_the_router_and_hold_back_reports(world, verifier):
    """The new router hears from every other instance well before it hears from this one."""
    transport = verifier.gateway.node.transport

    async def refuse(*_):
        raise Unavailable("not now")

    transport.send = refuse
    world.loop.call_later(1.2, delattr, transport, "send")
    restart(world, world.routers[0])


@story(verifiers=2)
async def test_a_new_router_takes_no_session_from_a_verifier_that_it_has_yet_to_hear(world):
    request = session_request(world.rng, 200)

    async def fault():
        restart_the_router_and_hold_back_reports(world, await holder(world, request, "verifier"))

    assert (await ask(world, request, fault))[1].epoch == 1
    assert len(world.referee.assignments) == 1


@story(verifiers=2)
async def test_a_new_router_replaces_a_verifier_that_never_reports(world):
    request = session_request(world.rng, 200)

    async def fault():
        (await holder(world, request, "verifier")).server.up = False
        restart(world, world.routers[0])

    assert (await ask(world, request, fault))[1].epoch == 2


@story(verifiers=2)
async def test_a_new_router_refuses_nothing_that_a_verifier_yet_to_report_could_serve(world):
    drop_feature(world.verifiers[0], "logprobs")
    restart_the_router_and_hold_back_reports(world, world.verifiers[1])
    await asyncio.sleep(0.7)
    assert (await ask(world, request_with(world, 5, logprobs=0)))[1].finish == Action.FINISH


@story(verifiers=2)
async def test_one_lost_status_report_moves_no_session(world):
    request, lost = session_request(world.rng, 200), []

    async def lose_a_report():
        transport = (await holder(world, request, "verifier")).gateway.node.transport
        send = transport.send

        async def lossy(base_uri, request, timeout_s):
            if request.path.endswith("/status") and not lost:
                lost.append(request)
                await asyncio.sleep(timeout_s + 0.3)  # a busy process notices late
                raise NoAnswer("the report was lost")
            return await send(base_uri, request, timeout_s)

        transport.send = lossy

    _, final = await ask(world, request, lose_a_report)
    assert (len(lost), final.epoch) == (1, 1)
