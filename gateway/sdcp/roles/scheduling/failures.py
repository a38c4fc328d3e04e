"""The search for the session that makes a model fail, so that no other session ends with it.

A failed batch does not say which request was at fault. So each of its sessions is next tried in a
batch half as large, until the one at fault fails alone. After a few such failures it is refused.

The record is kept by session id, and outlives the session's stay at this instance. A request that
kills the model's process sends its session on a round of failovers, and that too must end.
"""

import math
from dataclasses import dataclass

from cachetools import FIFOCache

from sdcp.protocol.wire.problems import Problem
from sdcp.roles.scheduling.sequence import DECODE_TOKENS, TokenSequence

MAX_TRIES = 4


class ModelRefused(Problem):
    """The model cannot run a session's request, and trying again will not help."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The error code of the model's refusal, which is set only if the client is at fault."""


@dataclass(slots=True)
class _Suspect:
    batch_limit: int
    failed_at: int
    """The length up to which the failed request would have computed the sequence."""
    tries_alone: int = 0


class Failures:
    def __init__(self) -> None:
        self._suspects: FIFOCache[bytes, _Suspect] = FIFOCache(4096)

    def batch_limit(self, sequence: TokenSequence, chunk: int) -> float:
        """Return the most sessions that may share a batch with the sequence's next request."""
        if sequence.session not in self._suspects:
            return math.inf
        suspect = self._suspects[sequence.session]
        chunk_end = sequence.num_computed + max(chunk, DECODE_TOKENS)
        end = len(sequence.tokens) if sequence.goes_whole else chunk_end
        return suspect.batch_limit if end >= suspect.failed_at else math.inf

    def refusal(self, session: bytes) -> ModelRefused | None:
        """Return the error that ends a session once it has failed alone too often."""
        if session not in self._suspects or self._suspects[session].tries_alone < MAX_TRIES:
            return None
        return ModelRefused(
            f"this request made it fail {MAX_TRIES} times; its server's log says why"
        )

    def record_failure(self, session: bytes, length: int, batch_size: int) -> None:
        earlier = self._suspects.pop(session, None)
        tries = (earlier.tries_alone if earlier else 0) + (batch_size == 1)
        self._suspects[session] = _Suspect(max(1, batch_size // 2), length, tries)

    def record_success(self, session: bytes, length: int) -> None:
        # Computing the earlier part of a prompt again does not show that the fault has gone.
        if session in self._suspects and length >= self._suspects[session].failed_at:
            del self._suspects[session]
