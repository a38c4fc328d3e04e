"""Whatever becomes of a grouped request, every caller hears of it, and the next one works."""

import asyncio

import pytest

from sdcp.adapters.group_commit import GroupCommit
from sdcp.runtime.ports import NoAnswer, Outcome, Put

COMMITTED = Outcome(True, 1, {})


class Store:
    """Its first request ends with `fault`: an exception to raise, or a reply to return."""

    def __init__(self, fault):
        self.faults = [fault]
        self.entered, self.may_answer = asyncio.Event(), asyncio.Event()

    async def send(self, group):
        self.entered.set()
        await self.may_answer.wait()
        reply = self.faults.pop() if self.faults else [COMMITTED] * len(group)
        if isinstance(reply, BaseException):
            raise reply
        return reply


def append(commits, key):
    return commits.submit([], [Put(key, b"record")])


async def kinds_of(waiters):
    async with asyncio.timeout(30):  # only to end a hang
        return [type(result) for result in await asyncio.gather(*waiters, return_exceptions=True)]


@pytest.mark.parametrize(
    "fault",
    [NoAnswer("timed out"), RuntimeError(), asyncio.CancelledError(), [COMMITTED], [], None],
    ids=repr,
)
async def test_a_failed_request_leaves_every_outcome_unknown(fault):
    store = Store(fault)
    commits = GroupCommit(store.send)
    in_flight = [append(commits, key) for key in "abc"]
    await store.entered.wait()
    behind = append(commits, "d")
    in_flight.pop().cancel()
    store.may_answer.set()
    assert await kinds_of([*in_flight, behind]) == [NoAnswer] * 3
    assert await kinds_of([append(commits, "a")]) == [Outcome]


async def test_a_sender_that_is_cancelled_before_it_starts_strands_nobody():
    store = Store([COMMITTED])
    store.may_answer.set()
    commits, others = GroupCommit(store.send), asyncio.all_tasks()
    waiter = append(commits, "a")
    (sender,) = asyncio.all_tasks() - others
    sender.cancel()
    assert await kinds_of([waiter]) == [NoAnswer]
    assert await kinds_of([append(commits, "a")]) == [Outcome]


async def test_a_cancelled_caller_does_not_disturb_its_group():
    store = Store([COMMITTED] * 2)
    store.may_answer.set()
    commits = GroupCommit(store.send)
    append(commits, "a").cancel()
    assert await kinds_of([append(commits, "b")]) == [Outcome]
