"""The router suspends a session whose reader has gone, and resumes it when a reader comes back.

A suspended session is only its placement and its commit log. Its verifier and its drafter drop it,
so it takes no passes, no KV and no place among their sessions. To resume it is to clear the mark
and reconcile: the verifier turns out not to hold the session, and opens it from the log as it would
after a failover. The epoch stays, because the owner does.

A front end asks for the suspension when its client hangs up. If the front end has died, the
verifier says that nobody reads the session, and the reconciler suspends it. One that nobody resumes
within `timing.retention_s` is cancelled.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from sdcp.protocol.extensions.resources import Location
from sdcp.protocol.stored.records import CANCELLED
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Overloaded, Problem
from sdcp.roles.router.instances.selection import Needs, Selection, load
from sdcp.roles.router.placements import Outdated, Placements, Tracked
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.roles.router.work_sharing import WorkSharing
from sdcp.rpc.resources import Call
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Holds, Put


@dataclass
class Suspension:
    _node: Node
    _placements: Placements
    _selection: Selection
    _reconciler: Reconciler
    _sharing: WorkSharing

    async def suspend(self, call: Call) -> None:
        """Suspend a session unless it runs in the background, and save its count of tokens."""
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
        """Resume a session. Only one caller gets `counted`, so that no token is charged twice."""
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
        before, is_own = now() - self._node.timing.retention_s, self._sharing.own_sessions()
        expired = takewhile(lambda t: t.changed_at < before, self._placements.suspended.values())
        for tracked in [tracked for tracked in expired if is_own(tracked.session)]:
            with suppress(Outdated):
                await self.cancel(tracked)

    async def cancel(self, tracked: Tracked) -> None:
        """End a suspended session's log at the router, since a verifier would prefill to do so."""
        logs, placement = self._placements.logs, tracked.placement
        if not placement.suspended or (history := await logs.read(tracked.session)) is None:
            raise Outdated("the session has changed")
        session = history.replay(tracked.session)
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
        needs = Needs(opening, placement.identity, placement.speculate)
        placed = self._placements.counts()
        verifiers = self._selection.verifiers(needs, placed)
        if verifiers and load(verifiers[0], placed) >= 100:
            raise Overloaded("every verifier is full")
