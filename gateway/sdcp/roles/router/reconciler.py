"""Brings a session from whatever state it is in to a running one (sections 6.1 and 6.9).

There is one procedure, `settle`. A new session, an event, an expired status, a front end that
lost its stream and the periodic check all run it, so a lost message only delays the repair.
"""

import logging
from contextlib import nullcontext, suppress

from sdcp import metrics
from sdcp.protocol.activity import Alone
from sdcp.protocol.messages import CLOSED, Action, Assignment, SessionState, Status
from sdcp.protocol.problems import (
    Conflict,
    NotFound,
    Problem,
    SessionClosed,
    StaleEpoch,
    Unavailable,
)
from sdcp.protocol.session import ACTIVE, SELF_DECODING
from sdcp.roles.caching.objects import Objects
from sdcp.roles.draft_length import is_saturated
from sdcp.roles.node import Node, about, now
from sdcp.roles.router.failover import Failover
from sdcp.roles.router.placements import Outdated, Placement, Placements, Tracked
from sdcp.roles.router.registry import Registry
from sdcp.roles.router.selection import Selection
from sdcp.roles.rpc.peers import DrafterClient, VerifierClient

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_MAX_STALL_DOUBLINGS = 3


class Reconciler:
    def __init__(
        self,
        node: Node,
        registry: Registry,
        selection: Selection,
        placements: Placements,
        failover: Failover,
        objects: Objects,
    ) -> None:
        self._node = node
        self._check_s = node.timing.check_s
        self._registry = registry
        self._selection = selection
        self._placements = placements
        self._failover = failover
        self._objects = objects

    async def patrol(self) -> None:
        for tracked in self._placements.running.values():
            due = now() - tracked.checked_at >= self._check_s
            if not tracked.lock.locked() and (due or self._lost_an_instance(tracked)):
                self.wake(tracked)

    def wake(self, tracked: Tracked) -> None:
        tracked.wanted = True
        if tracked.worker is None:
            tracked.worker = self._node.spawn(self._work(tracked))

    async def settle(self, tracked: Tracked, new: bool = False) -> SessionState:
        async with tracked.lock:
            for attempt in range(_ATTEMPTS):
                tracked.checked_at = now()
                try:
                    return await self._step(tracked, new and attempt == 0)
                except (Outdated, StaleEpoch, SessionClosed, NotFound):
                    await self._placements.refresh(tracked.session)
            raise Unavailable("the session is being moved")

    def _lost_an_instance(self, tracked: Tracked) -> bool:
        placement, alive = tracked.placement, self._registry.may_be_alive
        if not alive(placement.verifier, placement.verifier_boot):
            return True
        return placement.drafter is not None and not self._has_drafter(placement)

    def _has_drafter(self, placement: Placement) -> bool:
        drafter = placement.drafter
        return drafter is not None and self._registry.may_be_alive(drafter, placement.drafter_boot)

    async def _work(self, tracked: Tracked) -> None:
        try:
            while tracked.wanted and tracked.placement.finish is None:
                tracked.wanted = False
                await self.settle(tracked)
        except Problem:
            if now() - tracked.reached_at > self._node.timing.abandon_s:
                await self._give_up_if_silent(tracked)
        finally:
            tracked.worker = None

    async def _give_up_if_silent(self, tracked: Tracked) -> None:
        """Only the log can tell a session without a verifier from a router that is cut off."""
        revision = await self._placements.logs.last_revision(tracked.session)
        if revision != tracked.log_revision:
            tracked.log_revision, tracked.reached_at = revision, now()
            return
        log.warning("no verifier took it", extra=about(tracked.session))
        metrics.sessions_lost.inc()
        await self._placements.update(
            tracked, tracked.placement, cancelled=True, finish=Action.FAIL
        )

    async def _step(self, tracked: Tracked, new: bool) -> SessionState:
        epoch_before = tracked.placement.epoch
        placement, state = await self._failover.ensure_open(tracked, new)
        verifier = self._failover.verifier(placement.verifier)
        tracked.reached_at, tracked.kv = now(), state.kv or tracked.kv
        if placement.cancelled and state.state not in CLOSED:
            state = await verifier.cancel(tracked.session)
        if state.state in CLOSED:
            if placement.finish is None:
                await self._placements.update(tracked, placement, finish=state.state)
                if state.state == Action.FAIL:
                    self._withdraw(tracked, placement)
            return state
        self._watch_progress(tracked, state)
        if state.state == SELF_DECODING:
            await self._dismiss_drafter(tracked, placement)
        elif state.state != ACTIVE or tracked.needs_drafter or not self._has_drafter(placement):
            # After a failover the drafter is blameless, and its KV is warm.
            keep = placement.epoch != epoch_before and not tracked.needs_drafter
            await self._staff(tracked, placement, verifier, state, keep)
        return state

    def _watch_progress(self, tracked: Tracked, state: SessionState) -> None:
        if state.round > tracked.round and not tracked.needs_drafter:
            tracked.setbacks = 0
        if state.round > tracked.round or state.busy:
            tracked.round, tracked.progress_at = state.round, now()
        # Patience doubles, in case the drafter was only slow to prefill.
        patience_s = self._node.timing.stall_s * 2 ** min(tracked.stalls, _MAX_STALL_DOUBLINGS)
        if state.state == ACTIVE and now() - tracked.progress_at > patience_s:
            tracked.stalls += 1
            tracked.progress_at = now()
            self.blame_drafter(tracked)

    def blame_drafter(self, tracked: Tracked) -> None:
        tracked.setbacks += not tracked.needs_drafter
        metrics.drafter_setbacks.inc(not tracked.needs_drafter)
        tracked.needs_drafter = True

    async def _staff(
        self,
        tracked: Tracked,
        placement: Placement,
        verifier: VerifierClient,
        state: SessionState,
        keep: bool,
    ) -> None:
        """Give the session a drafter or, when none will do, have the verifier decode it."""
        opening = await self._placements.opening(tracked)
        placed = self._placements.counts(without=tracked)
        drafters = self._selection.drafters(opening, state.committed, placed)
        drafters = drafters if placement.speculate else []
        drafters.sort(key=lambda status: (status.instance == placement.drafter) != keep)
        alone = _reason_not_to_draft(tracked, placement, state, len(drafters))
        # The prefill yields the first token by itself, sooner than any drafter could help.
        first_token = state.round == 0 and state.cost is not None
        if (alone or first_token) and opening.contract.self_load is not None:
            try:
                await verifier.self_decode(
                    tracked.session, None if alone else 1, alone or Alone.FIRST_TOKEN
                )
            except Conflict:
                pass  # the verifier is too busy for the contract's self_load
            else:
                drafters = []
                if alone:
                    metrics.self_decode_periods.labels(alone).inc()
        if not drafters:
            await self._dismiss_drafter(tracked, placement)
        elif tracked.setbacks < len(drafters) or now() - tracked.changed_at >= self._check_s:
            # Once every drafter has failed the session, they are tried at the pace of the checks.
            await self._assign(tracked, placement, verifier, state, drafters[0])

    async def _dismiss_drafter(self, tracked: Tracked, placement: Placement) -> None:
        tracked.needs_drafter = tracked.does_not_pay = False
        if placement.drafter is not None:
            await self._placements.update(tracked, placement, drafter=None, drafter_boot=None)
            self._withdraw(tracked, placement)

    async def _assign(
        self,
        tracked: Tracked,
        previous: Placement,
        verifier: VerifierClient,
        state: SessionState,
        drafter: Status,
    ) -> None:
        opening = await self._placements.opening(tracked)
        placement = await self._placements.update(
            tracked,
            previous,
            drafter=drafter.instance,
            drafter_boot=drafter.boot_id,
            assign_seq=previous.assign_seq + 1,
        )
        if previous.drafter != drafter.instance:
            self._withdraw(tracked, previous)

        def assignment(position: SessionState) -> Assignment:
            return Assignment(
                session=tracked.session,
                epoch=placement.epoch,
                contract=opening.contract,
                verifier=placement.verifier,
                drafter=drafter.instance,
                prompt=opening.prompt,
                round=position.round,
                sampling=position.sampling,
                committed=position.committed,
                digest=position.digest,
                m_init=opening.contract.m_max,
                assign_seq=placement.assign_seq,
                # Without it the drafter stays on, as it must if the target may not decode alone.
                cost=None if tracked.does_not_pay else position.cost,
            )

        tracked.needs_drafter = True  # until the verifier has it, in case this call fails
        state = await verifier.assign(assignment(state))
        tracked.needs_drafter = False
        self._selection.affinity.note(opening, drafter)
        try:
            await self._brief(assignment(state), opening.prompt, verifier)
        except Problem as problem:
            facts = about(tracked.session, drafter=drafter.instance)
            log.info("the drafter refused: %r", problem, extra=facts)
            self.blame_drafter(tracked)
            raise Outdated(str(problem)) from problem

    async def _brief(
        self, assignment: Assignment, prompt: list[int], verifier: VerifierClient
    ) -> None:
        """Send a drafter its assignment, with long runs of tokens by reference."""

        async def send(prompt: list[int] | str) -> None:
            changes = {"prompt": prompt, "committed_tokens": reference}
            drafter, message = (
                self._drafter(assignment.drafter),
                assignment.model_copy(update=changes),
            )
            await self._registry.call(drafter.uri, lambda: drafter.assign(message))

        committed = []
        if assignment.committed > self._objects.most_by_value:
            with suppress(Problem):
                output = await verifier.output(assignment.session, 1, wait_s=0)
                committed = output.tokens[: assignment.committed]
        whole = committed and len(committed) == assignment.committed
        async with self._objects.leased_tokens(committed) if whole else nullcontext() as reference:
            await self._objects.send_prompt(prompt, send)

    def _withdraw(self, tracked: Tracked, placement: Placement) -> None:
        if placement.drafter is not None:
            drafter = self._drafter(placement.drafter)
            self._node.spawn(drafter.withdraw(tracked.session, placement.assign_seq))

    def _drafter(self, uri: str) -> DrafterClient:
        return DrafterClient(self._node.transport, uri, self._node.timing.call_timeout_s)


def _reason_not_to_draft(
    tracked: Tracked, placement: Placement, state: SessionState, drafters: int
) -> Alone | None:
    reasons = {
        Alone.NOT_REQUESTED: not placement.speculate,
        Alone.SATURATED: state.cost is not None and is_saturated(state.cost),
        Alone.DOES_NOT_PAY: tracked.does_not_pay,
        Alone.NO_DRAFTER: not drafters,
        Alone.DRAFTERS_FAILED: tracked.setbacks >= drafters,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
