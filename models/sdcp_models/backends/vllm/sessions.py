"""Keeps one living vLLM request for each session, and steps vLLM until a call is answered.

Between calls a request stays in vLLM's scheduler with its blocks and its recurrent state, and is
not scheduled. It is in one of two states:

- *Decoding*: vLLM has computed all of the text but the token that we sampled last. If the next
  call adds just that token, its draft goes in as vLLM's own would. So the step computes M + 1
  tokens, vLLM takes the rejected ones back, and nothing depends on the text's length.
- *Paused*: the request has streaming input, and waits for the next chunk of its prompt.

Any other call, such as a repeated one, ends the request and opens another, which starts from
vLLM's prefix cache. So does a session whose request had to make room for others.

One call may take several steps. vLLM holds state for only K drafted tokens, so a longer draft is
judged K + 1 tokens at a time, for as long as they are accepted. A draft that comes with a prefill
is judged likewise, with its first token in the prefill's last step.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count

from sdcp_models.backends.vllm.internals import Core, Scheduled
from sdcp_models.backends.vllm.judging import Order
from sdcp_models.backends.vllm.messages import Answer, Ask
from sdcp_models.interface.messages import ACCEPT_ALL, Refusal, VerifyReply


@dataclass(eq=False, slots=True)
class _Session:
    text: list[int] = field(default_factory=list)
    request: str | None = None
    is_paused: bool = False
    """Whether the request is paused, or will be once its chunk is computed."""


@dataclass(eq=False, slots=True)
class _Job:
    """An ask's progress through the steps."""

    ask: Ask
    session: _Session
    first_row: int
    """The position of the token whose logits judge the draft's first token."""
    judged: int = 0
    lost: int = 0
    verdict: VerifyReply | Refusal | None = None
    head_draft: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def guesses_left(self) -> list[int]:
        return self.ask.rows.guesses[self.judged :] if self.ask.rows else []

    def record(self, order: Order, verdict: VerifyReply | Refusal) -> None:
        """Add the verdict on the rows of one step to those of the steps before it."""
        assert order.rows is not None
        earlier = self.verdict
        if isinstance(verdict, Refusal):
            # The text may end at the tokens so far, so a later error is left for the next round.
            is_scoring = order.rows.rule == ACCEPT_ALL
            self.verdict, self.is_done = verdict if is_scoring else earlier or verdict, True
            return
        self.is_done = verdict.accepted < order.computed_rows
        if not self.is_done:
            width = len(verdict.logprob_ids) // (verdict.accepted + 1)
            kept = slice(width * verdict.accepted)
            ids, values = verdict.logprob_ids[kept], verdict.logprob_values[kept]
            verdict = VerifyReply(verdict.accepted - 1, order.rows.guesses[-1], ids, values)
        self.session.text += [*order.rows.guesses[: verdict.accepted], verdict.token]
        if isinstance(earlier, VerifyReply):
            verdict.accepted += self.judged
            verdict.logprob_ids[:0] = earlier.logprob_ids
            verdict.logprob_values[:0] = earlier.logprob_values
        self.verdict, self.judged = verdict, verdict.accepted + 1


class Sessions:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._sessions: dict[str, _Session] = {}
        self._open: OrderedDict[str, _Session] = OrderedDict()
        """The sessions that have a request, by its name, with the least recently used first."""
        self._names = map(str, count())

    def release(self, names: Sequence[str]) -> None:
        for name in names:
            if session := self._sessions.pop(name, None):
                self._close(session)

    def run(self, asks: Sequence[Ask], head_tokens: int) -> list[Answer]:
        jobs = pending = list(map(self._begin, asks))
        while pending := [job for job in pending if not job.is_done]:
            self._step(pending, head_tokens)
        return [Answer(job.verdict, job.head_draft, job.lost) for job in jobs]

    def _begin(self, ask: Ask) -> _Job:
        """Bring the session's text up to date, and go on with its request if that fits."""
        session = self._sessions.setdefault(ask.session, _Session())
        text, request = session.text, session.request
        assert ask.keep <= len(text), "the engine keeps tokens that it never sent"
        is_next_round = ask.keep == len(text) - 1 and ask.tokens == text[-1:]
        text[ask.keep :] = ask.tokens
        job = _Job(ask, session, len(text) - 1)
        if request is None:
            return job
        self._open.move_to_end(request)
        computed = self._core.computed(request)
        # Pages that the engine has found past the request's end are in vLLM's prefix cache.
        is_unbroken = computed <= min(ask.keep, job.first_row) and ask.known <= computed + 1
        if is_unbroken and session.is_paused:
            self._feed(job, computed)
        elif is_unbroken and is_next_round:
            job.is_done = ask.rows is None
        else:
            self._close(session)
        return job

    def _feed(self, job: _Job, computed: int) -> None:
        """Give vLLM the text after `computed` tokens, in a new request if the session has none."""
        ask, session = job.ask, job.session
        tokens, pauses = session.text[computed:], True
        if ask.rows is None:
            # A head's KV depends on the next token, so the chunk's last one is held back, and
            # `_order` emits it as if it had been sampled.
            tokens.pop()
        elif ask.rows.rule == ACCEPT_ALL:
            tokens += job.guesses_left  # None is rejected, so they can all be part of the prefill.
        else:
            pauses = False
        if not tokens:
            job.is_done = True
            return
        is_new, session.is_paused = session.request is None, pauses
        session.request = name = session.request or next(self._names)
        self._open[name] = session
        # vLLM shares blocks within a salt, so each cache scope gets its own.
        owner = (None, ask.session) if ask.scope is None else (ask.scope,)
        salt = sha256(ascii(owner).encode()).hexdigest()
        self._core.add(name, tokens, salt, pauses, job.first_row + job.judged)
        if is_new:
            job.lost = max(0, ask.known - self._core.cached(name))
            if ask.most_lost is not None and job.lost > ask.most_lost:
                job.is_done = True
                self._close(session)

    def _step(self, jobs: list[_Job], head_tokens: int) -> None:
        core = self._core
        for job in jobs:
            if job.session.request is None and self._has_place(jobs):
                self._feed(job, 0)
        asked = {
            job.session.request: job for job in jobs if job.session.request and not job.is_done
        }
        if not asked:
            return
        drafts = {name: job.guesses_left[: core.draft_tokens] for name, job in asked.items()}
        scheduled, preempted = core.schedule(drafts, reversed(self._open), head_tokens)
        orders = {name: _order(asked[name], own) for name, own in scheduled.items()}
        for name, (verdict, emitted, head_draft) in core.execute(orders).items():
            job, order = asked[name], orders[name]
            job.head_draft = head_draft
            if verdict:
                job.record(order, verdict)
            elif emitted:
                job.is_done = True
            if job.is_done and not core.is_waiting_for_us(name, job.session.is_paused):
                self._close(job.session)
        for name in preempted:
            self._close(self._open[name])
        if not (scheduled or preempted or self._evict(jobs)):
            # Requests that wait for their next chunk are holding each other's blocks.
            holders = [name for name in asked if core.computed(name)]
            if not holders:
                raise RuntimeError("vLLM cannot schedule a request in an empty pool")
            self._close(self._open[holders[-1]])

    def _has_place(self, jobs: list[_Job]) -> bool:
        return len(self._open) < self._core.max_sessions or self._evict(jobs)

    def _evict(self, jobs: list[_Job]) -> bool:
        """End the least recently used request that is not needed now, if there is one."""
        needed = {job.session for job in jobs}
        idle = next((session for session in self._open.values() if session not in needed), None)
        if idle:
            self._close(idle)
        return idle is not None

    def _close(self, session: _Session) -> None:
        if session.request is not None:
            self._core.abort(session.request)
            del self._open[session.request]
            session.request = None


def _order(job: _Job, scheduled: Scheduled) -> Order:
    rows, wanted = job.ask.rows, scheduled.end - job.first_row - job.judged
    if rows is None or wanted <= 0:
        return Order([], None, 0, job.session.text[-1], scheduled.is_mid_prefill)
    part = rows.part(job.judged, job.judged + wanted)
    return Order(scheduled.drafts, part, wanted, None, scheduled.is_mid_prefill)
