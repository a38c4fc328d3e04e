"""Admission and preemption: which sequences hold KV memory.

A sequence is `waiting` until the KV pool has room for it, and then `running`. API keys take turns,
and each key's sequences go oldest first. A long prompt that does not fit lets much shorter ones
pass, but only until they add up to its own length, so it does not starve.

When the running sequences have outgrown the pool, one is preempted: its KV is freed, and computed
again when it is readmitted. Otherwise sessions would evict each other at every step.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Collection
from itertools import count
from operator import attrgetter

from sdcp.roles.scheduling.health import ModelHealth
from sdcp.roles.scheduling.round_robin import Turns
from sdcp.roles.scheduling.sequence import TokenSequence
from sdcp.runtime.node import now

# A running sequence is counted this much longer than it is, for its draft and its last page.
_SLACK_TOKENS = 32
# A sequence is admitted only with this much room to grow, or it would soon be preempted.
_GROWTH_TOKENS = 64

_Callback = Callable[[TokenSequence], None]


class Admission:
    def __init__(self, health: ModelHealth, idle_s: float) -> None:
        self.running: dict[TokenSequence, None] = {}  # The dictionary serves as an ordered set.
        self.waiting: list[TokenSequence] = []  # The oldest sequence comes first.
        self.may_admit = False
        """Whether room may have opened for a waiting sequence since the last call of `fit`."""
        self._health = health
        self._idle_s = idle_s
        self._turns = Turns()
        self._arrivals = count(1)

    def enqueue(self, sequence: TokenSequence) -> None:
        if sequence not in self.waiting:
            sequence.arrival = sequence.arrival or next(self._arrivals)
            sequence.hash_pages(self._health.info.page_tokens)
            insort(self.waiting, sequence, key=attrgetter("arrival"))
            self.may_admit = True

    def remove(self, sequence: TokenSequence) -> bool:
        """Forget the sequence, and return whether it was running."""
        if was_running := sequence in self.running:
            del self.running[sequence]
            self.may_admit |= bool(self.waiting)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        return was_running

    def pool_is_outgrown(self) -> bool:
        return len(self.running) > 1 and not self._fits(self.running)

    def fit(self, on_preempted: _Callback, on_admitted: _Callback) -> None:
        """Preempt until the running sequences fit in the KV pool, and admit those that then do."""
        while self.pool_is_outgrown():
            self._preempt(self._idle() or self._newest_of_busiest_key(), on_preempted)
        blocked: TokenSequence | None = None  # This is the first sequence that had no room.
        most_tokens = math.inf
        for sequence in self._turns.order(self.waiting):
            tokens = len(sequence.tokens)
            if blocked and tokens > min(most_tokens, len(blocked.tokens) - blocked.overtaken_by):
                continue
            if not self._make_room(sequence, on_preempted):
                # Halving also bounds how many sequences this loop tries in vain.
                blocked, most_tokens = blocked or sequence, tokens // 2
                continue
            if blocked:
                blocked.overtaken_by += tokens
            sequence.overtaken_by = 0
            self._turns.take(sequence)
            self.waiting.remove(sequence)
            self.running[sequence] = None
            on_admitted(sequence)
        self.may_admit = False

    def _make_room(self, sequence: TokenSequence, on_preempted: _Callback) -> bool:
        while self.running and not self._fits([*self.running, sequence], _GROWTH_TOKENS):
            if not (idle := self._idle()):
                return False
            self._preempt(idle, on_preempted)
        return True

    def _preempt(self, sequence: TokenSequence, on_preempted: _Callback) -> None:
        del self.running[sequence]
        on_preempted(sequence)
        if sequence.step:
            insort(self.waiting, sequence, key=attrgetter("arrival"))

    def _idle(self) -> TokenSequence | None:
        before = now() - self._idle_s
        return next((s for s in self.running if not s.step and s.last_used_at < before), None)

    def _newest_of_busiest_key(self) -> TokenSequence:
        """Pick a sequence to preempt. Taking a key's newest lets the oldest always finish."""
        counts = Counter(sequence.owner for sequence in self.running)
        return max(self.running, key=lambda sequence: (counts[sequence.owner], sequence.arrival))

    def _fits(self, sequences: Collection[TokenSequence], extra_tokens: int = 0) -> bool:
        pool = self._health.info
        if 0 < pool.max_sessions < len(sequences):
            return False
        tokens: float = extra_tokens + sum(len(s.tokens) for s in sequences)
        tokens += len(sequences) * (_SLACK_TOKENS + pool.session_tokens)
        if pool.window_share:
            forgotten = sum(max(0, len(s.tokens) - pool.window_tokens) for s in sequences)
            tokens -= pool.window_share * forgotten
        if tokens <= pool.pool_tokens:
            return True
        # Only a pool that looks full is worth the time that it takes to count shared pages once.
        hashes = [digest for sequence in sequences for digest in sequence.page_hashes]
        shared = pool.page_tokens * (len(hashes) - len(set(hashes)))
        return tokens - (1 - pool.window_share) * shared <= pool.pool_tokens
