"""Suspends a session whose reader has gone, and resumes it when a reader comes back.

A suspended session is only its placement and its commit log. Its verifier and its drafter drop it,
so it takes no passes, no KV and no place among their sessions. To resume it is to clear the mark
and reconcile: the verifier turns out not to hold the session, and opens it from the log as it would
after a failover. The epoch stays, because the owner does.

A front end asks for the suspension when its client hangs up. If the front end has died, the
verifier says that nobody reads the session, and the reconciler suspends it. One that nobody resumes
within `timing.retention_s` is cancelled.
"""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from sdcp.protocol.extensions.resources import Location
from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.records import CANCELLED
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Overloaded, Problem
from sdcp.roles.router.instances.selection import Selection, load
from sdcp.roles.router.placements import Outdated, Placement, Placements, Tracked
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.roles.router.work_sharing import Shares
from sdcp.rpc.resources import Call
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Holds, Put


class Suspension:
    def __init__(
        self,
        node: Node,
        placements: Placements,
        selection: Selection,
        reconciler: Reconciler,
        shares: Shares,
    ) -> None:
        self._node = node
        self._placements = placements
        self._selection = selection
        self._reconciler = reconciler
        self._shares = shares

    async def suspend(self, call: Call) -> None:
        """A background session runs on, and only its count is kept."""
        tracked, counted = await self._placements.find(call.session), call.number("counted")
        runs_on = (await self._placements.opening(tracked)).options.background

        def changes(placement: Placement) -> dict[str, Any]:
            stops = not (runs_on or placement.cancelled or placement.finish is not None)
            count = {} if counted is None else {"counted": counted}
            return count | ({"suspended": True} if stops else {})

        await self._placements.change(tracked, changes)
        if tracked.placement.suspended:
            await self._reconciler.reconcile(tracked)

    async def resume(self, call: Call) -> Location:
        """Only the call that takes the count from the placement gets it, so only one counts on."""
        tracked = await self._placements.refresh(call.session)
        if tracked.placement.suspended and tracked.placement.finish is None:
            await self._require_room(tracked)
        before = await self._placements.change(
            tracked, lambda _: {"suspended": None, "counted": None}
        )
        tracked.wants_standby = True
        if tracked.placement.finish is None:
            with suppress(Problem):  # The reader's own polls, and the checks, will try again.
                await self._reconciler.reconcile(tracked)
        return tracked.location().model_copy(update={"counted": before.counted})

    async def cancel_expired(self) -> None:
        before, (own, routers) = now() - self._node.timing.retention_s, self._shares.position()
        expired = takewhile(lambda t: t.changed_at < before, self._placements.suspended.values())
        for tracked in [tracked for tracked in expired if tracked.session[-1] % routers == own]:
            with suppress(Outdated):
                await self.cancel(tracked)

    async def cancel(self, tracked: Tracked) -> None:
        """End the log here, since a verifier would start a prefill if it opened the session."""
        logs, placement = self._placements.logs, tracked.placement
        if not placement.suspended or (history := await logs.read(tracked.session)) is None:
            raise Outdated("the session has changed")
        session = Session(tracked.session, history.fence.epoch, history.opening, history.records)
        guards, writes = [], []
        if failure := session.fail(CANCELLED):
            session.apply(failure)
            key = logs.record_key(tracked.session, history.keys)
            # The verifier may not have heard of the suspension, and may append or fold meanwhile.
            guards = [Holds(key, None), Holds(logs.folded_key(tracked.session), None)]
            writes = [Put(key, codec.encode(failure))]
        await self._placements.update(
            tracked, placement, guards, writes, cancelled=True, finish=session.phase
        )

    async def _require_room(self, tracked: Tracked) -> None:
        opening, placement = await self._placements.opening(tracked), tracked.placement
        placed = self._placements.counts()
        verifiers = self._selection.verifiers(
            opening, placement.identity, placement.speculate, placed
        )
        if verifiers and load(verifiers[0], placed) >= 100:
            raise Overloaded("every verifier is full")
