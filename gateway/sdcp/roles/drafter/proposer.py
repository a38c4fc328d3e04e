"""Builds the proposal for a draft, publishes its q rows, and sends it until there is a verdict.

A proposal that must be sent again always has the same tokens. Sampling anew, or dropping a token
for its value, would bias the output under rule 2.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sdcp.protocol.wire.messages import Assignment, Branch, Proposal, Rule, Verdict
from sdcp.protocol.wire.problems import Limit, Problem, QUnavailable
from sdcp.protocol.wire.q_rows import SPARSE_MEDIA_TYPE, QRows
from sdcp.roles.drafter.progress import Progress
from sdcp.roles.drafter.sources.source import Draft
from sdcp.roles.model_gateway.instance import Instance
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, backoff, now
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import SparseRows

T = TypeVar("T")

# Only routers and front ends use these fields of a status, so the verifier is spared decoding them.
_LEFT_OUT_OF_PROPOSALS = dict.fromkeys(["features", "vocabulary", "name"])
_REPUBLISH_TRIES = 3


@dataclass(frozen=True, slots=True)
class Proposer:
    drafter: Instance
    assignment: Assignment
    progress: Progress
    verifier: VerifierClient

    async def propose(self, draft: Draft, round_: int) -> tuple[Draft, Verdict]:
        """Return the draft that was judged, and its verdict.

        A draft that is over m_cap is cut to one token. Lost q rows are published again.
        """
        q, tries_left = None, _REPUBLISH_TRIES
        if self.assignment.contract.rule == Rule.SAMPLING:
            rows = draft.q or SparseRows.one_hot(draft.tokens)  # Unsampled tokens have q = 1.
            q = QRows(self.drafter.scheduler.info.vocab, rows.lengths, rows.ids, rows.probs)
        while True:
            try:
                return draft, await self._publish_and_send(draft, q, round_)
            except QUnavailable:
                if not (tries_left := tries_left - 1):
                    raise
            except Limit:
                if len(draft.chain) + len(draft.branches) == 1:
                    raise
                draft, q = Draft(draft.chain[:1]), q and q.head(1)

    async def _publish_and_send(self, draft: Draft, q: QRows | None, round_: int) -> Verdict:
        drafter, progress, started = self.drafter, self.progress, now()
        lease = drafter.objects.leased(q.to_sparse(), SPARSE_MEDIA_TYPE) if q else nullcontext()
        async with lease as q_rows:
            proposal = Proposal(
                session=self.assignment.session,
                epoch=self.assignment.epoch,
                round=round_,
                drafter=drafter.node.uri,
                base=progress.committed,
                base_digest=progress.digest,
                tokens=draft.tokens,
                branches=[Branch(place=b.place, token=b.token) for b in draft.branches] or None,
                q_rows=q_rows,
                draft_kv=progress.model.reference(),
                status=drafter.status().model_copy(update=_LEFT_OUT_OF_PROPOSALS),
            )
            verdict = await until_answered(drafter.node, partial(self.verifier.propose, proposal))
        seconds, rows = now() - started, len(draft.chain) + len(draft.branches)
        metrics.stage.labels("propose").observe(seconds)
        progress.measurements.record_round_trip(verdict.cost, seconds, rows)
        return verdict


async def until_answered(node: Node, send: Callable[[float], Awaitable[T]]) -> T:
    """Repeat a call to the verifier. `send` is given the seconds to add to its time-out."""
    timing = node.timing
    deadline = now() + timing.abandon_s
    pauses = backoff()
    # The verifier holds each retry of a proposal until its round ends. Each retry waits longer
    # than the last, so that few of them pile up behind a slow pass.
    waits = backoff(timing.call_timeout_s, timing.model_timeout_s)
    wait_s = 0.0
    while True:
        try:
            return await send(wait_s)
        except Problem as problem:
            if not problem.transient or now() > deadline:
                raise
            if isinstance(problem, NoAnswer):
                wait_s = next(waits)
        await asyncio.sleep(next(pauses))
