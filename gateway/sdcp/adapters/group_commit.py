"""Group commit, which sends several sessions' transactions to etcd in one request and disk sync.

One request is in flight at a time, and the transactions that arrive meanwhile form the next. Each
succeeds or fails by its own guards. etcd evaluates all the guards of a request before any of its
writes, so transactions that touch the same key never share a request.

Every caller gets an outcome or NoAnswer, whatever happens to the request. A request that failed
may still have been applied, and NoAnswer tells the caller to find out by sending the same again.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from sdcp.runtime.ports import Holds, NoAnswer, Outcome, Put

log = logging.getLogger(__name__)

# These bounds are well inside etcd's limits of 128 operations and 1.5 MiB for one request.
_MAX_TRANSACTIONS = 64
_MAX_BYTES = 256 << 10


class Transaction(NamedTuple):
    guards: Sequence[Holds]
    writes: Sequence[Put]
    outcome: asyncio.Future[Outcome]


class GroupCommit:
    def __init__(self, send: Callable[[list[Transaction]], Awaitable[list[Outcome]]]) -> None:
        self._send = send
        self._waiting: deque[Transaction] = deque()
        self._in_flight: list[Transaction] = []
        self._sender: asyncio.Task[None] | None = None

    def submit(self, guards: Sequence[Holds], writes: Sequence[Put]) -> asyncio.Future[Outcome]:
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append(Transaction(guards, writes, outcome))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_groups())
            self._sender.add_done_callback(self._fail_if_interrupted)
        return outcome

    async def _send_groups(self) -> None:
        while self._waiting:
            self._in_flight = group = self._take_group()
            outcomes = await self._send(group)
            if len(outcomes) != len(group):
                raise NoAnswer(f"etcd answered {len(outcomes)} of {len(group)} transactions")
            for transaction, outcome in zip(group, outcomes, strict=True):
                if not transaction.outcome.done():  # The caller may have been cancelled.
                    transaction.outcome.set_result(outcome)
        self._in_flight, self._sender = [], None

    def _fail_if_interrupted(self, sender: asyncio.Task[None]) -> None:
        """Fail all pending transactions if the sender task died, even before it had started."""
        if sender is not self._sender:
            return
        error = (
            NoAnswer("the etcd call was cancelled") if sender.cancelled() else sender.exception()
        )
        if not isinstance(error, NoAnswer):
            log.error("a grouped etcd transaction failed", exc_info=error)
        # The waiting ones fail too, or they would sit out a second time-out before their retry.
        for transaction in (*self._in_flight, *self._waiting):
            if not transaction.outcome.done():
                transaction.outcome.set_exception(NoAnswer(str(error)))
        self._waiting.clear()
        self._in_flight, self._sender = [], None

    def _take_group(self) -> list[Transaction]:
        """Take the oldest transactions that can share a request, and always at least one."""
        group: list[Transaction] = []
        taken_keys: set[str] = set()
        size = 0
        while self._waiting and len(group) < _MAX_TRANSACTIONS:
            guards, writes, _ = self._waiting[0]
            steps: tuple[Holds | Put, ...] = (*guards, *writes)
            keys = []
            for step in steps:
                keys.append(step.key)
                size += len(step.key) + len(step.value or b"")
            if group and (size > _MAX_BYTES or not taken_keys.isdisjoint(keys)):
                break
            taken_keys.update(keys)
            group.append(self._waiting.popleft())
        return group
