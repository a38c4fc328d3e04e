"""Keeps a session open at a living verifier (section 6.9).

A wrong suspicion is safe: the fence, not the failure detector, decides who may commit.
"""

import logging
from contextlib import suppress

from sdcp import metrics
from sdcp.ports import NoAnswer
from sdcp.protocol.messages import Resume, SessionOpen, SessionState
from sdcp.protocol.problems import NotFound, Problem, StaleEpoch, Unavailable
from sdcp.protocol.session import Session
from sdcp.roles.caching.objects import Objects
from sdcp.roles.node import Node, about
from sdcp.roles.router.placements import Outdated, Placement, Placements, Tracked
from sdcp.roles.router.registry import Registry
from sdcp.roles.rpc.peers import VerifierClient

log = logging.getLogger(__name__)


class Failover:
    def __init__(
        self, node: Node, registry: Registry, placements: Placements, objects: Objects
    ) -> None:
        self._node = node
        self._registry = registry
        self._placements = placements
        self._logs = placements.logs
        self._objects = objects

    def verifier(self, uri: str) -> VerifierClient:
        return VerifierClient(self._node.transport, uri, self._node.timing.call_timeout_s)

    async def reach(
        self, tracked: Tracked, new: bool
    ) -> tuple[Placement, VerifierClient, SessionState]:
        placement, state = tracked.placement, None
        refused = None
        if self._registry.is_alive(placement.verifier, placement.verifier_boot):
            try:
                state = None if new else await self._state(tracked, placement)
                state = state or await self._open(tracked, placement)
            except Problem as problem:
                if not problem.transient or isinstance(problem, Outdated):
                    raise
                refused = placement.verifier
        if state is None and (moved := await self._fence(tracked, placement, refused)):
            placement, state = moved, await self._open(tracked, moved)
        if state is None and refused is None:
            # With no successor, a draining verifier had better finish its own sessions.
            state = await self._state(tracked, placement)
        if state is None:
            raise Unavailable("no verifier can take the session")
        return placement, self.verifier(placement.verifier), state

    async def _state(self, tracked: Tracked, placement: Placement) -> SessionState | None:
        """None if the verifier answers, but does not hold the session in this epoch."""
        try:
            with suppress(NotFound, StaleEpoch):
                state = await self.verifier(placement.verifier).state(tracked.session)
                return state if state.epoch == placement.epoch else None
        except NoAnswer:
            self._registry.suspect(placement.verifier)
            raise
        return None

    async def _fence(
        self, tracked: Tracked, old: Placement, refused: str | None
    ) -> Placement | None:
        opening = await self._placements.opening(tracked)
        length = len(opening.prompt) + opening.contract.max_new
        placed = self._placements.counts(without=tracked)
        for status in self._registry.verifiers(opening, length, placed):
            if status.instance == refused:
                continue
            changes = {
                "epoch": old.epoch + 1,
                "verifier": status.instance,
                "verifier_boot": status.boot_id,
            }
            try:
                # A router that can reach no verifier must not take sessions from those that work.
                await self._state(tracked, old.model_copy(update=changes))
            except Unavailable:
                continue
            placement = await self._placements.update(tracked, old, **changes)
            self._registry.affinity.note(opening, status)
            facts = about(tracked.session, epoch=placement.epoch, verifier=placement.verifier)
            log.warning("failed over", extra=facts)
            metrics.failovers.inc()
            return placement
        return None

    async def _open(self, tracked: Tracked, placement: Placement) -> SessionState:
        opening = await self._placements.opening(tracked)
        resume = await self._resume(tracked) if placement.epoch > 1 else None

        async def send(prompt: list[int] | str) -> SessionState:
            return await self.verifier(placement.verifier).open(
                SessionOpen(
                    session=tracked.session,
                    epoch=placement.epoch,
                    contract=opening.contract,
                    prompt=prompt,
                    options=opening.options,
                    commit_log=self._logs.reference(tracked.session),
                    resume=resume,
                )
            )

        return await self._objects.send_prompt(opening.prompt, send)

    async def _resume(self, tracked: Tracked) -> Resume:
        if (history := await self._logs.read(tracked.session)) is None:
            raise Outdated("the session's commit log is gone")
        session = Session(tracked.session, history.fence.epoch, history.opening, history.records)
        return Resume(
            round=session.round,
            committed=len(session.output),
            digest=session.digest,
            # The verifier must read the log anyway, and a failover should wait for no cache.
            committed_tokens=self._logs.reference(tracked.session),
            target_kv=tracked.kv,
        )
