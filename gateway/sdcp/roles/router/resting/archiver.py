"""The router moves ended sessions from etcd to the object store.

A session leaves etcd only once a cache has confirmed that its store has it. If the router dies
between the two steps, the next one writes the same object again.
"""

import asyncio
import logging
from collections.abc import Sequence

from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Logprobs
from sdcp.protocol.wire.problems import Problem, Unavailable
from sdcp.roles.router.placements import Placements, Tracked
from sdcp.roles.router.resting.at_rest import AtRest
from sdcp.roles.router.resting.stored_sessions import StoredSessions
from sdcp.runtime.node import Node, now

log = logging.getLogger(__name__)

_MOVED_AT_ONCE = 16


class Archiver:
    def __init__(
        self, node: Node, placements: Placements, at_rest: AtRest, stored: StoredSessions
    ) -> None:
        self.overdue = 0
        """The number of sessions that the last call to `move` had to leave in etcd."""
        self._timing = node.timing
        self._placements = placements
        self._at_rest = at_rest
        self._stored = stored
        self._failed_at: dict[bytes, float] = {}

    async def move(self, due: Sequence[Tracked]) -> None:
        """Move sessions to the object store, earlier failures last so that they block no other."""
        failed_at = {t.session: self._failed_at.get(t.session, -1) for t in due}
        self._failed_at, waiting = failed_at, sorted(due, key=lambda t: failed_at[t.session])
        failures: list[Problem] = []
        left = len(due)
        for first in range(0, len(waiting), _MOVED_AT_ONCE):
            some = waiting[first : first + _MOVED_AT_ONCE]
            outcomes = await asyncio.gather(*map(self._try_to_write, some))
            failures += filter(None, outcomes)
            written = [t for t, failure in zip(some, outcomes, strict=True) if not failure]
            if not written:
                break
            await self._placements.delete(*written)
            left -= len(written)
        if failures and not self.overdue:
            log.warning("ended answers stay in etcd until they can be stored: %s", failures[0])
        self.overdue = left
        if failures:
            await asyncio.sleep(self._timing.stall_s)  # Each try reads whole logs from etcd.

    async def _try_to_write(self, tracked: Tracked) -> Problem | None:
        try:
            if stored := await self._gather(tracked):
                await self._stored.write(stored)
        except Problem as problem:
            self._failed_at[tracked.session] = now()
            return problem
        return None

    async def _gather(self, tracked: Tracked) -> StoredSession | None:
        """Read a whole session from etcd. Return None if another router has removed it."""
        session, placement, logs = tracked.session, tracked.placement, self._placements.logs
        assert placement.finish is not None
        # The log is read last. If it is still there, then the attachment was not deleted before.
        attachment = await logs.attachment(session)
        if (whole := await logs.whole(session)) is None:
            return None
        opening, packed = whole
        return StoredSession(
            session=session,
            fence=placement.fence,
            finish=placement.finish,
            speculate=placement.speculate,
            opening=opening,
            log=packed,
            memo=placement.memo,
            group=placement.group,
            attachment=attachment,
            prompt_logprobs=await self._prompt_logprobs(tracked, opening),
        )

    async def _prompt_logprobs(self, tracked: Tracked, opening: Opening) -> list[Logprobs] | None:
        """Fetch the prompt's logprobs. After `outage_s` without a verifier, settle for a part."""
        if not opening.options.prompt_logprobs:
            return None
        logprobs: list[Logprobs] = []
        others_wait_since = now()
        try:
            while True:
                output = await self._at_rest.score_prompt(tracked, len(logprobs) + 1)
                logprobs += output.logprobs or []
                if output.final:
                    return logprobs
                if now() > others_wait_since + self._timing.stall_s:
                    raise Unavailable("a prompt is still being scored")
        except Problem:
            if now() - tracked.changed_at < self._timing.outage_s:
                raise
            return logprobs
