"""Every transition of a session at its verifier (sections 6.1 and 6.3 to 6.7).

Methods that return a record change nothing. The caller must append the record to the commit
log, and only then pass it to `apply`: so no token is visible before it is durable, and a
successor that applies the same records is in the same state.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from sdcp.protocol.extensions.activity import Rounds, RoundSummary
from sdcp.protocol.rules import escalation
from sdcp.protocol.rules.draws import noise_seed
from sdcp.protocol.rules.escalation import Counters
from sdcp.protocol.stored.records import Failure, Opening, PolicyChange, Record, Round
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.limits import MAX_CONTRACT_ENTRIES
from sdcp.protocol.wire.messages import (
    CLOSED,
    Action,
    Assignment,
    Contract,
    Cost,
    Event,
    Logprobs,
    Output,
    Policy,
    Proposal,
    Rule,
    Sampling,
    SessionState,
    Tally,
    Verdict,
)
from sdcp.protocol.wire.problems import (
    BadContract,
    BadProposal,
    Conflict,
    Limit,
    Malformed,
    NotAssigned,
    Overloaded,
    SessionClosed,
    StaleBase,
    StaleEpoch,
)

MAX_OUTPUT_TOKENS = 4096
MAX_OUTPUT_TOKENS_WITH_LOGPROBS = 256
MAX_POLICIES = 1024
_ALPHA_ROUNDS = 10
_DEFAULT_SAMPLING = Sampling()

# A session's phase is named by the spec's code for the action that leads to it.
ACTIVE = Action.CONTINUE
AWAITING_DRAFTER = Action.SWITCH
SELF_DECODING = Action.SELF_DECODE


def check_prompt(contract: Contract, prompt: Sequence[int], vocab: int) -> None:
    """Refuse a contract or a prompt that is invalid, before any token reaches a model."""
    if contract.rule not in tuple(Rule):
        raise BadContract(f"acceptance rule {contract.rule} is not supported")
    if contract.rule == Rule.SHARED_NOISE:
        noise_seed(contract)
    for name, most in MAX_CONTRACT_ENTRIES.items():
        if len(getattr(contract, name) or ()) > most:
            raise BadContract(f"the contract's {name} has over {most} entries")
    if not prompt:
        raise BadContract("the prompt is empty")
    if max(prompt) >= vocab:
        raise BadContract(f"prompt token {max(prompt)} is outside the vocabulary of {vocab}")


@dataclass(frozen=True, slots=True)
class Score:
    """The result of the target's pass over a draft."""

    accepted: int
    token: int
    """The target's own token, which follows the accepted ones."""
    logprobs: list[Logprobs] | None = None
    cached: int | None = None
    branch_token: int | None = None
    """The last accepted token, if it is a branch's and so not among the proposal's `tokens`."""
    head_tokens: Sequence[int] = ()
    """The accepted tokens, if the draft was made by the target's own head."""
    head_m: int = 0
    """The length of that head's draft."""


class Session:
    def __init__(
        self, session_id: bytes, epoch: int, opening: Opening, records: Iterable[Record] = ()
    ) -> None:
        self.id = session_id
        self.epoch = epoch
        self.opening = opening
        self.contract = opening.contract
        self.output: list[int] = []
        self.digest = prompt_digest(opening.contract, opening.prompt)
        self.round = 0
        self.counters = Counters()
        self.m_cap = self.contract.m_max
        self.phase = AWAITING_DRAFTER if self.contract.max_new else Action.FINISH
        self.drafter: str | None = None
        self.standby = False
        """Whether the drafter stays assigned while the verifier decodes alone, to resume later."""
        self.failure_reason: str | None = None
        self.client_error: str | None = None
        self._stop = frozenset(self.contract.stop)
        self._origins = bytearray()
        self._logprobs: list[Logprobs] = []
        self._assign_seq = -1
        self._policies: list[PolicyChange] = []
        self._verdicts: dict[int, tuple[str, Verdict, int]] = {}
        """The drafter, the verdict and the draft length of each proposal, keyed by its round."""
        self._proposed = self._accepted = self._cached = 0
        self._period_tokens = 0
        self._period_limit: int | None = None
        for record in records:
            self.apply(record)

    @property
    def closed(self) -> bool:
        return self.phase in CLOSED

    @property
    def remaining(self) -> int:
        return self.contract.max_new - len(self.output)

    def sampling(self, round_: int) -> Sampling:
        return self._updated_sampling(round_) or self.contract.sampling or _DEFAULT_SAMPLING

    def _updated_sampling(self, round_: int) -> Sampling | None:
        # The newest policy that has begun wins.
        for policy in reversed(self._policies):
            if policy.from_round <= round_:
                return policy.sampling
        return None

    # Messages

    def state(
        self, busy: bool | None = None, cost: Cost | None = None, kv: str | None = None
    ) -> SessionState:
        return SessionState(
            session=self.id,
            epoch=self.epoch,
            round=self.round,
            committed=len(self.output),
            digest=self.digest,
            state=self.phase,
            m_cap=self.m_cap,
            sampling=self._updated_sampling(self.round + 1),
            busy=busy,
            kv=kv,
            cost=cost,
            standby=self.standby or None,
            alpha_milli=None if self.drafter else self._alpha_milli(),
        )

    def _alpha_milli(self) -> int | None:
        """Return the recent acceptance rate, from which the next drafter starts its estimate."""
        recent = list(islice(reversed(self._verdicts.values()), _ALPHA_ROUNDS))
        accepted = sum(verdict.accepted for _, verdict, _ in recent)
        rejected = sum(verdict.accepted < m for _, verdict, m in recent)
        return 1000 * accepted // (accepted + rejected) if accepted + rejected else None

    def event(self, reason: str | None = None) -> Event:
        return Event(
            session=self.id,
            epoch=self.epoch,
            kind=self.phase,
            committed=len(self.output),
            digest=self.digest,
            reason=reason,
        )

    def tally(self) -> Tally:
        return Tally(
            rounds=self.round, proposed=self._proposed, accepted=self._accepted, cached=self._cached
        )

    def output_from(self, start: int) -> Output:
        start = max(start, 1)
        most = MAX_OUTPUT_TOKENS_WITH_LOGPROBS if self._logprobs else MAX_OUTPUT_TOKENS
        end = start - 1 + most
        final = self.closed and end >= len(self.output)
        return Output(
            session=self.id,
            epoch=self.epoch,
            start=start,
            tokens=self.output[start - 1 : end],
            final=final,
            finish=self.phase if final else None,
            committed=len(self.output),
            digest=self.digest,
            tally=self.tally(),
            reason=self.failure_reason if final else None,
            code=self.client_error if final else None,
            origins=bytes(self._origins[start - 1 : end]),
            logprobs=self._logprobs[start - 1 : end] or None,
        )

    def prompt_output(self, logprobs: list[Logprobs], start: int, failure: str | None) -> Output:
        """Return the prompt's logprobs from `start` on. `failure` says why no more will come."""
        scored = self.opening.prompt[1:]  # Nothing predicts the first token.
        end = min(len(logprobs), start - 1 + MAX_OUTPUT_TOKENS_WITH_LOGPROBS)
        reason = failure if end == len(logprobs) < len(scored) else None
        return Output(
            session=self.id,
            epoch=self.epoch,
            start=start,
            tokens=scored[start - 1 : end],
            logprobs=logprobs[start - 1 : end],
            final=end == len(scored) or reason is not None,
            reason=reason,
        )

    def rounds(self, summaries: list[RoundSummary]) -> Rounds:
        return Rounds(
            epoch=self.epoch,
            state=self.phase,
            round=self.round,
            rounds=summaries,
            reason=self.failure_reason,
        )

    # These transitions are not logged. After a failover, the router makes them again.

    def assign(self, assignment: Assignment) -> None:
        self._check_epoch(assignment.epoch)
        if assignment.contract != self.contract:
            raise BadContract("the contract is not the one that opened the session")
        if not 1 <= assignment.m_init <= self.contract.m_max:
            raise Limit(f"m_init must be from 1 to {self.contract.m_max}")
        self.check_open()
        if assignment.assign_seq is not None:
            if assignment.assign_seq <= self._assign_seq:
                return
            self._assign_seq = assignment.assign_seq
        self.standby = bool(assignment.standby)
        if self.phase == SELF_DECODING and not self.standby:
            return  # The event at the end of the period will ask the router for a drafter again.
        self.drafter, self.m_cap = assignment.drafter, assignment.m_init
        if self.phase != SELF_DECODING:
            self.phase = ACTIVE

    def resume_drafting(self) -> None:
        """Return to the drafter that has stood by during a self-decoding period."""
        self.phase = ACTIVE

    def begin_self_decoding(self, load: int, tokens: int | None = None) -> None:
        """Start to decode without a drafter, for at most `tokens` and the contract's `self_max`."""
        self.check_open()
        if self.phase == SELF_DECODING:
            return
        if not escalation.may_self_decode(self.contract, load):
            raise Conflict(f"the contract does not permit self-decoding at load {load}")
        self.phase, self._period_limit = SELF_DECODING, tokens

    # Checks

    def check_open(self) -> None:
        if self.closed:
            raise SessionClosed("the session has ended")

    def _check_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            raise StaleEpoch(f"the session is in epoch {self.epoch}, not {epoch}")

    def admit(self, proposal: Proposal, sender: str, vocab: int) -> Verdict | None:
        """Check a proposal (section 6.3, steps 1 to 4). Return the verdict of a retry, or None."""
        proposer, verdict, _ = self._verdicts.get(proposal.round, (None, None, 0))
        assigned = sender == self.drafter and (self.phase == ACTIVE or self.closed)
        # A drafter may ask again for its last verdict, even if that verdict unassigned it.
        retries_last = sender == proposer and proposal.round == next(reversed(self._verdicts))
        claims = {proposal.drafter, proposal.status.instance}
        if claims != {sender} or not (assigned or retries_last):
            raise NotAssigned("this drafter is not assigned to the session")
        self._check_epoch(proposal.epoch)
        if sender == proposer:
            return verdict
        self.check_open()
        position = (proposal.round, proposal.base, proposal.base_digest)
        if position != (self.round + 1, len(self.output), self.digest):
            raise StaleBase("the proposal does not extend the committed prefix", self.state())
        branches = proposal.branches or []
        tokens = proposal.tokens + [branch.token for branch in branches]
        if len(tokens) > self.m_cap:
            raise Limit(f"{len(tokens)} tokens proposed, and m_cap is {self.m_cap}")
        if max(tokens) >= vocab:
            raise BadProposal(f"token {max(tokens)} is outside the vocabulary of {vocab}")
        if any(branch.place >= len(proposal.tokens) for branch in branches):
            raise BadProposal("a branch lies past the proposal's last token")
        if self.contract.rule == Rule.SAMPLING and branches:
            raise BadProposal("rule 2 takes no branches")
        if self.contract.rule == Rule.SAMPLING and proposal.q_rows is None:
            raise BadProposal("rule 2 needs q_rows")
        return None

    # Records

    def judge(self, proposal: Proposal, score: Score, load: int, cost: Cost | None = None) -> Round:
        m, accepted = len(proposal.tokens), score.accepted
        path = proposal.tokens[:accepted]
        if score.branch_token is not None:
            path[-1] = score.branch_token
        emitted, finished = self._truncate([*path, score.token])
        low = escalation.is_low(self.contract, accepted, m)
        action, counters = escalation.escalate(self.contract, self.counters, low, load)
        if finished:
            action = Action.FINISH
        m_cap = escalation.next_m_cap(self.contract, self.m_cap, action, low, load)
        verdict = self._verdict(
            emitted, min(accepted, len(emitted)), action, m_cap, counters, load, cost
        )
        return Round(
            verdict=verdict,
            drafter=proposal.drafter,
            m=m,
            logprobs=score.logprobs and score.logprobs[: len(emitted)],
            cached=score.cached,
            **counters._asdict(),
        )

    def period_left(self, earlier: Sequence[Round] = ()) -> int:
        """Return how many more tokens this period may decode, after some uncommitted rounds."""
        pending = earlier[-1].verdict.committed - len(self.output) if earlier else 0
        limits = [
            limit for limit in (self.contract.self_max, self._period_limit) if limit is not None
        ]
        left = [max(1, limit - self._period_tokens) for limit in limits]
        return min([self.remaining, *left]) - pending

    def self_decoded(self, score: Score, load: int, earlier: Sequence[Round] = ()) -> Round:
        """Return a self-decoded round's record. `earlier` are those before it in its append."""
        after, left = earlier[-1].verdict if earlier else None, self.period_left(earlier)
        emitted, stopped = self._truncate([*score.head_tokens, score.token][:left])
        committed = (after.committed if after else len(self.output)) + len(emitted)
        if stopped or committed == self.contract.max_new:
            action = Action.FINISH
        elif len(emitted) == left or not escalation.may_self_decode(self.contract, load):
            action = Action.SWITCH
        else:
            action = Action.SELF_DECODE
        accepted = min(score.accepted, len(emitted))
        verdict = self._verdict(
            emitted, accepted, action, self.m_cap, self.counters, load, after=after
        )
        return Round(
            verdict=verdict,
            m=score.head_m,
            logprobs=score.logprobs and score.logprobs[: len(emitted)],
            cached=score.cached,
            **self.counters._asdict(),
        )

    def change_policy(self, policy: Policy) -> PolicyChange | None:
        """Return the record of a new sampling policy, or None if it repeats the last one."""
        if policy.session != self.id:
            raise Malformed("the policy names another session")
        for last in self._policies[-1:]:
            if (last.from_round, last.sampling) == (policy.from_round, policy.sampling):
                return None
        self.check_open()
        if policy.from_round <= self.round:
            raise StaleBase(f"round {policy.from_round} already has a verdict", self.state())
        if len(self._policies) >= MAX_POLICIES:
            raise Overloaded(f"a session takes at most {MAX_POLICIES} policy changes")
        return PolicyChange(
            epoch=self.epoch, from_round=policy.from_round, sampling=policy.sampling
        )

    def fail(self, reason: str, code: str | None = None) -> Failure | None:
        return None if self.closed else Failure(epoch=self.epoch, reason=reason, code=code)

    def _truncate(self, tokens: list[int]) -> tuple[list[int], bool]:
        tokens = tokens[: self.remaining]
        for index, token in enumerate(tokens):
            if token in self._stop:
                return tokens[: index + 1], True
        return tokens, len(tokens) == self.remaining

    def _verdict(
        self,
        emitted: list[int],
        accepted: int,
        action: Action,
        m_cap: int,
        counters: Counters,
        load: int,
        cost: Cost | None = None,
        after: Verdict | None = None,
    ) -> Verdict:
        round_, committed, digest = self.round, len(self.output), self.digest
        if after:
            round_, committed, digest = after.round, after.committed, after.digest
        return Verdict(
            session=self.id,
            epoch=self.epoch,
            round=round_ + 1,
            accepted=accepted,
            emitted=emitted,
            committed=committed + len(emitted),
            digest=extend_digest(digest, emitted),
            action=action,
            m_cap=m_cap,
            low=counters.c,
            load=load,
            sampling=self._updated_sampling(round_ + 2),
            cost=cost,
        )

    def apply(self, record: Record) -> None:
        match record:
            case PolicyChange():
                self._policies.append(record)
            case Failure():
                self.phase, self.failure_reason = Action.FAIL, record.reason
                self.client_error = record.client_error()
            case Round():
                self._apply_round(record)

    def _apply_round(self, record: Round) -> None:
        verdict = record.verdict
        self.output += verdict.emitted
        self._origins += bytes(record.origins())
        self._logprobs += record.logprobs or []
        self.round, self.digest, self.m_cap = verdict.round, verdict.digest, verdict.m_cap
        self.counters = Counters(record.c, record.g, record.j)
        self._cached += record.cached or 0
        self._proposed += record.m
        self._accepted += verdict.accepted
        if record.drafter is not None:
            self._verdicts[verdict.round] = (record.drafter, verdict, record.m)
        in_period = record.drafter is None and verdict.action == Action.SELF_DECODE
        self._period_tokens = self._period_tokens + len(verdict.emitted) if in_period else 0
        if verdict.action == Action.SWITCH:
            self._period_limit = None
            # If the switch answers a proposal, the fallback list has dismissed its drafter.
            self.standby &= record.drafter is None
        if verdict.action not in (Action.CONTINUE, Action.REDUCE):
            self.phase = Action(verdict.action)
        if verdict.action == Action.FAIL:
            self.failure_reason = "the drafts kept being rejected, and the fallback list ran out"
