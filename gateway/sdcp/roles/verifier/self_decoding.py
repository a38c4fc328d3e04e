"""Self-decoding, in which the target works without a draft and each token is a round.

Rounds that come within `timing.batch_s` share an append. Self-decoding lasts for a period of a
bounded number of tokens. A period is started by a router, by the drafter, or by the contract's
fallback list, which says what to do after several rounds of rejected drafts. `Alone` names the
reason. With `standby`, the drafter stays assigned and takes over when the period ends. Without it,
the session then waits for a router to assign one.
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
from sdcp.roles.verifier.target_sequence import TargetSequence
from sdcp.runtime.node import now
from sdcp.runtime.ports import NoAnswer
from sdcp.speculation.draft_length import is_saturated, pass_s

_MOST_ROUNDS_IN_AN_APPEND = 32


class _Pass(NamedTuple):
    sampling: Sampling
    scoring: asyncio.Task[Score]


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
        """Decode a token a round. The pass for each token overlaps the last token's append."""
        session, committer, upcoming = self._session, self._committer, None
        async with self._target.lock:
            while session.phase == SELF_DECODING and not committer.fenced:
                current, upcoming = upcoming or self._begin_pass(session.round + 1), None
                try:
                    score = await current.scoring
                except NoAnswer:
                    await asyncio.sleep(self._node.timing.check_s / 4)
                    continue
                async with committer.lock:
                    committer.check_not_fenced()
                    if committer.is_current(session.round + 1, current.sampling):
                        records, upcoming = await self._gather_rounds(score)
                        await committer.append(*records)

    def _begin_pass(self, round_: int) -> _Pass:
        sampling = self._session.sampling(round_)
        return _Pass(sampling, self._node.spawn(self._target.score(round_, sampling)))

    async def _gather_rounds(self, score: Score) -> tuple[list[Round], _Pass | None]:
        """Return the self-decoded rounds that come in time to share one append, and the pass that
        has begun after them. An answer's first token waits for no other.
        """
        session, records = self._session, list[Round]()
        deadline = now() + (self._node.timing.batch_s if session.round else 0)
        while True:
            records.append(session.self_decoded(score, self._verifier.load(), records))
            verdict = records[-1].verdict
            # The model may build on this token before it is durable, because the append either
            # commits it or ends this verifier's ownership of the session.
            self._target.extend(verdict.emitted)
            if verdict.action != Action.SELF_DECODE:
                return records, None
            upcoming, left_s = self._begin_pass(verdict.round + 1), deadline - now()
            is_full = len(records) == _MOST_ROUNDS_IN_AN_APPEND
            if is_full or left_s <= pass_s(self._verifier.measured_cost(), 0):
                return records, upcoming
            scored, _ = await asyncio.wait([upcoming.scoring], timeout=left_s)
            if not scored or upcoming.scoring.exception():
                return records, upcoming
            score = upcoming.scoring.result()
