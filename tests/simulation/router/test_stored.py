"""Stored answers: their move to the object store, their deletion and their expiry."""

import asyncio

import pytest

from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.stored.records import CANCELLED
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action, Sampling
from sdcp.protocol.wire.problems import NotFound, Problem, SessionClosed, Unavailable
from sdcp.rpc.peers import Routers
from sdcp.runtime.ports import NoAnswer
from sdcp.runtime.tuning import Timing
from tests.simulation.scenario import is_idle, session_request, with_options
from tests.simulation.stories import ask, logs_of, story
from tests.simulation.world import LIMITS, TIMING

MOVED_S = TIMING.linger_s + 2
RETRIED_S = TIMING.stall_s + 2
MARK_GONE_S = TIMING.retention_s + 2 * TIMING.model_timeout_s + 3 * TIMING.compact_s


def stored_request(world, tokens=20, **members):
    request = with_options(session_request(world.rng, tokens, 1000, prompt_length=30), logprobs=1)
    members = {"stored": True, "memo": b"memo", "attachment": b"a conversation"} | members
    return request.model_copy(update=members)


async def fetch(world, session):
    """All that a front end reads of an answer, knowing only its id."""
    node, routers = world.front_end()
    reader = SessionReader(node, routers, request := await routers.recall(session))
    await reader.find()
    outputs = [output async for output in reader.outputs()]
    columns = {name: [] for name in ("tokens", "origins", "logprobs")}
    for output in outputs:
        for name, column in columns.items():
            column += getattr(output, name) or []
    ending = {"tally": outputs[-1].tally, "reason": outputs[-1].reason}
    return request.model_dump(exclude={"stored"}) | columns | ending


async def finished(world, request):
    await ask(world, request)
    return await fetch(world, request.session)


async def restart(world, machines):
    for machine in machines:
        world.kill(machine)
        world.boot(machine)
    await asyncio.sleep(1)


def copies(world):
    return [len(cache.answers.objects) for cache in world.caches]


def holder_of_answers(world):
    return next(cache for cache in world.caches if cache.answers.objects)


async def assert_gone(world, request):
    routers = world.front_end()[1]
    for read in (routers.recall, routers.locate, routers.attachment):
        with pytest.raises(NotFound):
            await read(request.session)


@story(routers=2, caches=2, limits=LIMITS.model_copy(update={"store_mb": 0}))
async def test_a_stored_answer_leaves_etcd_and_is_read_whole_with_no_verifier(world):
    request, routers = stored_request(world, 200), world.front_end()[1]
    before = await finished(world, request)
    history = await logs_of(world).read(request.session)
    await asyncio.sleep(MOVED_S)
    assert (await logs_of(world).sessions(), sum(copies(world))) == ([], 1)
    await asyncio.sleep(10 * TIMING.retention_s)
    assert is_idle(world)
    world.kill(world.verifiers[0])
    await restart(world, world.routers + world.caches)

    assert await fetch(world, request.session) == before
    assert await routers.attachment(request.session) == request.attachment
    assert len((await routers.rounds(request.session, 2)).rounds) == len(history.records) - 1
    await routers.cancel(request.session)
    with pytest.raises(SessionClosed):
        await routers.change_policy(request.session, Sampling(top_k=1))
    operator = world.node("https://operator", Role.OPERATOR)
    stored = await Routers(operator.transport, operator.routers, 1).stored(request.session)
    assert stored.records() == history.records


@story()
async def test_what_is_stored_if_the_request_does_not_say(world):
    """Placements that c9a8b0a and cd27d7f stored have no member `stored`."""
    plain = stored_request(world, stored=None, attachment=None)
    attached = stored_request(world, stored=None)
    background = with_options(stored_request(world, stored=None, attachment=None), background=True)
    declined = with_options(stored_request(world, stored=False, attachment=None), background=True)
    before = [await finished(world, each) for each in (attached, background, plain, declined)]
    await restart(world, world.routers)
    await asyncio.sleep(TIMING.retention_s + 2)
    assert [await fetch(world, each.session) for each in (attached, background)] == before[:2]
    for request in (plain, declined):
        await assert_gone(world, request)
    assert is_idle(world)


@story()
async def test_a_background_answer_that_nobody_ever_read_is_stored_with_its_group(world):
    short, long = (with_options(stored_request(world, n), background=True) for n in (1, 200))
    for request in (short, long):
        await world.front_end()[1].create(request.model_copy(update={"group": short.session}))
    await asyncio.sleep(MOVED_S)
    assert (world.referee.logs[long.session].ending, copies(world)) == (None, [0])
    await asyncio.sleep(60)
    assert (copies(world), is_idle(world)) == ([2], True)
    assert (await fetch(world, long.session))["tokens"] == world.referee.logs[long.session].tokens


@story()
async def test_an_answer_that_no_verifier_finished_is_stored_as_cancelled(world):
    request = with_options(stored_request(world, 200), background=True)
    await world.front_end()[1].create(request)
    await asyncio.sleep(1)
    world.kill(world.verifiers[0])
    await asyncio.sleep(2 * TIMING.outage_s + MOVED_S + 5)
    assert copies(world) == [1]
    found = await fetch(world, request.session)
    assert found["tokens"] == world.referee.logs[request.session].tokens
    assert found["reason"] == CANCELLED


@story()
async def test_an_answer_stays_in_etcd_until_a_write_has_succeeded(world):
    answers, router = world.cache.answers, world.routers[0].gateway

    async def assert_waits_for(mend):
        before = await finished(world, request := stored_request(world))
        await asyncio.sleep(3 * TIMING.retention_s)
        assert (await logs_of(world).sessions(), router._archiver.overdue) == ([request.session], 1)
        assert await fetch(world, request.session) == before
        mend()
        await asyncio.sleep(RETRIED_S)
        assert (await logs_of(world).sessions(), router._archiver.overdue) == ([], 0)
        assert await fetch(world, request.session) == before

    answers.full = True
    await assert_waits_for(lambda: setattr(answers, "full", False))
    world.kill(world.cache)
    await assert_waits_for(lambda: world.boot(world.cache))


@story()
async def test_an_answer_whose_write_fails_stays_in_etcd_while_another_is_stored(world):
    refused, put = stored_request(world), world.cache.answers.put

    async def put_any_other(name, body):
        if name == refused.session.hex():
            raise NoAnswer("the write failed")
        await put(name, body)

    world.cache.answers.put = put_any_other
    before = await finished(world, refused)
    await ask(world, stored_request(world))
    await asyncio.sleep(MOVED_S + RETRIED_S)
    assert (await logs_of(world).sessions(), copies(world)) == ([refused.session], [1])
    assert await fetch(world, refused.session) == before


@story(timing=TIMING.model_copy(update={"stored_s": 100}))
async def test_with_no_cache_etcd_keeps_an_answer_until_it_expires(world):
    world.caches = []
    await restart(world, world.routers)
    before = await finished(world, request := stored_request(world))
    await asyncio.sleep(95)
    assert await fetch(world, request.session) == before
    await asyncio.sleep(10)
    await assert_gone(world, request)


@story(drafters=[], timing=Timing())
async def test_by_default_an_answer_is_kept_for_thirty_days(world):
    before = await finished(world, request := stored_request(world))
    await asyncio.sleep(11 * 60)
    assert await logs_of(world).sessions() == []
    for days, count in (29, 1), (2, 0):
        assert await fetch(world, request.session) == before
        world.cache.answers.written_at[request.session.hex()] -= days * 24 * 3600
        await restart(world, world.caches)  # A cache looks for expired answers when it starts.
        await asyncio.sleep(2 * world.timing.stall_s)
        assert copies(world) == [count]


@story(timing=TIMING.model_copy(update={"stored_s": 100, "page_s": 10}))
async def test_only_age_removes_an_answer_from_the_store(world):
    before = await finished(world, request := stored_request(world))
    for _ in range(8):
        await ask(world, session_request(world.rng, 1, prompt_length=200))
    assert world.cache.gateway._store.used_bytes > 0.9 * world.cache.gateway._store.budget_bytes
    written_at = world.cache.answers.written_at[request.session.hex()]
    await asyncio.sleep(written_at + 95 - world.loop.time())
    await restart(world, world.caches)
    assert await fetch(world, request.session) == before
    await asyncio.sleep(10)
    assert copies(world) == [0]
    await assert_gone(world, request)


@story(caches=2)
async def test_an_answer_is_found_at_any_cache_and_is_never_missing_while_one_is_away(world):
    requests = [stored_request(world, 3) for _ in range(6)]
    world.kill(world.caches[0])
    before = [await finished(world, request) for request in requests]
    await asyncio.sleep(MOVED_S)
    world.boot(world.caches[0])
    await asyncio.sleep(2)
    assert copies(world) == [0, 6]
    assert [await fetch(world, request.session) for request in requests] == before

    async def assert_unavailable():
        for request in requests:
            with pytest.raises(Unavailable):
                await world.front_end()[1].recall(request.session)

    world.caches[1].answers.dead = True
    await assert_unavailable()
    world.caches[1].answers.dead, world.caches[1].answers.delay_s = False, 5
    await assert_unavailable()
    world.kill(world.caches[1])
    await assert_unavailable()


@story(caches=2)
async def test_a_damaged_copy_is_never_served(world):
    request, another = stored_request(world), stored_request(world)
    before, name = await finished(world, request), request.session.hex()
    await asyncio.sleep(MOVED_S)
    objects = holder_of_answers(world).answers.objects
    (spare,) = (cache.answers for cache in world.caches if cache.answers.objects is not objects)
    whole = objects[name]
    for damaged in (b"", whole[:-1], whole.replace(b"a conversation", b"a conservation")):
        objects[name] = damaged
        with pytest.raises(Problem, match="damaged"):
            await fetch(world, request.session)
    objects[another.session.hex()] = whole
    with pytest.raises(Problem, match="damaged"):
        await fetch(world, another.session)
    await spare.put(name, whole)
    assert await fetch(world, request.session) == before


@story(routers=2, caches=2)
async def test_deleting_removes_an_answer_wherever_it_is(world):
    routers = world.front_end()[1]
    moved, ended, running = (stored_request(world, tokens) for tokens in (5, 5, 200))
    await finished(world, moved)
    await asyncio.sleep(MOVED_S)
    await finished(world, ended)
    _, final = await ask(world, running, lambda: routers.delete(running.session))
    assert (final.finish, final.reason) == (Action.FAIL, CANCELLED)
    for request in (moved, ended):
        await routers.delete(request.session)
    assert (await logs_of(world).sessions(), copies(world)) == ([], [0, 0])
    for request in (moved, ended, running):
        await assert_gone(world, request)
    await asyncio.sleep(MARK_GONE_S)
    assert (is_idle(world), copies(world)) == (True, [0, 0])


@story()
async def test_an_answer_that_is_not_stored_goes_without_a_trace(world):
    await finished(world, request := stored_request(world, stored=False))
    await world.front_end()[1].delete(request.session)
    assert not [key for key in world.database.entries if "/deleted/" in key or "/sessions/" in key]
    await assert_gone(world, request)


@story(caches=2)
async def test_a_cache_that_missed_a_deletion_does_not_bring_the_answer_back(world):
    await finished(world, request := stored_request(world))
    await asyncio.sleep(MOVED_S)
    world.kill(holder := holder_of_answers(world))
    await world.front_end()[1].delete(request.session)
    await asyncio.sleep(3 * MARK_GONE_S)
    world.boot(holder)
    for _ in range(20):
        await assert_gone(world, request)
        await asyncio.sleep(0.25)
    assert (is_idle(world), copies(world)) == (True, [0, 0])


@story()
async def test_nor_does_a_write_that_lands_after_the_deletion(world):
    answers, put = world.cache.answers, world.cache.answers.put

    async def put_after_a_deletion(name, body):
        await world.front_end()[1].delete(request.session)
        await put(name, body)

    answers.put = put_after_a_deletion
    await finished(world, request := stored_request(world))
    await asyncio.sleep(MOVED_S)
    assert copies(world) == [1]
    await assert_gone(world, request)
    await asyncio.sleep(MARK_GONE_S)
    assert (is_idle(world), copies(world)) == (True, [0])


async def prompt_logprobs(world, request):
    reader, logprobs = SessionReader(*world.front_end(), request), []
    await reader.find()
    while True:
        output = await reader.prompt_logprobs(len(logprobs) + 1)
        logprobs += output.logprobs
        if output.final:
            return logprobs, output.reason


@story()
async def test_the_logprobs_of_an_echoed_prompt_outlast_its_model(world):
    request = with_options(stored_request(world, prompt=[1, 2, 3] * 50), prompt_logprobs=True)
    await finished(world, request)
    await asyncio.sleep(0.5)
    logprobs, _ = await prompt_logprobs(world, request)
    await restart(world, world.verifiers)
    await asyncio.sleep(MOVED_S + 2 * RETRIED_S)
    world.kill(world.verifiers[0])
    assert (len(logprobs), copies(world)) == (149, [1])
    assert await prompt_logprobs(world, request) == (logprobs, None)


@story()
async def test_an_echo_whose_model_went_before_the_move_is_stored_without_them(world):
    request = with_options(stored_request(world), prompt_logprobs=True)
    before = await finished(world, request)
    await asyncio.sleep(0.5)
    world.kill(world.verifiers[0])
    await asyncio.sleep(TIMING.outage_s + 2 * RETRIED_S)
    assert (copies(world), await fetch(world, request.session)) == ([1], before)
    logprobs, reason = await prompt_logprobs(world, request)
    assert (logprobs, "its model had gone" in reason) == ([], True)
