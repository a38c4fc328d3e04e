"""Decides which sequences hold KV memory.

A sequence is `waiting` until the KV pool has room for it, and then `running`. API keys take turns,
and each key's sequences go oldest first. A long prompt that does not fit lets much shorter ones
pass, but only until they add up to its own length, so it does not starve.

When the running sequences have outgrown the pool, one is preempted: its KV is freed, and computed
again when it is readmitted. Otherwise sessions would evict each other at every step.
"""

import math
from collections import Counter
from collections.abc import Collection

from sdcp.roles.scheduling.sequence import TokenSequence
from sdcp_models.interface.messages import InfoReply

# A running sequence is counted this much longer than it is, for its draft and its last page.
_SLACK_TOKENS = 32
# A sequence is admitted only with this much room to grow, or it would soon be preempted.
_GROWTH_TOKENS = 64


def have_outgrown(running: Collection[TokenSequence], pool: InfoReply) -> bool:
    return len(running) > 1 and not _fit(running, pool)


def has_room(running: Collection[TokenSequence], sequence: TokenSequence, pool: InfoReply) -> bool:
    return not running or _fit([*running, sequence], pool, _GROWTH_TOKENS)


def to_preempt(running: Collection[TokenSequence]) -> TokenSequence:
    """The newest sequence of the key that has the most. So the oldest of all can always finish."""
    counts = Counter(sequence.owner for sequence in running)
    return max(running, key=lambda sequence: (counts[sequence.owner], sequence.arrival))


class Overtaking:
    """Who may still be admitted during one walk along the waiting sequences."""

    def __init__(self) -> None:
        self._blocked: TokenSequence | None = None
        self._most_tokens = math.inf

    def allows(self, sequence: TokenSequence) -> bool:
        first = self._blocked
        left = len(first.tokens) - first.overtaken_by if first else math.inf
        return len(sequence.tokens) <= min(left, self._most_tokens)

    def on_no_room(self, sequence: TokenSequence) -> None:
        self._blocked = self._blocked or sequence
        # Halving also bounds how many sequences a walk tries in vain.
        self._most_tokens = len(sequence.tokens) // 2

    def on_admitted(self, sequence: TokenSequence) -> None:
        sequence.overtaken_by = 0
        if self._blocked:
            self._blocked.overtaken_by += len(sequence.tokens)


def _fit(sequences: Collection[TokenSequence], pool: InfoReply, extra_tokens: int = 0) -> bool:
    tokens = extra_tokens + sum(len(s.tokens) + _SLACK_TOKENS for s in sequences)
    if tokens <= pool.pool_tokens:
        return True
    # Only a pool that looks full is worth the time that it takes to count shared pages once.
    hashes = [digest for sequence in sequences for digest in sequence.page_hashes]
    return tokens - pool.page_tokens * (len(hashes) - len(set(hashes))) <= pool.pool_tokens
