"""How much of its limits a tenant has used at this front end.

Each rate is a leaky bucket that holds a minute's worth. A prompt is charged before its answer
starts, and output tokens as they come, since a request need not say how many it wants. A running
answer is never cut off, so it can overfill the bucket, and the next request then waits for longer.
"""

import math

from sdcp.frontend.api_errors import ApiError
from sdcp.roles.node import now
from sdcp.tenants import Tenant

_MINUTE_S = 60
RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]


class RateLimited(ApiError):
    def __init__(self, message: str, wait_s: float | None) -> None:
        """`wait_s` is None if no wait would help."""
        super().__init__(429, message, code="rate_limit_exceeded")
        self._wait_s = wait_s

    def headers(self) -> dict[str, str]:
        if self._wait_s is None:
            return {"x-should-retry": "false"}  # OpenAI's clients would otherwise ask again.
        return {"Retry-After": str(math.ceil(self._wait_s))}


def _time_to_drain(amount: float, limit: int) -> float:
    """It is rounded, or an error in the last digit would add a whole second to a header."""
    return round(amount * _MINUTE_S / limit, 9)


class _Bucket:
    """Each call is given the limit, because the file of keys may change it at any time."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._used = self._at = 0.0
        self._limit = 0

    def add(self, limit: int | None, amount: int) -> None:
        if limit:
            self._used = max(0, self._level(limit) + amount)

    def require_room(self, limit: int | None, amount: int) -> None:
        if not limit:
            return
        rate = f"This key may use {limit} {self._unit} a minute"
        if amount > limit:
            raise RateLimited(f"{rate}, and the prompt alone has {amount}.", None)
        if (wait_s := _time_to_drain(self._level(limit) + amount - limit, limit)) > 0:
            raise RateLimited(f"{rate}. Try again in {math.ceil(wait_s)} s.", wait_s)

    def headers(self, limit: int | None) -> dict[str, str]:
        if not limit:
            return {}
        used = self._level(limit)
        return {
            f"x-ratelimit-limit-{self._unit}": str(limit),
            f"x-ratelimit-remaining-{self._unit}": str(max(0, math.floor(limit - used))),
            f"x-ratelimit-reset-{self._unit}": f"{math.ceil(_time_to_drain(used, limit))}s",
        }

    def _level(self, limit: int) -> float:
        before, self._at = self._at, now()
        self._used = max(0, self._used - (self._at - before) * self._limit / _MINUTE_S)
        if limit < self._limit:  # What the old limit allowed could take hours to repay at this one.
            self._used *= limit / self._limit
        self._limit = limit
        return self._used


class Allowance:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self._running = 0
        self._requests, self._tokens = _Bucket("requests"), _Bucket("tokens")

    def start_request(self) -> None:
        """A request that this refuses uses nothing. After any other, call `end_request`."""
        tenant = self.tenant
        if (most := tenant.concurrent_requests) and self._running >= most:
            raise RateLimited(f"This key may have {most} requests in progress, and has that.", 1)
        self._tokens.require_room(tenant.tokens_per_minute, 1)
        self._requests.require_room(tenant.requests_per_minute, 1)
        self._requests.add(tenant.requests_per_minute, 1)
        self._running += 1

    def end_request(self, counts: bool) -> None:
        self._running -= 1
        if not counts:
            self._requests.add(self.tenant.requests_per_minute, -1)

    def charge_prompt(self, tokens: int) -> None:
        self._tokens.require_room(self.tenant.tokens_per_minute, tokens)
        self.charge(tokens)

    def charge(self, tokens: int) -> None:
        """A negative number gives tokens back."""
        self._tokens.add(self.tenant.tokens_per_minute, tokens)

    def headers(self) -> dict[str, str]:
        requests = self._requests.headers(self.tenant.requests_per_minute)
        return requests | self._tokens.headers(self.tenant.tokens_per_minute)
