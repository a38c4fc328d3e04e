"""Finds the session that makes a model fail, so that it ends alone.

A failed batch does not say which request was at fault. So each of its sessions is next tried in a
batch half as large, until the one at fault fails alone. After a few such failures it is refused.

The record is kept by session id, and outlives the session's stay at this instance. A request that
kills the model's process sends its session on a round of failovers, and that too must end.
"""

import math
from dataclasses import dataclass

MAX_TRIES = 4
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class _Suspect:
    batch_limit: int
    failed_at: int
    """The length up to which the failed request would have computed the sequence."""
    tries_alone: int = 0


class Failures:
    def __init__(self) -> None:
        self._suspects: dict[bytes, _Suspect] = {}

    def batch_limit(self, session: bytes, length: int) -> float:
        """The most sessions in a batch that may compute this one up to `length`."""
        suspect = self._suspects.get(session)
        return suspect.batch_limit if suspect and length >= suspect.failed_at else math.inf

    def is_hopeless(self, session: bytes) -> bool:
        suspect = self._suspects.get(session)
        return suspect is not None and suspect.tries_alone >= MAX_TRIES

    def record_failure(self, session: bytes, length: int, batch_size: int) -> None:
        earlier = self._suspects.pop(session, None)
        tries = (earlier.tries_alone if earlier else 0) + (batch_size == 1)
        self._suspects[session] = _Suspect(max(1, batch_size // 2), length, tries)
        if len(self._suspects) > _MOST_REMEMBERED:
            del self._suspects[next(iter(self._suspects))]

    def record_success(self, session: bytes, length: int) -> None:
        # Computing the earlier part of a prompt again does not show that the fault has gone.
        if (suspect := self._suspects.get(session)) and length >= suspect.failed_at:
            del self._suspects[session]
