"""What a front end and a router tell each other of a tenant's limits. None of it is stored."""

from typing import Final, Literal

from sdcp.protocol.wire.messages import Bytes16, Message, Uint

REPORT_S: Final = 1
"""A front end reports this often while it has requests of the tenant in progress."""
EXPIRY_S: Final = 10
"""A front end that has been silent for this long is taken to have none."""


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
    """How full a tenant's two buckets are, in thousandths of a request and of a token."""

    requests: Uint = 0
    tokens: Uint = 0


class Shortfall(Message):
    limit: Literal["requests", "tokens", "running"]
    wait_ms: Uint


class AllowanceReport(Message):
    tenant: Bytes16
    front_end: Bytes16
    """It is new at each start of the front end."""
    seq: Uint
    limits: Amounts
    """Requests and tokens are for a minute, and 0 stands for no limit."""
    totals: Amounts
    """All that this front end has counted, so that a lost or repeated report does no harm."""
    levels: Levels
    """The front end's last knowledge, from which a router that is new to the tenant starts."""
    wanted: Amounts


class AllowanceReply(Message):
    levels: Levels
    """They leave out what was wanted."""
    running_elsewhere: Uint
    shortfall: Shortfall | None = None
    """Without one, what was wanted is granted."""
