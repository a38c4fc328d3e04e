"""The sessions that a verifier holds in memory, and the sweep that tends and finally drops them."""

import asyncio
from functools import partial

from sdcp.protocol.extensions.summary import Summary
from sdcp.protocol.rules.session import Session
from sdcp.protocol.wire.problems import NotFound
from sdcp.roles.commit_log import History, LogWriter
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.journal import Counts, Journal
from sdcp.roles.verifier.live_session import LiveSession
from sdcp.runtime.node import now


class HeldSessions:
    def __init__(self, verifier: Instance) -> None:
        self.all: dict[bytes, LiveSession] = {}
        """The running sessions, and those that ended lately and may still have readers."""
        self.running: dict[bytes, LiveSession] = {}
        self.counts = Counts()
        self._verifier = verifier
        self._chores: dict[bytes, asyncio.Task[None]] = {}

    def find(self, session: bytes) -> LiveSession:
        if (live := self.all.get(session)) is None:
            raise NotFound("no such session")
        live.committer.check_not_fenced()
        return live

    def add(self, key: bytes, history: History, writer: LogWriter, cached: bool) -> LiveSession:
        """Rebuild a session from its log, and run it in place of any earlier epoch of it."""
        if earlier := self.all.get(key):
            earlier.fence()
            earlier.drop()
        session = Session(key, history.fence.epoch, history.opening, history.records)
        journal, on_end = Journal(self.counts, history.records), partial(self.running.pop, key)
        live = self.all[key] = LiveSession(self._verifier, session, writer, cached, journal, on_end)
        if not session.closed:
            self.running[key] = live
            self.counts.totals["takeovers"] += session.epoch > 1
            live.start()
        return live

    def summary(self) -> Summary:
        return Summary.of(filter(None, (live.progress() for live in self.running.values())))

    async def sweep(self) -> None:
        """Pack and drop ended sessions, fail those that nobody reads, and check on idle ones."""
        timing, spawn = self._verifier.node.timing, self._verifier.node.spawn
        chores = self._chores = {key: task for key, task in self._chores.items() if not task.done()}
        for key, live in list(self.all.items()):
            if not live.committer.running and now() - live.changed_at >= timing.linger_s:
                self.all.pop(key).drop()
            elif live.session.closed and not live.folded and key not in chores:
                chores[key] = spawn(_fold(live))
        for key, live in self.running.items():
            if key in chores:
                continue
            # A busy session will soon append, which also finds a fence.
            check_s = timing.stall_s if live.is_busy() else timing.check_s
            # Our routers suspend an unread session long before this, but other routers may not.
            if live.readers.have_gone() and now() - live.readers.read_at > timing.abandon_s:
                chores[key] = spawn(live.committer.fail("abandoned: nobody read the output"))
            elif now() - max(live.changed_at, live.fence_read_at) > check_s:
                chores[key] = spawn(_look_for_fence(live))
            elif live.readers.have_gone():
                self._verifier.announce(live.session.event())


async def _fold(live: LiveSession) -> None:
    await live.committer.writer.fold()
    live.folded = True


async def _look_for_fence(live: LiveSession) -> None:
    """Read the fence, since an idle session makes no append that would show a takeover."""
    live.fence_read_at = now()
    if await live.committer.writer.is_fenced():
        live.fence()
