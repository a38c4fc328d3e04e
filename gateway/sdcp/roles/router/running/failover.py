"""The router keeps each session open at a living verifier, moving it if need be (section 6.9).

A session belongs to one verifier in each epoch. The session's commit log has a fence, which names
the epoch and its owner, and the store accepts an append only while the fence names the writer.

A failover has three steps. The router finds another verifier that can serve the session and that
answers. In one transaction it raises the epoch, and names that verifier in both the fence and the
placement. Then it opens the session there, and the new verifier replays the log. Every token that
was ever released is in the log, so the answer goes on where it stopped. The reconciler then finds
the session without a drafter, and assigns one.

The router fails a session over when its verifier has restarted or has withdrawn its status, or
when the verifier's status has expired and it does not answer a request for a new one. A call that
merely times out moves nothing, because on a busy host that happens to sound verifiers, and each
move adds a prefill to the load. Only if the session's calls keep failing for twice `timing.stall_s`
does it move although its verifier is up.

A verifier may be full when a session resumes, or because two routers gave out its last place. The
session then takes a free place at another, which is not counted as a failover, or else it waits.

A wrong suspicion costs a prefill and nothing else. The old verifier may still be running, but after
the fence its appends fail, and it releases no token that it has not appended. If the router dies
between the steps, the next check by any router finds that the verifier in the placement does not
hold the session, and sends the open.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire.messages import Resume, SessionOpen, SessionState, Status, StatusRole
from sdcp.protocol.wire.problems import (
    BadContract,
    NotFound,
    Overloaded,
    Problem,
    StaleEpoch,
    Unavailable,
)
from sdcp.roles.cache_client.objects import Objects
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.instances.selection import Needs, Selection, load
from sdcp.roles.router.placements import Outdated, Placements, Tracked
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, about, now

log = logging.getLogger(__name__)


@dataclass
class Failover:
    _node: Node
    _registry: Registry
    _selection: Selection
    _placements: Placements
    _objects: Objects
    _asking: dict[str, asyncio.Task[Status | None]] = field(default_factory=dict)

    async def ensure_open(self, tracked: Tracked, new: bool) -> tuple[Placement, SessionState]:
        """Open a session unless it is open, and return its placement and its state there."""
        placement, failed = tracked.placement, None
        if not (reason := await self._why_lost(placement)):
            try:
                state = None if new else await self._check(tracked, placement)
                return placement, state or await self._open(tracked, placement)
            except Problem as problem:
                if not problem.transient or isinstance(problem, Outdated):
                    raise
                if not (reason := await self._why_lost(placement)):
                    if isinstance(problem, Overloaded):
                        return await self._open_where_there_is_room(tracked, placement)
                    if now() - tracked.reached_at <= 2 * self._node.timing.stall_s:
                        raise
                    reason = f"its verifier did not take it: {problem}"
                failed = placement.verifier
        if moved := await self._fence(tracked, placement, but_not=failed):
            facts = about(tracked.session, epoch=moved.epoch, verifier=moved.verifier)
            log.warning("failed over", extra=facts | {"reason": reason})
            metrics.failovers.inc()
            return moved, await self._open(tracked, moved)
        # A verifier that is shutting down has withdrawn its status, but still works. With no
        # successor, it may as well finish its own sessions.
        if failed is None and (state := await self._check(tracked, placement)):
            return placement, state
        obstacle = self._selection.why_no_verifier(await self._needs(tracked, placement))
        detail = f": {obstacle}" if isinstance(obstacle, BadContract) else ""
        raise Unavailable(f"no verifier can take the session{detail}")

    async def _open_where_there_is_room(
        self, tracked: Tracked, full: Placement
    ) -> tuple[Placement, SessionState]:
        tracked.reached_at = now()
        if moved := await self._fence(tracked, full, but_not=full.verifier, needs_room=True):
            return moved, await self._open(tracked, moved)
        raise Unavailable("the session waits for a place at its verifier")

    async def _why_lost(self, placement: Placement) -> str | None:
        """Return why a verifier is lost, or None if it is up. Its sessions share one call."""
        uri, boot_id = placement.verifier, placement.verifier_boot
        if self._registry.may_be_alive(uri, boot_id):
            return None
        if uri not in self._asking:
            self._asking[uri] = self._node.spawn(self._ask_for_status(uri))
        status = await asyncio.shield(self._asking[uri])
        if self._registry.may_be_alive(uri, boot_id):
            return None
        if status is None:
            return "its verifier does not answer"
        return f"its verifier has {'withdrawn' if status.boot_id == boot_id else 'restarted'}"

    async def _ask_for_status(self, uri: str) -> Status | None:
        try:
            status = await VerifierClient.of(self._node, uri).status()
        except Problem:
            return None
        finally:
            del self._asking[uri]
        if status.instance == uri and status.role == StatusRole.VERIFIER:
            self._registry.report(status)
        return status

    async def _check(self, tracked: Tracked, placement: Placement) -> SessionState | None:
        """Return the session's state, or None if its verifier does not hold it in this epoch."""
        ask = partial(VerifierClient.of(self._node, placement.verifier).state, tracked.session)
        with suppress(NotFound, StaleEpoch):
            # The registry asks a second time before it counts the verifier as dead.
            state = await self._registry.call(placement.verifier, ask)
            return state if state.epoch == placement.epoch else None
        return None

    async def _needs(self, tracked: Tracked, placement: Placement) -> Needs:
        # A verifier that knows only the spec may take over any log that has no packed records.
        if not (tracked.is_packed or self._selection.all_read_packed_logs()):
            tracked.is_packed = await self._placements.logs.is_packed(tracked.session)
        opening = await self._placements.opening(tracked)
        return Needs(opening, placement.identity, placement.speculate, tracked.is_packed)

    async def _fence(
        self, tracked: Tracked, old: Placement, but_not: str | None, needs_room: bool = False
    ) -> Placement | None:
        """Give the next epoch to the best verifier that answers. Return None if there is none."""
        needs = await self._needs(tracked, old)
        placed = self._placements.counts(without=tracked)
        suitable = self._selection.successors(needs, placed)
        # An answer can still be fetched after its model has been replaced or removed.
        needs_model = needs.opening.options.prompt_logprobs
        if not (suitable or needs_model) and await self._placements.logs.has_ended(tracked.session):
            suitable = self._selection.readers(placed)
        for status in suitable:
            if status.instance == but_not or (needs_room and load(status, placed) >= 100):
                continue
            changes: dict[str, Any] = {
                "epoch": old.epoch + 1,
                "verifier": status.instance,
                "verifier_boot": status.boot_id,
                "identity": old.identity or status.identity,
            }
            try:
                # A router that can reach no verifier must not take sessions from those that work.
                await self._check(tracked, old.model_copy(update=changes))
            except Unavailable:
                continue
            # This one transaction writes both the placement and the log's fence.
            placement = await self._placements.update(tracked, old, **changes)
            self._selection.note_sent(needs.opening, status)
            return placement
        return None

    async def _open(self, tracked: Tracked, placement: Placement) -> SessionState:
        opening = await self._placements.opening(tracked)
        resume = await self._resume(tracked) if placement.epoch > 1 else None

        async def send(prompt: list[int] | str) -> SessionState:
            message = SessionOpen(
                session=tracked.session,
                epoch=placement.epoch,
                contract=opening.contract,
                prompt=prompt,
                options=opening.options,
                commit_log=self._placements.logs.reference(tracked.session),
                resume=resume,
            )
            verifier = VerifierClient.of(self._node, placement.verifier)
            return await self._registry.call(verifier.uri, partial(verifier.open, message))

        return await self._objects.send_prompt(opening.prompt, send)

    async def _resume(self, tracked: Tracked) -> Resume:
        logs = self._placements.logs
        if (history := await logs.read(tracked.session)) is None:
            raise Outdated("the session's commit log is gone")
        session = history.replay(tracked.session)
        return Resume(
            round=session.round,
            committed=len(session.output),
            digest=session.digest,
            # The spec wants a URI of the tokens here. We give the log's, because the verifier reads
            # the log anyway, and a failover should not depend on a cache.
            committed_tokens=logs.reference(tracked.session),
            target_kv=tracked.kv,
        )
