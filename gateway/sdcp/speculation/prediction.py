"""Follows an answer through the text that its caller expects, across the edits that it makes.

While the answer's tokens are the prediction's, the place moves on by one. At the first that is not,
the place becomes wherever the prediction has the longest match with the end of the answer. Code
repeats itself, so among equal matches the nearest after the last sure place wins.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

_SURE_MATCH = 4  # A match of fewer tokens than this is often chance.
_LONGEST_MATCH = 32
# Callers send a prediction when they expect most of it, so it starts with a good record.
_FIRST_RUN = 18
# A longer record would keep the drafts long for too many rounds once they start to fail.
_LONGEST_RUN = 128
_LONGEST_EDIT = 64  # After this many tokens, the answer may never return to the prediction.


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.array(tokens, np.int64)
        self._appeared = np.zeros(len(tokens), bool)
        self._recent: deque[int] = deque(maxlen=_LONGEST_MATCH)
        self._place = self._sure_place = 0
        self.matched = 0
        """The number of the answer's last tokens that agree with the prediction."""
        self._usual_run: float = _FIRST_RUN
        """The usual number of right tokens between misses. A hit adds 1, and a miss halves it."""
        self._strayed = 0

    @property
    def is_followed(self) -> bool:
        """Whether the answer is following the prediction, and the prediction has tokens left."""
        return self._is_sure() and self._place < len(self._tokens)

    @property
    def edit_length(self) -> int | None:
        """The number of tokens since the answer left the prediction, if it is likely to return."""
        may_return = self._sure_place < len(self._tokens) and self._strayed < _LONGEST_EDIT
        return self._strayed if may_return else None

    @property
    def alpha(self) -> float:
        """The recent share of right tokens while the answer was following the prediction."""
        return self._usual_run / (self._usual_run + 1)

    @property
    def appeared(self) -> int:
        """The number of the prediction's tokens that are in the answer."""
        return int(self._appeared.sum())

    def ahead(self, count: int) -> list[int]:
        if self._recent and not self.matched:
            return []
        return list(self._tokens[self._place : self._place + count].tolist())

    def extend(self, committed: Iterable[int]) -> None:
        for token in committed:
            is_right = self.ahead(1) == [token]
            if self.is_followed:
                run = self._usual_run
                self._usual_run = min(run + 1, _LONGEST_RUN) if is_right else run / 2
            self._recent.append(token)
            if is_right:
                self._place, self.matched = self._place + 1, self.matched + 1
            else:
                self._find_place()
            self._strayed += 1
            if self._is_sure():
                self._sure_place, self._strayed = self._place, 0
                self._appeared[self._place - self.matched : self._place] = True

    def _is_sure(self) -> bool:
        both_start_so = self.matched == self._place == len(self._recent)
        return both_start_so or self.matched >= min(_SURE_MATCH, len(self._tokens))

    def _find_place(self) -> None:
        ends, self.matched = np.flatnonzero(self._tokens == self._recent[-1]), 0
        for back, token in enumerate(reversed(self._recent)):
            longer = ends[(ends >= back) & (self._tokens[ends - back] == token)]
            if not len(longer):
                break
            ends, self.matched = longer, back + 1
        if self.matched:
            self._place = int(ends[((ends - self._sure_place) % len(self._tokens)).argmin()]) + 1
