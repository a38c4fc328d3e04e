"""What a model's passes cost, learnt from the passes that it serves."""

import math
from collections import defaultdict, deque
from statistics import median_low

# Until a pass of this many rows has been timed, its rows count as free, so that one gets tried.
_OPTIMISTIC_ROWS = 16


class PassTimes:
    """Estimates of a forward pass's time.

    A small pass is bound by memory, and takes `floor_s`, the time to read the weights once. A large
    one is bound by arithmetic, and takes `row_s` a token. Every pass bounds both from above. Passes
    are grouped by size, in powers of two, and each estimate is the least of the groups' medians.
    """

    def __init__(self) -> None:
        self.floor_s = 0.0
        self.row_s = 0.0
        self._recent: dict[int, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=7))
        self._usual: dict[int, tuple[float, float]] = {}

    def record(self, rows: int, seconds: float) -> None:
        size = rows.bit_length()
        recent = self._recent[size]
        recent.append((seconds, rows))
        self._usual[size] = median_low(s for s, _ in recent), median_low(s / n for s, n in recent)
        self.floor_s = min(whole for whole, _ in self._usual.values())
        self.row_s = min(per_row for _, per_row in self._usual.values())
        if max(self._usual) < _OPTIMISTIC_ROWS.bit_length():
            self.row_s = min(self.row_s, self.floor_s / _OPTIMISTIC_ROWS)

    def expected_s(self, rows: int) -> float:
        """Return a generous estimate of a pass's time, or infinity if no pass has been timed."""
        if not rows:
            return 0
        return self.floor_s + rows * self.row_s if self._usual else math.inf

    def has_timed(self, rows: int) -> bool:
        """Return whether a pass this small has been timed. If not, `floor_s` may be too high."""
        return any(size <= rows.bit_length() + 1 for size in self._usual)
