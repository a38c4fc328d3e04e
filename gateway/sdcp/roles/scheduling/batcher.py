"""Batch building: which steps go in the model's next batch, and when that batch should leave.

A batch holds at most `limits.batch_tokens` tokens. Decoding sequences go first. Prompts go in
chunks of `limits.prefill_chunk`, and API keys take turns. While any session decodes, a batch takes
about one chunk, and prompts get only the share of the time that `prefill_share` gives them.

Unlike in vLLM, a sequence is not always ready: between two steps its session is away, committing
tokens and getting the next draft. A small pass costs as much as a larger one, so a batch waits
briefly for the sessions that usually come straight back. Once the ready sequences fill a pass
there is nothing to wait for, and that batch is built and sent while the last still runs.
"""

import math
from dataclasses import dataclass, field

from sdcp.protocol.wire.messages import M_LIMIT
from sdcp.roles.scheduling.batch import Batch
from sdcp.roles.scheduling.failures import Failures
from sdcp.roles.scheduling.health import NOT_ANSWERING, ModelHealth
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp.roles.scheduling.prefill_share import PrefillShare
from sdcp.roles.scheduling.round_robin import Turns
from sdcp.roles.scheduling.sequence import Step, TokenSequence
from sdcp.runtime.node import now
from sdcp.runtime.ports import NoAnswer
from sdcp.runtime.tuning import Limits

# A batch waits this share of a small pass for sessions that are on their way back.
_WAIT_SHARE = 0.7
# Decoding leaves this share of a batch to a prompt that is waiting, so that no prompt starves.
_PREFILL_ROOM = 0.25


@dataclass
class Batcher:
    limits: Limits
    health: ModelHealth
    times: PassTimes
    prefill_share: PrefillShare
    failures: Failures
    ready: dict[TokenSequence, None] = field(default_factory=dict)
    """The running sequences that have a step for the next batch, as an ordered set."""
    _turns: Turns = field(default_factory=Turns)
    _expected_back: dict[TokenSequence, None] = field(default_factory=dict)
    _to_release: list[TokenSequence] = field(default_factory=list)

    @property
    def chunk_tokens(self) -> int:
        """The size of a prefill chunk. On a GPU, a chunk fills a pass by default."""
        if self.limits.prefill_chunk or self.health.info.device == "cpu":
            return self.limits.cpu_chunk
        return max(self.limits.cpu_chunk, self.health.info.batch_tokens - M_LIMIT)

    @property
    def wait_s(self) -> float:
        """The longest that a batch waits for the sessions of the last one to come back."""
        return _WAIT_SHARE * self.times.floor_s

    # The queue

    def replace_step(self, sequence: TokenSequence, step: Step) -> None:
        self._end_step(sequence, None)
        sequence.step = step
        away_s = now() - sequence.last_used_at if sequence.arrival else 0
        sequence.returns_quickly = away_s <= self.wait_s
        self._expected_back.pop(sequence, None)

    def queue(self, sequence: TokenSequence, step: Step) -> None:
        """Queue the sequence's step for the next batch, or end a prefill with nothing left."""
        if not step.request and (sequence.num_pending <= step.leave or sequence.goes_whole):
            self._end_step(sequence, None)
        else:
            self.ready[sequence] = None

    def evict(self, sequence: TokenSequence) -> None:
        """Leave the sequence out of batches, and have the next one free its KV."""
        self.ready.pop(sequence, None)
        self._expected_back.pop(sequence, None)
        sequence.lose_kv()
        self._to_release.append(sequence)

    def on_ended(self, batch: Batch) -> None:
        for member in batch.members:
            member.sequence.in_flight = False
        if batch.answered is None:
            self._to_release += batch.releases
        else:
            self._expected_back = {s: None for s in batch.answered if s.returns_quickly}

    # When a batch leaves

    def has_work(self) -> bool:
        return bool((self._to_release and self.health.healthy) or self._runnable())

    def should_wait(self) -> bool:
        """Return whether it pays to wait for sessions that were in the last batch."""
        runnable = self._runnable() if self._expected_back else []
        return bool(runnable) and not self._fills_a_pass(runnable)

    def decoding_fills_a_pass(self) -> bool:
        decoding = [s for s in self.ready if not (s.is_prefilling or s.scores_prompt)]
        return self._fills_a_pass(decoding)

    def _fills_a_pass(self, sequences: list[TokenSequence]) -> bool:
        """Return whether these steps are so many that adding rows would slow their pass."""
        rows = sum(s.num_pending + s.step.draft_tokens for s in sequences if s.step)
        # Once arithmetic takes twice as long as reading the weights, a second pass costs no more.
        arithmetic_bound = rows * self.times.row_s >= 2 * self.times.floor_s > 0
        return arithmetic_bound or (rows > 0 and rows >= self._batch_tokens())

    def _runnable(self) -> list[TokenSequence]:
        prompts_pause = self.prefill_share.is_used_up
        return [s for s in self.ready if not (prompts_pause and s.is_in_prompt)]

    # What a batch holds

    def build(self, in_flight: list[Batch]) -> Batch | None:
        """Take the next batch out of the ready sequences. Return None if it would be empty."""
        for sequence in [s for s in self.ready if not s.step or s.step.reply.cancelled()]:
            self._end_step(sequence, None)
        if not self.health.healthy:
            for sequence in list(self.ready):
                self._end_step(sequence, NoAnswer(NOT_ANSWERING))
            return None

        # Two batches in flight may arrive in either order, so no sequence is ever in both.
        batch = Batch([sequence for sequence in self._to_release if not sequence.in_flight])
        self._to_release = [sequence for sequence in self._to_release if sequence.in_flight]
        self._fill(batch, sum(earlier.prefill_tokens for earlier in in_flight))
        return batch if batch.members or batch.releases else None

    def _fill(self, batch: Batch, prefill_in_flight: int) -> None:
        budget, chunk, runnable = self._batch_tokens(), self.chunk_tokens, self._runnable()
        prompts = self._turns.order(s for s in runnable if s.is_in_prompt)
        # These may fit only in an empty batch: a whole prompt, a suspect of a failure, and a step
        # that scores a prompt, which cannot be cut to the room that decoding leaves.
        limit = self.failures.batch_limit
        first = [s for s in runnable if s.goes_whole or limit(s, chunk) < math.inf]
        first += [sequence for sequence in prompts[:1] if sequence.scores_prompt]
        for sequence in first:
            self._add(batch, sequence, budget, chunk)
        decode_budget = budget - int(_PREFILL_ROOM * budget) if prompts else budget
        for sequence in [sequence for sequence in runnable if not sequence.is_in_prompt]:
            self._add(batch, sequence, decode_budget, chunk)
        most = chunk if prompts and self.prefill_share.guards_a_stream() else budget
        for sequence in prompts:
            if batch.prefill_tokens + prefill_in_flight >= most:
                break
            self._add(batch, sequence, budget, chunk)
        # The other prompts got only what the first left over, and so keep their place.
        if prompts and prompts[0].in_flight:
            self._turns.take(prompts[0])

    def _batch_tokens(self) -> int:
        """Return a batch's budget, which by default fits at least a chunk and the longest draft."""
        least = self.chunk_tokens + M_LIMIT
        return self.limits.batch_tokens or max(self.health.info.batch_tokens, least)

    def _add(self, batch: Batch, sequence: TokenSequence, budget: int, chunk: int) -> None:
        if sequence not in self.ready:
            return
        try:
            if batch.add(sequence, budget, chunk, self.failures.batch_limit(sequence, chunk)):
                sequence.in_flight = True
                del self.ready[sequence]
        except Exception as error:  # A bug in one session's request must not stop the loop.
            self._end_step(sequence, error)

    def _end_step(self, sequence: TokenSequence, error: Exception | None) -> None:
        self.ready.pop(sequence, None)
        sequence.end_step(error)
