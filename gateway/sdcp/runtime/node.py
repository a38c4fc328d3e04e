"""A gateway process's settings, clock, entropy and background tasks.

Roles take the time from the event loop and entropy from `Node.rng`, and never iterate over a
set. That is what lets the simulation replay them from a seed.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.problems import Problem
from sdcp.runtime.ports import Transport
from sdcp.runtime.tuning import Limits, Timing

log = logging.getLogger(__name__)
T = TypeVar("T")


def now() -> float:
    return asyncio.get_running_loop().time()


def about(session: bytes, **facts: object) -> dict[str, object]:
    """Return the fields of a log line about a session. Never put tokens or text in one."""
    return {"session": to_base64url(session), **facts}


def backoff(first_s: float = 0.02, most_s: float = 0.5) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(2 * first_s, most_s)


class Signal:
    """A condition variable with no lock: `notify` wakes the tasks that wait at that moment."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}  # A dict keeps their order.

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    async def wait_for(self, condition: Callable[[], object], timeout_s: float) -> None:
        """Return when the condition holds or the time is up.

        Every request for output waits here, and a plain timer costs far less than
        `asyncio.timeout` around an `asyncio.Event`.
        """
        if condition():
            return
        loop, expired = asyncio.get_running_loop(), False

        def expire() -> None:
            nonlocal expired
            expired = True
            if not waiter.done():
                waiter.set_result(None)

        timer = loop.call_later(timeout_s, expire)
        try:
            while True:
                waiter = loop.create_future()
                self._waiters[waiter] = None
                await waiter
                if expired or condition():
                    return
        finally:
            timer.cancel()
            self._waiters.pop(waiter, None)


@dataclass
class Node:
    uri: str
    transport: Transport
    rng: Random
    routers: Sequence[str] = ()
    caches: Sequence[str] = ()
    timing: Timing = field(default_factory=Timing)
    limits: Limits = field(default_factory=Limits)
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that outlives its caller. A Problem is its ordinary way to fail."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def every(self, period_s: float, work: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            while True:
                started, pause_s = now(), period_s
                try:
                    await work()
                except Exception as error:
                    _report(error)
                    # Work that waited out a time-out is repeated at once. Otherwise one lost
                    # status report or probe could make a sound instance look dead.
                    pause_s = max(0, started + period_s - now())
                await asyncio.sleep(pause_s)

        self.spawn(repeat())

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error)


def _report(error: BaseException) -> None:
    if isinstance(error, Problem):
        log.debug("background work stopped: %r", error)
    else:
        log.error("background work failed", exc_info=error)
