"""The latencies of one choice, as the front end that took its request sees them."""

from sdcp.runtime import metrics
from sdcp.runtime.node import now


class Stopwatch:
    def __init__(self, asked_at: float) -> None:
        self._asked_at = self._first_at = self._last_at = asked_at
        self._first_length = self._length = 0
        self._stopped = False

    def reach(self, length: int) -> None:
        """Record that the choice has `length` tokens. Tokens that are read again do not count."""
        if self._stopped or length <= self._length:
            return
        if self._length:
            metrics.between_tokens.observe(now() - self._last_at)
        else:
            metrics.first_token.observe(now() - self._asked_at)
            self._first_at, self._first_length = now(), length
        self._last_at, self._length = now(), length

    def stop(self, reason: str) -> None:
        if self._stopped:
            return
        self._stopped = True
        metrics.finished.labels(reason).inc()
        if reason in ("stop", "length"):
            metrics.whole_request.observe(now() - self._asked_at)
            if later := self._length - self._first_length:
                metrics.per_token.observe((self._last_at - self._first_at) / later)
