"""The loop that a drafter runs for one assignment (section 6.2).

In each round the `Planner` picks a source of drafts, the source drafts up to M tokens, and the
`Proposer` gets the verdict. The drafter's text is then extended by the tokens that the verdict says
were committed. The verifier is the only authority on the text. Whenever the drafter finds itself
behind, it reads the missing tokens from the verifier and checks the digest.

When drafting no longer beats the target alone, the verifier self-decodes for a period. With a
`standby` assignment the drafter asks the verifier for that itself, keeps its KV, and waits for its
turn to come again. Such an assignment can come during a period, so the drafter prefills while the
target computes the first token. With a plain assignment it hands the session back to the router, as
it does with either kind if it cannot go on.
"""

import logging

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.rules.session import SELF_DECODING
from sdcp.protocol.wire.digests import extend_digest
from sdcp.protocol.wire.messages import CLOSED, Action, Assignment, Event, SessionState, Verdict
from sdcp.protocol.wire.problems import (
    Conflict,
    NotAssigned,
    Problem,
    SessionClosed,
    StaleBase,
    StaleEpoch,
)
from sdcp.roles.drafter.planner import Planner
from sdcp.roles.drafter.progress import Progress
from sdcp.roles.drafter.proposer import Proposer, until_answered
from sdcp.roles.model_gateway.instance import Instance
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime.node import about

log = logging.getLogger(__name__)

_GOES_ON = (Action.CONTINUE, Action.REDUCE)


class DraftLoop:
    def __init__(
        self, drafter: Instance, assignment: Assignment, progress: Progress, committed: list[int]
    ) -> None:
        self.assignment = assignment
        self.progress = progress
        self._drafter = drafter
        self._node = node = drafter.node
        self._round = assignment.round
        self._verifier = VerifierClient.of(node, assignment.verifier)
        self._planner = Planner(assignment, progress, node.limits.branches)
        self._proposer = Proposer(drafter, assignment, progress, self._verifier)
        self.task = node.spawn(self._run(committed))

    async def _run(self, committed: list[int]) -> None:
        """Draft until the session ends or moves on. On any other failure, hand it back."""
        assignment, new = self.assignment, committed[self.progress.committed :]
        try:
            if new and extend_digest(self.progress.digest, new) == assignment.digest:
                self._adopt(new)
            await self._catch_up(assignment.committed, assignment.digest)
            if assignment.standby:
                await self._draft_with_standby()
            else:
                await self._draft_while_it_pays()
        except (NotAssigned, StaleEpoch, SessionClosed):
            pass
        except Problem as problem:
            log.info("handed back: %r", problem, extra=about(assignment.session))
            self._hand_back(Action.SWITCH)

    async def _draft_while_it_pays(self) -> None:
        while not self._planner.reason_to_back_off():
            if await self._play_round() not in _GOES_ON:
                return
        self._hand_back(Action.SELF_DECODE)

    async def _draft_with_standby(self) -> None:
        if not self._planner.reason_to_back_off() and self.progress.model.room > 0:
            await self.progress.model.prefill()
        await self._wait_for_turn()
        while True:
            if reason := self._planner.reason_to_back_off():
                await self._back_off(reason)
            else:
                try:
                    action = await self._play_round()
                except NotAssigned:
                    # A delayed copy of our own request to back off may have started a period.
                    # If the assignment has really ended, the wait below is refused too.
                    action = Action.SELF_DECODE
                if action in _GOES_ON:
                    continue
                if action != Action.SELF_DECODE:
                    return
            await self._wait_for_turn()

    async def _back_off(self, reason: Alone) -> None:
        session, tokens = self.assignment.session, self._planner.period(reason)
        try:
            await until_answered(
                self._node, lambda _: self._verifier.self_decode(session, tokens, reason)
            )
        except Conflict:  # The verifier's load is over the contract's `self_load`.
            self._planner.may_back_off = False

    async def _wait_for_turn(self) -> None:
        """Wait while the verifier decodes alone, and then catch up with it."""
        session, wait_s = self.assignment.session, self._node.timing.output_wait_s
        while True:
            state = await until_answered(self._node, lambda _: self._verifier.turn(session, wait_s))
            if state.state in CLOSED or state.epoch != self.assignment.epoch:
                raise SessionClosed("the session has ended or moved")
            if state.state != SELF_DECODING:
                break
        self._planner.cost = state.cost
        await self._follow(state)

    async def _follow(self, news: Verdict | SessionState) -> None:
        await self._catch_up(news.committed, news.digest)
        self._round = news.round
        self._planner.follow(news)

    def _hand_back(self, kind: Action) -> None:
        self._drafter.announce(
            Event(
                session=self.assignment.session,
                epoch=self.assignment.epoch,
                kind=kind,
                committed=self.progress.committed,
                digest=self.progress.digest,
            )
        )

    async def _play_round(self) -> Action:
        if self._round >= self.assignment.contract.max_new:  # Every round commits a token.
            raise Conflict("the session has had more rounds than its contract has room for")
        plan = self._planner.plan()
        draft = self._planner.prune(plan, await plan.source.draft(plan))
        try:
            draft, verdict = await self._proposer.propose(draft, self._round + 1)
        except StaleBase as stale:
            if (state := stale.state) is None:
                raise
            await self._follow(state)
            return Action.CONTINUE
        plan.source.record(draft, verdict)
        # The verdict may be a replay that answers an earlier draft for this round, so `accepted`
        # need not count the tokens just sent. Only `emitted` says what was committed.
        self._adopt(verdict.emitted)
        await self._follow(verdict)
        return Action(verdict.action)

    def _adopt(self, tokens: list[int]) -> None:
        if max(tokens, default=0) >= self._drafter.scheduler.info.vocab:
            raise Conflict("the verifier committed a token outside the vocabulary")
        self.progress.extend(tokens)

    async def _catch_up(self, committed: int, digest: bytes) -> None:
        progress, wait_s = self.progress, self._node.timing.output_wait_s
        while (missing := committed - progress.committed) > 0:
            start = progress.committed + 1
            output = await self._verifier.output(self.assignment.session, start, wait_s)
            if not output.tokens:
                break
            self._adopt(output.tokens[:missing])
        if progress.digest != digest:
            raise Conflict("the output does not match the verifier's digest")
