"""A tenant's use of its rate limits. A router keeps the count, and front ends a copy.

Each rate is a leaky bucket that holds a minute's worth. A prompt is charged before its answer
starts, and output tokens as they come, since a request need not say how many it wants. A running
answer is never cut off, so it can overfill the bucket, and the next request then waits for longer.
"""

import math

from sdcp.protocol.extensions.allowances import Amounts, Levels, Shortfall
from sdcp.runtime.node import now

_MINUTE_S = 60
_WAIT_FOR_A_PLACE_MS = 1000


class Bucket:
    def __init__(self) -> None:
        self.limit = 0
        self._used = self._at = 0.0

    @property
    def level(self) -> float:
        return max(0, self._used - (now() - self._at) * self.limit / _MINUTE_S)

    @level.setter
    def level(self, level: float) -> None:
        self._used, self._at = max(0, level) if self.limit else 0, now()

    def set_limit(self, limit: int) -> None:
        if limit != self.limit:
            # What a higher limit allowed could take hours to repay at this one.
            level = min(self.level, limit) if limit < self.limit else self.level
            self.limit = limit
            self.level = level

    def wait_s(self, amount: int) -> float:
        """Return the wait until `amount` fits, rounded so that float error adds no whole second."""
        if not (self.limit and amount):
            return 0
        return max(0, round((self.level + amount - self.limit) * _MINUTE_S / self.limit, 9))


class Meter:
    def __init__(self) -> None:
        self.requests, self.tokens = Bucket(), Bucket()
        self._most_running = 0

    def set_limits(self, limits: Amounts) -> None:
        self.requests.set_limit(limits.requests)
        self.tokens.set_limit(limits.tokens)
        self._most_running = limits.running

    @property
    def levels(self) -> Levels:
        requests, tokens = (math.floor(1000 * own.level) for own in (self.requests, self.tokens))
        return Levels(requests=requests, tokens=tokens)

    def set_levels(self, levels: Levels) -> None:
        self.requests.level, self.tokens.level = levels.requests / 1000, levels.tokens / 1000

    def add(self, requests: int, tokens: int) -> None:
        """Charge the tenant for requests and tokens. A negative number is a refund."""
        self.requests.level += requests
        self.tokens.level += tokens

    def shortfall(self, wanted: Amounts, running: int) -> Shortfall | None:
        if wanted.running and 0 < self._most_running < running + wanted.running:
            return Shortfall(limit="running", wait_ms=_WAIT_FOR_A_PLACE_MS)
        # A request whose prompt is not yet known will need at least one token.
        if wait_s := self.tokens.wait_s(wanted.tokens or wanted.requests):
            return Shortfall(limit="tokens", wait_ms=math.ceil(1000 * wait_s))
        if wait_s := self.requests.wait_s(wanted.requests):
            return Shortfall(limit="requests", wait_ms=math.ceil(1000 * wait_s))
        return None
