"""A session's speculative rounds, each of which turns a proposal into a verdict (section 6.3).

The verifier checks that the proposal comes from the assigned drafter and extends the committed
tokens, and fetches the q rows if the rule needs them. One target pass then scores the draft, which
gives the number of accepted tokens and one token of the target's own. These become a record, with
the verdict in it, which is committed. A drafter that missed a verdict sends its proposal again, and
gets the logged verdict without a second pass.
"""

import asyncio

from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.messages import Proposal, Rule, Verdict
from sdcp.protocol.wire.problems import Overloaded
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.commit import Committer
from sdcp.roles.verifier.target_sequence import TargetSequence
from sdcp.runtime import metrics

MAX_WAITING_PROPOSALS = 16


class SpeculativeRounds:
    def __init__(self, verifier: Instance, committer: Committer, target: TargetSequence) -> None:
        self.is_fetching_q = False
        self._verifier = verifier
        self._session = committer.session
        self._committer = committer
        self._target = target
        self._proposals = 0

    async def verify(self, proposal: Proposal, sender: str) -> Verdict:
        if replay := self._admit(proposal, sender):
            return replay
        if self._proposals >= MAX_WAITING_PROPOSALS:
            raise Overloaded("too many proposals are waiting for this session")
        self._proposals += 1
        # A drafter that hangs up must not interrupt an append, so the round has its own task.
        return await asyncio.shield(self._verifier.node.spawn(self._round(proposal, sender)))

    def _admit(self, proposal: Proposal, sender: str) -> Verdict | None:
        self._committer.check_not_fenced()
        return self._session.admit(proposal, sender, self._verifier.scheduler.info.vocab)

    async def _round(self, proposal: Proposal, sender: str) -> Verdict:
        try:
            async with self._target.lock:
                # A retry of the same proposal may have been judged while this one waited.
                if replay := self._admit(proposal, sender):
                    return replay
                q = await self._fetch_q(proposal)
                while not (record := await self._try_round(proposal, q)):
                    pass
                self._target.extend(record.verdict.emitted)
                return record.verdict
        finally:
            self._proposals -= 1

    async def _fetch_q(self, proposal: Proposal) -> QRows | None:
        """Fetch the q rows before any draw: dropping a round after one could bias the output."""
        if self._session.contract.rule != Rule.SAMPLING or proposal.q_rows is None:
            return None
        vocab = self._verifier.scheduler.info.vocab
        self.is_fetching_q = True
        try:
            with metrics.stage.labels("fetch_q").time():
                q = await self._verifier.objects.fetch_q(proposal.q_rows, vocab)
        finally:
            self.is_fetching_q = False
        q.check(proposal.tokens, vocab)
        return q

    async def _try_round(self, proposal: Proposal, q: QRows | None) -> Round | None:
        """Score the draft and commit. Return None if a policy changed during the pass."""
        session, round_ = self._session, proposal.round
        sampling = session.sampling(round_)
        # Tokens past `max_new` are cut off, so that the pass stays within the context.
        draft = proposal.tokens[: session.remaining]
        q = q and q.head(len(draft))
        with metrics.stage.labels("score").time():
            score = await self._target.score(round_, sampling, draft, q, proposal.branches or ())

        def judge() -> Round | None:
            if not self._committer.is_current(round_, sampling):
                return None
            return session.judge(proposal, score, self._verifier.load(), self._verifier.cost())

        with metrics.stage.labels("commit").time():
            record = await self._committer.commit(judge)
        if record and score.branch_token is not None and record.verdict.accepted == score.accepted:
            metrics.branch_tokens.inc()
        return record
