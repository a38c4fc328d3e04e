"""The router's handlers for clients that create, find, change, cancel or delete a session."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sdcp.protocol.extensions.resources import Attachment, Location, SessionRequest
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire.messages import Policy, Sampling, SessionState
from sdcp.protocol.wire.problems import (
    BadContract,
    Conflict,
    NotFound,
    Overloaded,
    Problem,
    SessionClosed,
    StaleBase,
    StaleEpoch,
    Unavailable,
)
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.instances.selection import Needs, Selection, load
from sdcp.roles.router.placements import Outdated, Placements, Tracked
from sdcp.roles.router.resting.at_rest import AtRest
from sdcp.roles.router.resting.suspension import Suspension
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.rpc.peers import VerifierClient
from sdcp.rpc.resources import Call
from sdcp.runtime.node import Node
from sdcp.runtime.ports import STORE_FULL

_POLICY_ATTEMPTS = 10


@dataclass
class SessionCalls:
    _node: Node
    _registry: Registry
    _selection: Selection
    _placements: Placements
    _reconciler: Reconciler
    _suspension: Suspension
    _at_rest: AtRest
    _follows_store: Callable[[], bool]

    async def create(self, call: Call) -> Location:
        request = call.body(SessionRequest)
        opening = Opening(contract=request.contract, prompt=request.prompt, options=request.options)
        new = request.session not in self._placements.all and await self._place(request, opening)
        tracked = await self._placements.find(request.session)
        if not new and opening != await self._placements.opening(tracked):
            raise Conflict("the session exists with another contract or prompt")
        # The session is stored, and so accepted. The caller need not wait for a slow verifier.
        start = self._node.spawn(self._start(tracked, new))
        await asyncio.wait([start], timeout=self._node.timing.call_timeout_s)
        if start.done():
            start.result()
        return tracked.location()

    async def _start(self, tracked: Tracked, new: bool) -> None:
        try:
            await self._reconciler.reconcile(tracked, new)
        except Problem as problem:
            if isinstance(problem, BadContract):
                await self._placements.delete(tracked)
            if not problem.transient:  # After any other, a later check will start the session.
                raise

    async def _place(self, request: SessionRequest, opening: Opening) -> bool:
        """Store a new session at the least loaded verifier. Return False if it already exists."""
        contract, placed = request.contract, self._placements.counts()
        if not request.speculate and contract.self_load is None:
            raise BadContract("a session without speculation needs self_load")
        needs = Needs(opening, request.identity, request.speculate)
        verifiers = self._selection.verifiers(needs, placed)
        if not verifiers or load(verifiers[0], placed) >= 100:
            # Verifiers that cannot commit withdraw their status.
            if self._placements.logs.store.is_full:
                raise Unavailable(STORE_FULL)
            # Callers retry this error, and take most of those below as final.
            if not self._follows_store() or self._registry.expects_a_verifier():
                raise Unavailable("no verifier that this router has heard from yet can take it")
            if verifiers:
                raise Overloaded("every verifier is full")
            raise self._selection.why_no_verifier(needs)
        self._selection.note_sent(opening, verifiers[0])
        placement = Placement(
            epoch=1,
            verifier=verifiers[0].instance,
            verifier_boot=verifiers[0].boot_id,
            identity=request.identity or verifiers[0].identity,
            speculate=request.speculate,
            memo=request.memo,
            group=request.group,
            stored=request.stored,
        )
        return await self._placements.create(
            request.session, placement, opening, request.attachment
        )

    async def locate(self, call: Call) -> Location:
        """Repair a session and return where it is. Callers ask when they lose its verifier."""
        tracked = await self._placements.find(call.session)
        if not tracked.placement.is_at_rest:
            await self._reconciler.reconcile(tracked)
        return tracked.location()

    async def recall(self, call: Call) -> SessionRequest:
        tracked = await self._placements.find(call.session)
        opening = await self._placements.opening(tracked)
        return SessionRequest(
            session=tracked.session,
            contract=opening.contract,
            prompt=opening.prompt,
            speculate=tracked.placement.speculate,
            options=opening.options,
            memo=tracked.placement.memo,
            group=tracked.placement.group,
            identity=tracked.placement.identity,
        )

    async def attachment(self, call: Call) -> Attachment:
        if not (attachment := await self._placements.logs.attachment(call.session)):
            raise NotFound("the session has no attachment")
        return Attachment(attachment=attachment)

    async def cancel(self, call: Call) -> None:
        """Cancel a session in its placement first, so that a failover cannot undo that."""
        tracked = await self._placements.find(call.session)
        while tracked.placement.finish is None and not tracked.placement.cancelled:
            try:
                if tracked.placement.suspended:
                    await self._suspension.cancel(tracked)
                else:
                    await self._placements.update(tracked, tracked.placement, cancelled=True)
            except Outdated:
                tracked = await self._placements.find(call.session)
        self._reconciler.reconcile_soon(tracked)

    async def delete(self, call: Call) -> None:
        """Delete a session. A running one is cancelled first, so that its readers are told."""
        with suppress(NotFound):
            await self.cancel(call)
            if (tracked := await self._placements.find(call.session)).placement.finish is None:
                with suppress(Unavailable):  # Without its log, a verifier can commit no more.
                    await self._reconciler.reconcile(tracked)
        await self._at_rest.delete(call.session)

    async def change_policy(self, call: Call) -> SessionState:
        sampling = call.body(Sampling)
        tracked = await self._placements.find(call.session)
        state = None if tracked.placement.is_at_rest else await self._reconciler.reconcile(tracked)
        if state is None:
            if tracked.placement.finish is not None:
                raise SessionClosed("the session has ended")
            raise Conflict("the session is suspended")
        verifier = VerifierClient.of(self._node, tracked.placement.verifier)
        for attempt in range(_POLICY_ATTEMPTS):
            # Rounds go on meanwhile, so each try aims further ahead.
            from_round = state.round + 2**attempt
            try:
                return await verifier.change_policy(
                    Policy(session=tracked.session, from_round=from_round, sampling=sampling)
                )
            except StaleBase as stale:
                state = stale.state or state
            except (NotFound, StaleEpoch) as problem:
                raise Unavailable("the session is being moved") from problem
        raise Unavailable("the session's rounds outran the policy")
