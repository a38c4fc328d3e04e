"""Self-decoding, in which the target works without a drafter.

A round is one token, after those that the target accepts from its own draft head, if it has one.
Rounds that come within `timing.batch_s` share an append, and on an engine that takes decode
requests, one call too.

Self-decoding lasts for a period of a bounded number of tokens. A period is started by a router, by
the drafter, or by the contract's fallback list, which says what to do after several rounds of
rejected drafts. `Alone` names the reason. With `standby`, the drafter stays assigned and takes over
when the period ends. Without it, the session then waits for a router to assign one.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.rules.session import SELF_DECODING, Score
from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.messages import Action, Sampling
from sdcp.protocol.wire.problems import Conflict
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.commit import Committer
from sdcp.roles.verifier.target_sequence import Burst, TargetSequence
from sdcp.runtime.node import now
from sdcp.runtime.ports import NoAnswer
from sdcp.speculation.draft_length import is_saturated, pass_s

_MOST_ROUNDS_IN_AN_APPEND = 32


class _Pass(NamedTuple):
    sampling: Sampling
    scoring: asyncio.Task[list[Score]]


class SelfDecoder:
    def __init__(self, verifier: Instance, committer: Committer, target: TargetSequence) -> None:
        self.reason = Alone.UNKNOWN
        """Why the session self-decodes in its current period."""
        self._verifier = verifier
        self._node = verifier.node
        self._session = committer.session
        self._committer = committer
        self._target = target
        self._task: asyncio.Task[None] | None = None

    def begin_period(self, tokens: int | None, reason: Alone, standby: bool) -> None:
        """Start self-decoding, unless it has begun. With `standby`, the drafter stays assigned."""
        if self._session.phase != SELF_DECODING:
            self._session.begin_self_decoding(self._verifier.load(), tokens)
            self._session.standby = standby
            self.run_period(reason)

    def run_period(self, reason: Alone) -> None:
        """Start the task that decodes, once the session has entered its self-decoding phase."""
        self.reason = reason
        if not self._task or self._task.done():
            self._task = self._node.spawn(self._decode())
        if self._session.standby:
            self._verifier.announce(self._session.event(reason.value))

    def end_standby_period(self) -> None:
        """Return to the standby drafter, or self-decode again if the target is saturated."""
        if (cost := self._verifier.cost()) and is_saturated(cost):
            with suppress(Conflict):  # The load may be over the contract's `self_load`.
                self.begin_period(None, Alone.SATURATED, standby=True)
                return
        # A router may have withdrawn the drafter meanwhile. If so, this makes it assign another.
        self._verifier.announce(self._session.event())
        self._session.resume_drafting()

    async def _decode(self) -> None:
        async with self._target.lock:
            self._verifier.self_decoding += 1
            try:
                await self._decode_period()
            finally:
                self._verifier.self_decoding -= 1

    async def _decode_period(self) -> None:
        """Commit rounds until the period ends. Each call to the model overlaps the last append."""
        session, committer, upcoming = self._session, self._committer, None
        while session.phase == SELF_DECODING and not committer.fenced:
            current, upcoming = upcoming or self._begin_pass([]), None
            try:
                scores = await current.scoring
            except NoAnswer:
                await asyncio.sleep(self._node.timing.check_s / 4)
                continue
            async with committer.lock:
                committer.check_not_fenced()
                if committer.is_current(session.round + 1, current.sampling):
                    records, upcoming = await self._gather_rounds(scores, current.sampling)
                    await committer.append(*records)

    def _begin_pass(self, uncommitted: list[Round]) -> _Pass:
        round_ = self._session.round + len(uncommitted) + 1
        sampling, burst = self._session.sampling(round_), self._burst(round_, uncommitted)
        return _Pass(sampling, self._node.spawn(self._target.decode(round_, sampling, burst)))

    def _burst(self, round_: int, uncommitted: list[Round]) -> Burst:
        """Ask for the rounds of one append, unless an answer's first token or a drafter's next
        round would have to wait for them.
        """
        verifier, rounds = self._verifier, 1
        m = 0 if self.reason == Alone.NOT_REQUESTED else verifier.head_plan().m
        round_s = pass_s(verifier.measured_cost(), m) + m * verifier.scheduler.info.head_s
        if round_ > 1 and round_s and verifier.self_decoding >= verifier.sessions():
            rounds = max(
                1, min(int(self._node.timing.batch_s / round_s), _MOST_ROUNDS_IN_AN_APPEND)
            )
        return Burst(rounds, m, min(rounds * (m + 1), self._session.period_left(uncommitted)))

    async def _gather_rounds(
        self, scores: list[Score], sampling: Sampling
    ) -> tuple[list[Round], _Pass | None]:
        """Return the self-decoded rounds that come in time to share one append, and the pass that
        has begun after them. An answer's first token waits for no other.
        """
        records = list[Round]()
        deadline = now() + (self._node.timing.batch_s if self._session.round else 0)
        while True:
            # The model may build on these tokens before they are durable, because the append either
            # commits them or ends this verifier's ownership of the session.
            self._target.extend(self._add_records(records, scores, sampling))
            if records[-1].verdict.action != Action.SELF_DECODE:
                return records, None
            upcoming, left_s = self._begin_pass(records), deadline - now()
            is_full = len(scores) > 1 or len(records) >= _MOST_ROUNDS_IN_AN_APPEND
            if is_full or left_s <= pass_s(self._verifier.measured_cost(), 0):
                return records, upcoming
            scored, _ = await asyncio.wait([upcoming.scoring], timeout=left_s)
            if not scored or upcoming.scoring.exception():
                return records, upcoming
            scores, sampling = upcoming.scoring.result(), upcoming.sampling

    def _add_records(
        self, records: list[Round], scores: list[Score], sampling: Sampling
    ) -> list[int]:
        """Add the rounds up to the end of the period or a new policy, and return their tokens."""
        session, tokens = self._session, []
        for score in scores:
            records.append(session.self_decoded(score, self._verifier.load(), records))
            verdict = records[-1].verdict
            tokens += verdict.emitted
            if score.head_m:
                self._verifier.head.record(score.accepted, score.head_m, now())
            goes_on = verdict.action == Action.SELF_DECODE
            if not (goes_on and self._committer.is_current(verdict.round + 1, sampling)):
                break
        return tokens
