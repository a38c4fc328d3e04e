"""Holds a tenant to its limits, together with the other front ends.

One router keeps the tenant's counts, and is asked before each request and each prompt. Output
tokens reach it in a report each second. Every reply refreshes the front end's copy of the counts,
which gives the response headers, and which decides while no router answers.
"""

import asyncio
import math
from hashlib import sha256

from sdcp.frontend.errors import ApiError
from sdcp.frontend.tenants.access import Caller
from sdcp.frontend.tenants.counting_routers import CountingRouters
from sdcp.protocol.extensions.allowances import EXPIRY_S, REPORT_S, AllowanceReply, Amounts
from sdcp.runtime.node import Node, Signal, now
from sdcp.tenancy.meter import Meter
from sdcp.tenancy.tenants import Tenant

_RELEASE_S = 0.1  # ample time for another front end to report that a request has ended
RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]


class RateLimited(ApiError):
    def __init__(self, message: str, wait_s: float | None) -> None:
        """Make a 429 error. `wait_s` is the time until a retry, or None if none would help."""
        super().__init__(429, message, code="rate_limit_exceeded")
        self._wait_s = wait_s

    def headers(self) -> dict[str, str]:
        if self._wait_s is None:
            return {"x-should-retry": "false"}  # OpenAI's clients would otherwise ask again.
        return {"Retry-After": str(math.ceil(self._wait_s))}


class Allowance:
    """One tenant's usage and limits. A tenant without limits costs no call to a router."""

    def __init__(self, caller: Caller, routers: CountingRouters) -> None:
        self._id = sha256(b"allowance\0" + caller.tenant_id).digest()[:16]
        self._routers = routers
        self._meter = Meter()
        self._requests = self._tokens = self._running = 0
        self._reported = Amounts()
        self._running_elsewhere, self._heard_at = 0, 0.0
        self._turn = asyncio.Lock()
        """The lock that serializes usage reports, so each one includes every earlier grant."""
        self._ended, self._has_ended = Signal(), False
        self._reporting: asyncio.Task[None] | None = None
        self.follow(caller.tenant)

    def follow(self, tenant: Tenant) -> None:
        """Adopt the tenant's limits, which the file of keys may change at any time."""
        self.tenant = tenant
        self._limits = Amounts(
            requests=tenant.requests_per_minute or 0,
            tokens=tenant.tokens_per_minute or 0,
            running=tenant.concurrent_requests or 0,
        )
        self._meter.set_limits(self._limits)

    async def start_request(self, resumes: bool = False) -> None:
        """Count a request, which `end_request` must end, or raise RateLimited and count nothing.

        A request that resumes an answer counts only against the limit on concurrent requests.
        """
        wanted = Amounts(requests=0 if resumes else 1, running=1)
        if not self.tenant.has_limits:
            self._count(requests=wanted.requests, running=1)
            return
        try:
            await self._take(wanted)
        except RateLimited:
            if not self._running < self._limits.running <= self._running + self._elsewhere():
                raise
            # The client may have come straight from the end of its request at another front end.
            await asyncio.sleep(_RELEASE_S)
            await self._take(wanted)

    def end_request(self, counts: bool) -> None:
        self._count(requests=0 if counts else -1, running=-1)
        self._has_ended = True
        self._ended.notify()

    async def charge_prompt(self, tokens: int) -> None:
        if not (limit := self._limits.tokens):
            return
        if tokens > limit:
            message = (
                f"This key may use {limit} tokens a minute, and the prompt alone has {tokens}."
            )
            raise RateLimited(message, None)
        await self._take(Amounts(tokens=tokens))

    def charge(self, tokens: int) -> None:
        """Count tokens against the limit. A negative number gives tokens back."""
        if self._limits.tokens:
            self._count(tokens=tokens)

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for unit, bucket in (("requests", self._meter.requests), ("tokens", self._meter.tokens)):
            if limit := bucket.limit:
                headers |= {
                    f"x-ratelimit-limit-{unit}": str(limit),
                    f"x-ratelimit-remaining-{unit}": str(max(0, math.floor(limit - bucket.level))),
                    f"x-ratelimit-reset-{unit}": f"{math.ceil(bucket.wait_s(limit))}s",
                }
        return headers

    async def _take(self, wanted: Amounts) -> None:
        async with self._turn:
            if reply := await self._report(wanted):
                shortfall = reply.shortfall
            else:
                shortfall = self._meter.shortfall(wanted, self._running + self._elsewhere())
            if shortfall is None:
                self._count(wanted.requests, wanted.tokens, wanted.running)
                return
        most, wait_s = getattr(self._limits, shortfall.limit), math.ceil(shortfall.wait_ms / 1000)
        if shortfall.limit == "running":
            message = f"This key may have {most} requests in progress, and has that."
        else:
            message = (
                f"This key may use {most} {shortfall.limit} a minute. Try again in {wait_s} s."
            )
        raise RateLimited(message, wait_s)

    def _count(self, requests: int = 0, tokens: int = 0, running: int = 0) -> None:
        self._requests += requests
        self._tokens = max(0, self._tokens + tokens)
        self._running += running
        if self.tenant.has_limits:
            self._meter.add(requests, tokens)
            self._start_reporting()

    def _totals(self) -> Amounts:
        return Amounts(requests=self._requests, tokens=self._tokens, running=self._running)

    def _elsewhere(self) -> int:
        return self._running_elsewhere if now() - self._heard_at < EXPIRY_S else 0

    async def _report(self, wanted: Amounts) -> AllowanceReply | None:
        sent, meter = self._totals(), self._meter
        # The router may grant what is wanted although our client hangs up before the reply.
        self._reported = sent.plus(wanted)
        self._start_reporting()
        reply = await self._routers.report(self._id, self._limits, sent, meter.levels, wanted)
        if reply:
            meter.set_levels(reply.levels)
            meter.add(self._requests - sent.requests, self._tokens - sent.tokens)
            self._running_elsewhere, self._heard_at = reply.running_elsewhere, now()
            if reply.shortfall:
                self._reported = sent
        return reply

    def _start_reporting(self) -> None:
        if self._reporting is None or self._reporting.done():
            self._reporting = self._routers.node.spawn(self._keep_reporting())

    async def _keep_reporting(self) -> None:
        """Report usage to a router regularly, and at once when a request frees its place."""
        while self.tenant.has_limits and (self._running or self._totals() != self._reported):
            await self._ended.wait_for(lambda: self._has_ended, REPORT_S)
            async with self._turn:
                self._has_ended = False
                if self._running or self._totals() != self._reported:
                    await self._report(Amounts())


class Allowances:
    def __init__(self, node: Node) -> None:
        self._routers = CountingRouters(node)
        self._by_tenant: dict[bytes, Allowance] = {}

    def of(self, caller: Caller) -> Allowance:
        if (allowance := self._by_tenant.get(caller.tenant_id)) is None:
            allowance = self._by_tenant[caller.tenant_id] = Allowance(caller, self._routers)
        elif allowance.tenant is not caller.tenant:
            allowance.follow(caller.tenant)
        return allowance
