"""The scheduler: decides which sessions a model runs next, and who may hold KV memory.

Each drafter and verifier has one. It lives in the gateway, so it serves any engine and runs in the
simulation. The engine only executes the batches that it is sent.

A session asks for a step: one verify or draft request, after whatever prefill that needs. The
loop in `_run` then does what vLLM's does: schedule a batch, run it, and post-process the replies.

Admission. A sequence is `waiting` until the KV pool has room for it, and then `running`.
`admission` has the rules, and says which sequence is preempted when the pool is outgrown.

Batching. A batch holds at most `limits.batch_tokens` tokens. Decoding sequences go first. Prompts
go in chunks of `limits.prefill_chunk`, and API keys take turns. While any session decodes, a batch
takes about one chunk, and prompts get only the share of the time that `prefill_share` gives them.

Timing. Unlike in vLLM, a sequence is not always ready: between two steps its session is away,
committing tokens and getting the next draft. A small pass costs as much as a larger one, so a
batch waits briefly for the sessions that usually come straight back. Once the ready sequences fill
a pass there is nothing to wait for, and that batch is built and sent while the last still runs.

Failure. When a batch fails, `health` checks the model. If the model is sound, the batch's sequences
are tried again, and `failures` narrows down the one at fault. If not, their steps fail with
NoAnswer, the instance withdraws its status, and routers move its sessions.
"""

import asyncio
import logging
import math
from bisect import insort
from collections.abc import Sequence
from itertools import count
from operator import attrgetter
from typing import Any, Protocol

from sdcp.protocol.wire.messages import M_LIMIT
from sdcp.protocol.wire.problems import Problem, SessionClosed
from sdcp.roles.scheduling import admission
from sdcp.roles.scheduling.batch import Batch
from sdcp.roles.scheduling.failures import MAX_TRIES, Failures
from sdcp.roles.scheduling.health import ModelHealth, expect
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp.roles.scheduling.prefill_share import PrefillShare
from sdcp.roles.scheduling.sequence import DECODE_TOKENS, Step, TokenSequence
from sdcp.roles.scheduling.transfers import Transfers
from sdcp.roles.scheduling.turns import Turns
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, Signal, now
from sdcp.runtime.ports import Model, NoAnswer
from sdcp_models.interface.messages import (
    Done,
    DraftReply,
    DraftRequest,
    ExtendRequest,
    InfoReply,
    Miss,
    PassRequest,
    Refusal,
    ReleaseRequest,
    Reply,
    Request,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 2
# A batch waits this share of a small pass for sessions that are on their way back.
_WAIT_SHARE = 0.7
# Decoding leaves this share of a batch to a prompt that is waiting, so that no prompt starves.
_PREFILL_ROOM = 0.25

_arrival = attrgetter("arrival")


class ModelRefused(Problem):
    """The model cannot run this session's request, and trying again will not help."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The code of the model's `Refusal`, which only a fault of the client has."""


class PrefixCache(Protocol):
    """KV pages kept outside the model, by the cache gateways. It is like vLLM's KV connector."""

    def worth_fetching(self, sequence: TokenSequence) -> bool: ...

    async def fetch(self, sequence: TokenSequence) -> None:
        """Load as much of the sequence's prefix into the model as the caches have."""

    def on_computed(self, sequence: TokenSequence, keep: int, reused: int, end: int) -> None:
        """A request added the tokens from `keep` to `end`, and found `reused` in the pool."""


class Scheduler:
    def __init__(self, node: Node, model: Model) -> None:
        self.health = ModelHealth(node, model)
        self.times = PassTimes()
        # The dictionaries serve as ordered sets.
        self.running: dict[TokenSequence, None] = {}
        self.waiting: list[TokenSequence] = []  # oldest first
        self._changed = Signal()
        self.transfers = Transfers(self.health, self._changed.notify)
        self.prefill_share = PrefillShare(self._changed.notify)
        self._admission_turns, self._prefill_turns = Turns(), Turns()
        self._node = node
        self._failures = Failures()
        self._arrivals = count(1)
        self._ready: dict[TokenSequence, None] = {}  # running, and with a step for the next batch
        self._expected_back: dict[TokenSequence, None] = {}
        self._to_release: list[TokenSequence] = []
        self._in_flight = 0  # batches
        self._prefill_in_flight = 0
        self._last_batch_ended_at = 0.0
        self._pool_changed = False  # whether a waiting sequence may now fit

    def __len__(self) -> int:
        return len(self._ready) + len(self.waiting)

    @property
    def info(self) -> InfoReply:
        return self.health.info

    @property
    def on_cpu(self) -> bool:
        return self.info.device == "cpu"

    @property
    def chunk_tokens(self) -> int:
        """A GPU is far from busy with a CPU's chunk, so by default its chunks fill a pass."""
        limits = self._node.limits
        if limits.prefill_chunk or self.on_cpu:
            return limits.cpu_chunk
        return max(limits.cpu_chunk, self.info.batch_tokens - M_LIMIT)

    def start(self, cache: PrefixCache) -> None:
        self._cache = cache
        # The loop never returns. `every` only starts it again if a bug makes it raise.
        self._node.every(self._node.timing.check_s, self._run)

    # What sessions ask for

    def submit(self, sequence: TokenSequence, step: Step) -> asyncio.Future[Any]:
        """Ask for a step. It replaces an unfinished prefill, as a drafter's first draft may."""
        if sequence.released:
            raise SessionClosed("the session has ended")
        if self._failures.is_hopeless(sequence.session):
            raise _hopeless()
        if not self.health.healthy:
            raise NoAnswer("the model is not answering")
        self._end_step(sequence, None)
        sequence.step = step
        away_s = now() - sequence.last_used_at if sequence.arrival else 0
        sequence.returns_quickly = away_s <= _WAIT_SHARE * self.times.floor_s
        sequence.arrival = sequence.arrival or next(self._arrivals)
        self._expected_back.pop(sequence, None)
        if sequence in self.running:
            self._make_ready(sequence)
        elif sequence not in self.waiting:
            sequence.hash_pages(self.info.page_tokens)
            insort(self.waiting, sequence, key=_arrival)
            self._pool_changed = True
        self._changed.notify()
        return step.reply

    def release(self, sequence: TokenSequence) -> None:
        sequence.released = True
        self._end_step(sequence, SessionClosed("the session has ended"))
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._changed.notify()

    # The loop

    async def _run(self) -> None:
        while True:
            await self._changed.wait_for(self._has_work, self._node.timing.check_s)
            await asyncio.sleep(0)  # lets sessions that were woken together all submit
            if not self._in_flight:
                self._fit_pool()
                await self._changed.wait_for(self._should_go, _WAIT_SHARE * self.times.floor_s)
                if self._pool_changed:
                    self._fit_pool()
            elif not self._can_send_ahead():
                continue
            if self.transfers:
                await self.transfers.run()
            elif batch := self._schedule():
                self._in_flight += 1
                self._prefill_in_flight += batch.prefill_tokens
                self._node.spawn(self._execute(batch))

    def _has_work(self) -> bool:
        if self._in_flight:
            return self._can_send_ahead()
        can_release = self._to_release and self.health.healthy
        return bool(self.transfers or can_release or self._pool_changed or self._runnable())

    def _runnable(self) -> list[TokenSequence]:
        prompts_pause = self.prefill_share.is_used_up and self._anyone_decodes()
        return [s for s in self._ready if not (prompts_pause and s.is_in_prompt)]

    def _anyone_decodes(self) -> bool:
        """A session counts between its steps too, when it is away at its drafter or verifier."""
        return not all(sequence.is_in_prompt for sequence in self.running)

    def _should_go(self) -> bool:
        """False while it pays to wait for sessions that were in the last batch."""
        if self.transfers or not (self._expected_back and (runnable := self._runnable())):
            return True
        return self._fills_a_pass(runnable)

    def _can_send_ahead(self) -> bool:
        """Page transfers, admission and preemption all need the model to be between batches."""
        if self._in_flight >= _MAX_IN_FLIGHT or self.transfers or self._pool_changed:
            return False
        decoding = [s for s in self._ready if not (s.is_prefilling or s.scores_prompt)]
        return self._fills_a_pass(decoding) and not self._outgrew_pool()

    def _fills_a_pass(self, sequences: list[TokenSequence]) -> bool:
        """Whether more rows would no longer come for free with the one read of the weights."""
        rows = sum(s.num_pending + s.step.draft_tokens for s in sequences if s.step)
        # At twice the time of that read, splitting the rows over two passes costs nothing more.
        arithmetic_bound = rows * self.times.row_s >= 2 * self.times.floor_s > 0
        return arithmetic_bound or (rows > 0 and rows >= self._batch_tokens())

    # Admission and preemption

    def _fit_pool(self) -> None:
        """Preempt until the running sequences fit in the KV pool, and admit those that then do."""
        while self._outgrew_pool():
            self._preempt(self._idle_sequence() or admission.to_preempt(self.running))
        overtaking = admission.Overtaking()
        for sequence in filter(overtaking.allows, self._admission_turns.order(self.waiting)):
            if self._make_room(sequence):
                overtaking.on_admitted(sequence)
                self._admission_turns.take(sequence)
                self.waiting.remove(sequence)
                self.running[sequence] = None
                self._make_ready(sequence)
            else:
                overtaking.on_no_room(sequence)
        self._pool_changed = False

    def _make_room(self, sequence: TokenSequence) -> bool:
        while not admission.has_room(self.running, sequence, self.info):
            if not (idle := self._idle_sequence()):
                return False
            self._preempt(idle)
        return True

    def _outgrew_pool(self) -> bool:
        return bool(self.running) and admission.have_outgrown(self.running, self.info)

    def _idle_sequence(self) -> TokenSequence | None:
        before = now() - self._node.timing.stall_s
        return next((s for s in self.running if not s.step and s.last_used_at < before), None)

    def _preempt(self, sequence: TokenSequence) -> None:
        self._evict(sequence)
        if sequence.step:
            insort(self.waiting, sequence, key=_arrival)

    def _evict(self, sequence: TokenSequence) -> None:
        for group in (self.running, self._ready, self._expected_back):
            group.pop(sequence, None)
        sequence.lose_kv()
        self._to_release.append(sequence)
        self._pool_changed = self._pool_changed or bool(self.waiting)

    def _make_ready(self, sequence: TokenSequence) -> None:
        """Queue the sequence for the next batch, after a search of the caches if it has no KV."""
        if not (step := sequence.step) or sequence.in_flight:
            return
        sequence.last_used_at = now()
        lacks_kv = not (sequence.num_computed or sequence.fetch or sequence.goes_whole)
        if lacks_kv and self._cache.worth_fetching(sequence):
            sequence.fetch = self._node.spawn(self._cache.fetch(sequence))
            sequence.fetch.add_done_callback(lambda _: self._after_fetch(sequence))
        if sequence.fetch and not sequence.fetch.done():
            return
        if step.request is None and (sequence.num_pending <= step.leave or sequence.goes_whole):
            self._end_step(sequence, None)
        else:
            self._ready[sequence] = None

    def _after_fetch(self, sequence: TokenSequence) -> None:
        if sequence in self.running:
            self._make_ready(sequence)
            self._changed.notify()

    # Batching

    def _batch_tokens(self) -> int:
        """Unless it is set, a batch has room for at least a chunk and the longest draft."""
        least = self.chunk_tokens + M_LIMIT
        return self._node.limits.batch_tokens or max(self.info.batch_tokens, least)

    def _schedule(self) -> Batch | None:
        for sequence in [s for s in self._ready if not s.step or s.step.reply.cancelled()]:
            self._end_step(sequence, None)
        if not self.health.healthy:
            for sequence in list(self._ready):
                self._end_step(sequence, NoAnswer("the model is not answering"))
            return None

        # Two batches in flight may arrive in either order, so no sequence is ever in both.
        batch = Batch([sequence for sequence in self._to_release if not sequence.in_flight])
        self._to_release = [sequence for sequence in self._to_release if sequence.in_flight]
        self._fill(batch, self._runnable())
        return batch if batch.members or batch.releases else None

    def _fill(self, batch: Batch, runnable: list[TokenSequence]) -> None:
        budget = self._batch_tokens()
        prompts = self._prefill_turns.order(s for s in runnable if s.is_in_prompt)
        # A step that scores a prompt cannot be cut to the room that decoding leaves.
        scoring = [sequence for sequence in prompts[:1] if sequence.scores_prompt]
        for sequence in [*filter(self._must_go_first, runnable), *scoring]:
            self._add(batch, sequence, budget - batch.tokens)
        decode_budget = budget - int(_PREFILL_ROOM * budget) if prompts else budget
        for sequence in [sequence for sequence in runnable if not sequence.is_in_prompt]:
            self._add(batch, sequence, decode_budget - batch.tokens)
        most = self.chunk_tokens if prompts and self._anyone_decodes() else budget
        for sequence in prompts:
            if batch.prefill_tokens + self._prefill_in_flight >= most:
                break
            self._add(batch, sequence, budget - batch.tokens)
        # The other prompts got only what the first left over, and so keep their place.
        if prompts and prompts[0].in_flight:
            self._prefill_turns.take(prompts[0])

    def _must_go_first(self, sequence: TokenSequence) -> bool:
        """A suspect of a failure, or a whole prompt, may fit only in a batch that is empty."""
        return sequence.goes_whole or self._batch_limit(sequence) < math.inf

    def _batch_limit(self, sequence: TokenSequence) -> float:
        chunk = max(self.chunk_tokens, DECODE_TOKENS)
        reach = len(sequence.tokens) if sequence.goes_whole else sequence.num_computed + chunk
        return self._failures.batch_limit(sequence.session, reach)

    def _add(self, batch: Batch, sequence: TokenSequence, room: int) -> None:
        if sequence not in self._ready:
            return
        try:
            added = batch.add(sequence, room, self.chunk_tokens, self._batch_limit(sequence))
        except Exception as error:  # a bug in one session's request must not stop the loop
            self._end_step(sequence, error)
        else:
            if added:
                sequence.in_flight = True
                del self._ready[sequence]

    # Running a batch

    async def _execute(self, batch: Batch) -> None:
        requests: list[Request] = [ReleaseRequest(sequence.name) for sequence in batch.releases]
        requests += [member.request for member in batch.members]
        started, runs_alone = now(), self._in_flight == 1
        try:
            replies = await self.health.run(requests, self.times.expected_s(batch.tokens))
            if batch.prefill_tokens and self._anyone_decodes():
                seconds = now() - max(started, self._last_batch_ended_at)
                self.prefill_share.charge(seconds * batch.prefill_tokens / batch.tokens)
            self._postprocess(batch, replies[len(batch.releases) :])
            # The time of a batch that waited behind another is not the time of its pass.
            if runs_alone:
                self._record_time(batch, replies, now() - started)
        except Exception as error:
            await self._handle_failure(batch, error)
        finally:
            self._last_batch_ended_at = now()
            self._in_flight -= 1
            self._prefill_in_flight -= batch.prefill_tokens
            for member in batch.members:
                member.sequence.in_flight = False
                if member.sequence in self.running:
                    self._make_ready(member.sequence)
            self._changed.notify()

    def _postprocess(self, batch: Batch, replies: Sequence[Reply]) -> None:
        finished_at = now()
        self._expected_back.clear()
        for member, reply in zip(batch.members, replies, strict=True):
            sequence, step, request = member
            sequence.last_used_at = finished_at
            if sequence.released:
                continue
            if isinstance(reply, Miss):
                step.misses += 1
                sequence.lose_kv()
                continue
            if isinstance(reply, Refusal):
                self._end_step(sequence, ModelRefused(reply.error, reply.code))
                continue
            if isinstance(reply, Unprepared):
                self._end_step(sequence, reply)
                continue
            result = expect(_REPLY_TO[type(request)], reply)
            self._failures.record_success(sequence.session, member.end)
            sequence.num_cached += result.reused
            sequence.mark_computed(member.end)
            self._cache.on_computed(sequence, request.keep, result.reused, member.end)
            # The session may have given up this step, and added tokens, while the batch ran.
            if isinstance(result, Done) or step.reply.done():
                continue
            if member.end == len(sequence.tokens):
                sequence.draft_in_kv = _draft_in_kv(request, result)
            self._end_step(sequence, result)
            if sequence.returns_quickly:
                self._expected_back[sequence] = None

    def _record_time(self, batch: Batch, replies: Sequence[Reply], seconds: float) -> None:
        results = [reply for reply in replies if isinstance(reply, Done | VerifyReply | DraftReply)]
        rows = batch.tokens - sum(result.reused for result in results)
        if rows > 0 and len(results) == len(replies):
            self.times.record(rows, seconds)
            metrics.pass_rows.observe(rows)

    async def _handle_failure(self, batch: Batch, error: Exception) -> None:
        if isinstance(error, NoAnswer):
            log.warning("a batch of %d sessions failed: %s", len(batch.members), error)
        else:
            log.error("a batch's replies could not be applied", exc_info=error)
        model_is_sound = await self.health.check(after_failed_pass=True)
        self._to_release += batch.releases
        for member in batch.members:
            session = member.sequence.session
            self._failures.record_failure(session, member.end, len(batch.members))
            if self._failures.is_hopeless(session):
                self._end_step(member.sequence, _hopeless())
            elif not model_is_sound:
                self._end_step(member.sequence, NoAnswer(str(error)))

    def _end_step(self, sequence: TokenSequence, outcome: Reply | Exception | None) -> None:
        step, sequence.step = sequence.step, None
        self._ready.pop(sequence, None)
        if step is None or step.reply.done():
            return
        if isinstance(outcome, Exception):
            step.reply.set_exception(outcome)
        else:
            step.reply.set_result(outcome)


_REPLY_TO: dict[type, type[Done | VerifyReply | DraftReply]] = {
    ExtendRequest: Done,
    VerifyRequest: VerifyReply,
    DraftRequest: DraftReply,
}


def _draft_in_kv(request: PassRequest, reply: VerifyReply | DraftReply) -> list[int]:
    """A draft model never runs its own last token, while the target keeps all that it accepted."""
    if isinstance(reply, DraftReply):
        return reply.tokens[:-1]
    return reply.accepted_of(request) if isinstance(request, VerifyRequest) else []


def _hopeless() -> ModelRefused:
    return ModelRefused(f"this request made it fail {MAX_TRIES} times; its server's log says why")
