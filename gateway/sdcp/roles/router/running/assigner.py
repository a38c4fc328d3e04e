"""The router gives each session a drafter, or has its verifier decode alone (section 6.1).

In the spec, a drafter leaves a session when the verifier starts to decode it alone, and the router
assigns one again when that period ends. If both instances have our `standby` feature, the drafter
stays assigned instead. It prefills while the target computes the first token, and from then on the
two decide between themselves when to draft. The router steps in only when a session has no drafter,
or its drafter fails. With any other peer, the router is asked at the end of each period.
"""

import logging
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.rules.features import PROPOSES_TREES, STANDBY
from sdcp.protocol.rules.session import ACTIVE, SELF_DECODING
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire.messages import Assignment, SessionState, Status
from sdcp.protocol.wire.problems import Conflict, Problem
from sdcp.roles.cache_client.objects import Objects
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.instances.selection import Selection
from sdcp.roles.router.placements import Outdated, Placements, Tracked
from sdcp.rpc.peers import DrafterClient, VerifierClient
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, about, now
from sdcp.speculation.draft_length import is_saturated
from sdcp_models.interface.features import DRAFT_TREES

log = logging.getLogger(__name__)


@dataclass
class Assigner:
    _node: Node
    _registry: Registry
    _selection: Selection
    _placements: Placements
    _objects: Objects

    async def ensure_progress(
        self,
        tracked: Tracked,
        placement: Placement,
        verifier: VerifierClient,
        state: SessionState,
        moved: bool,
    ) -> None:
        """Keep a session producing tokens. Set `moved` if it has just failed over."""
        wants_standby, tracked.wants_standby = tracked.wants_standby or moved, False
        drafter = None if tracked.needs_drafter else placement.drafter
        has_drafter = drafter and self._registry.may_be_alive(drafter, placement.drafter_boot)
        # A failover is not the drafter's fault, and the drafter still has the session's KV.
        keep = moved and bool(has_drafter)
        if state.state != SELF_DECODING:
            if not (state.state == ACTIVE and has_drafter):
                await self._start(tracked, placement, verifier, state, keep)
            return
        stands_by = has_drafter and state.standby
        if wants_standby and not tracked.needs_drafter:
            drafters = await self._ranked(tracked, placement, state)
            own = [status for status in drafters if status.instance == placement.drafter]
            # A drafter that stands by is replaced only by one with a better model.
            if stands_by and all(status.model == drafters[0].model for status in own):
                return
            best = own if keep and own else drafters
            if best and self._can_stand_by(placement.verifier, best[0].instance):
                await self._assign(tracked, placement, verifier, state, best[0])
                return
        if not stands_by:
            await self._dismiss(tracked, placement)

    def withdraw(self, tracked: Tracked, placement: Placement) -> None:
        """Tell the placement's drafter to drop the session, without waiting for its answer."""
        if placement.drafter is not None:
            drafter = DrafterClient.of(self._node, placement.drafter)
            self._node.spawn(drafter.withdraw(tracked.session, placement.assign_seq))

    async def _start(
        self,
        tracked: Tracked,
        placement: Placement,
        verifier: VerifierClient,
        state: SessionState,
        keep: bool,
    ) -> None:
        """Give the session a drafter or, when none will do, have the verifier decode it alone."""
        contract = (await self._placements.opening(tracked)).contract
        drafters = await self._ranked(tracked, placement, state)
        # The present drafter goes first if it is to be kept, and otherwise last.
        drafters.sort(key=lambda status: (status.instance == placement.drafter) != keep)
        reason = _reason_to_self_decode(tracked, placement, state, len(drafters))
        if reason and contract.self_load is not None:
            # The verifier refuses if its load is over the contract's `self_load`.
            with suppress(Conflict):
                tokens = 1 if reason == Alone.FIRST_TOKEN else None
                await verifier.self_decode(tracked.session, tokens, reason)
                if reason != Alone.FIRST_TOKEN:
                    metrics.self_decode_periods.labels(reason).inc()
                if drafters and reason in (Alone.FIRST_TOKEN, Alone.SATURATED):
                    best = drafters[0].instance
                    tracked.wants_standby = self._can_stand_by(placement.verifier, best)
                drafters = []
        if not drafters:
            await self._dismiss(tracked, placement)
            return
        # Once every drafter has failed the session, they are tried again only once in each check.
        all_failed = tracked.drafter_failures >= len(drafters)
        if not all_failed or now() - tracked.changed_at >= self._node.timing.check_s:
            await self._assign(tracked, placement, verifier, state, drafters[0])

    async def _ranked(
        self, tracked: Tracked, placement: Placement, state: SessionState
    ) -> list[Status]:
        if not placement.speculate:
            return []
        opening = await self._placements.opening(tracked)
        placed = self._placements.counts(without=tracked)
        return self._selection.drafters(opening, state.committed, placed)

    def _can_stand_by(self, verifier: str, drafter: str) -> bool:
        return all(self._registry.offers(uri, STANDBY) for uri in (verifier, drafter))

    async def _dismiss(self, tracked: Tracked, placement: Placement) -> None:
        tracked.needs_drafter = tracked.does_not_pay = False
        if placement.drafter is not None:
            await self._placements.update(tracked, placement, drafter=None, drafter_boot=None)
            self.withdraw(tracked, placement)

    async def _assign(
        self,
        tracked: Tracked,
        previous: Placement,
        verifier: VerifierClient,
        state: SessionState,
        drafter: Status,
    ) -> None:
        """Name the drafter in the store, then to the verifier, and then tell the drafter."""
        opening = await self._placements.opening(tracked)
        placement = await self._placements.update(
            tracked,
            previous,
            drafter=drafter.instance,
            drafter_boot=drafter.boot_id,
            assign_seq=previous.assign_seq + 1,
        )
        if previous.drafter != drafter.instance:
            self.withdraw(tracked, previous)
        standby = self._can_stand_by(placement.verifier, drafter.instance)
        trees = self._registry.offers(placement.verifier, DRAFT_TREES)
        trees &= self._registry.offers(drafter.instance, PROPOSES_TREES)
        has_same_file = drafter.tokenizer == opening.contract.tokenizer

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
                # The verifier has `m_cap` and alpha from the log, so a failover keeps them.
                m_init=min(state.m_cap or opening.contract.m_max, opening.contract.m_max),
                alpha_milli=state.alpha_milli,
                assign_seq=placement.assign_seq,
                # A drafter that is told no cost never backs off. One that has asked to, in vain,
                # must go on drafting.
                cost=None if tracked.does_not_pay else position.cost,
                standby=standby or None,
                options=opening.options,
                trees=trees or None,
                vocabulary=None if has_same_file else drafter.vocabulary,
            )

        # If this call fails, the next run must know that the verifier may not have the drafter.
        tracked.needs_drafter = True
        position = await verifier.assign(assignment(state))
        tracked.needs_drafter = False
        self._selection.note_sent(opening, drafter)
        try:
            await self._send_to_drafter(assignment(position), opening.prompt, verifier)
        except Problem as problem:
            facts = about(tracked.session, drafter=drafter.instance)
            log.info("the drafter refused: %r", problem, extra=facts)
            tracked.note_drafter_failure()
            raise Outdated(str(problem)) from problem

    async def _send_to_drafter(
        self, assignment: Assignment, prompt: list[int], verifier: VerifierClient
    ) -> None:
        """Send an assignment, with a long prompt or output by reference through the cache."""
        drafter = DrafterClient.of(self._node, assignment.drafter)

        async def send(prompt: list[int] | str) -> None:
            changes = {"prompt": prompt, "committed_tokens": reference}
            message = assignment.model_copy(update=changes)
            await self._registry.call(drafter.uri, lambda: drafter.assign(message))

        committed = []
        if assignment.committed > self._objects.most_by_value:
            with suppress(Problem):
                output = await verifier.output(assignment.session, 1, wait_s=0)
                committed = output.tokens[: assignment.committed]
        whole = committed and len(committed) == assignment.committed
        async with self._objects.leased_tokens(committed) if whole else nullcontext() as reference:
            await self._objects.send_prompt(prompt, send)


def _reason_to_self_decode(
    tracked: Tracked, placement: Placement, state: SessionState, drafters: int
) -> Alone | None:
    """Return why the verifier should decode without a drafter, or None if it should not.

    A verifier that reports no cost has `limits.back_off` switched off, or is not one of ours.
    """
    reasons = {
        Alone.NOT_REQUESTED: not placement.speculate,
        Alone.SATURATED: state.cost is not None and is_saturated(state.cost),
        Alone.DOES_NOT_PAY: tracked.does_not_pay,
        Alone.NO_DRAFTER: not drafters,
        Alone.DRAFTERS_FAILED: tracked.drafter_failures >= drafters,
        # The target's prefill yields the first token sooner than any drafter could help.
        Alone.FIRST_TOKEN: state.cost is not None and state.round == 0,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
