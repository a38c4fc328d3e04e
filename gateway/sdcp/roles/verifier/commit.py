"""The one way in which a session's record takes effect: commit it, and only then release it.

A record is committed once its append to the log has succeeded. It is released by applying it to
the `Session`, which is what lets a drafter see the verdict and a front end see the tokens. So
whatever anyone has seen, a successor can rebuild from the log. If the append finds the log fenced,
another verifier owns the session: the record is dropped unseen, and so is every later one.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.records import Record
from sdcp.protocol.wire.messages import Action, Policy, Sampling
from sdcp.protocol.wire.problems import StaleEpoch
from sdcp.roles.commit_log import LogWriter
from sdcp.runtime.node import Node

R = TypeVar("R", bound=Record)


@dataclass
class Committer:
    node: Node
    session: Session
    writer: LogWriter
    on_released: Callable[[Record, Action], None]
    """A callback that takes each released record, and the session's phase before that record."""
    on_fenced: Callable[[], None]
    fenced: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """The lock held from making a record to releasing it, so that each follows from the last."""

    @property
    def running(self) -> bool:
        return not (self.fenced or self.session.closed)

    def detach(self) -> None:
        """Forget the callbacks, whose owner refers to this object and so forms a cycle with it."""
        self.on_released, self.on_fenced = lambda *_: None, lambda: None

    def check_not_fenced(self) -> None:
        if self.fenced:
            raise StaleEpoch("another verifier has taken this session over")

    def is_current(self, round_: int, sampling: Sampling) -> bool:
        """Return whether `sampling` still applies to the round. Raise if the session is over."""
        self.session.check_open()
        current = self.session.sampling(round_)
        return current is sampling or current == sampling

    async def commit(self, make_record: Callable[[], R | None]) -> R | None:
        """Make a record from the session's current state, and append it unless it is None."""
        async with self.lock:
            self.check_not_fenced()
            if record := make_record():
                await self.append(record)
            return record

    async def append(self, *records: Record) -> None:
        """Commit the records, and then release them. The caller must hold `lock`."""
        try:
            await self.writer.append(*records)
        except StaleEpoch:
            self.on_fenced()
            raise
        self.check_not_fenced()
        for record in records:
            self._release(record)

    def _release(self, record: Record) -> None:
        phase = self.session.phase
        self.session.apply(record)
        self.on_released(record, phase)

    # A caller that hangs up must not interrupt an append, so these two run in their own tasks.

    async def change_policy(self, policy: Policy) -> None:
        change = self.commit(lambda: self.session.change_policy(policy))
        await asyncio.shield(self.node.spawn(change))

    async def fail(self, reason: str, code: str | None = None) -> None:
        failing = self.commit(lambda: self.session.fail(reason, code))
        await asyncio.shield(self.node.spawn(failing))
