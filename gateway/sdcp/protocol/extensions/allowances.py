"""The messages by which front ends and a router enforce a tenant's rate limits together."""

from typing import Final, Literal

from sdcp.protocol.wire.messages import Bytes16, Message, Uint

REPORT_S: Final = 1
"""A front end reports this often while it has requests of the tenant in progress."""
EXPIRY_S: Final = 10
"""A front end that has been silent for this long is taken to have no requests running."""


class Amounts(Message):
    requests: Uint = 0
    tokens: Uint = 0
    running: Uint = 0

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(
            requests=self.requests + other.requests,
            tokens=self.tokens + other.tokens,
            running=self.running + other.running,
        )


class Levels(Message):
    """The fill of a tenant's two leaky buckets, in thousandths of a request and of a token."""

    requests: Uint = 0
    tokens: Uint = 0


class Shortfall(Message):
    limit: Literal["requests", "tokens", "running"]
    wait_ms: Uint


class AllowanceReport(Message):
    tenant: Bytes16
    front_end: Bytes16
    """The sender's id, which is new each time that the front end starts."""
    seq: Uint
    limits: Amounts
    """The tenant's limits, with requests and tokens per minute, and 0 for no limit."""
    totals: Amounts
    """The front end's running totals, so that a lost or repeated report does no harm."""
    levels: Levels
    """The last levels that the front end knew, from which a router new to the tenant starts."""
    wanted: Amounts


class AllowanceReply(Message):
    levels: Levels
    """The tenant's rate-limit bucket levels, before adding what the report asked for."""
    running_elsewhere: Uint
    shortfall: Shortfall | None = None
    """The rate limit that refuses what the report asked for, or None if that is granted."""
