"""The router adds up what each tenant uses at all the front ends, to enforce its rate limits.

The counts are in memory alone. After a restart, the front ends' reports bring them back.
"""

from dataclasses import dataclass, field

from sdcp.protocol.extensions.allowances import (
    EXPIRY_S,
    AllowanceReply,
    AllowanceReport,
    Amounts,
    Levels,
)
from sdcp.protocol.wire.problems import Conflict
from sdcp.rpc.resources import Call
from sdcp.runtime.node import now
from sdcp.tenancy.meter import Meter


@dataclass(frozen=True, slots=True)
class _FrontEnd:
    seq: int
    totals: Amounts
    heard_at: float


@dataclass(slots=True)
class _Account:
    meter: Meter = field(default_factory=Meter)
    front_ends: dict[bytes, _FrontEnd] = field(default_factory=dict)

    def forget_the_silent(self) -> None:
        since = now() - EXPIRY_S
        self.front_ends = {k: own for k, own in self.front_ends.items() if own.heard_at > since}

    def take(self, report: AllowanceReport) -> AllowanceReply:
        self.forget_the_silent()
        self._count(report)
        meter, totals, wanted = self.meter, report.totals, report.wanted
        others = (own for name, own in self.front_ends.items() if name != report.front_end)
        elsewhere = sum(own.totals.running for own in others)
        shortfall = meter.shortfall(wanted, elsewhere + totals.running)
        reply = AllowanceReply(
            levels=meter.levels, running_elsewhere=elsewhere, shortfall=shortfall
        )
        if not shortfall:
            # If the reply is lost, the next report's totals lack this grant, and so undo it.
            meter.add(wanted.requests, wanted.tokens)
            totals = totals.plus(wanted)
        self.front_ends[report.front_end] = _FrontEnd(report.seq, totals, now())
        return reply

    def _count(self, report: AllowanceReport) -> None:
        meter, before, totals = self.meter, self.front_ends.get(report.front_end), report.totals
        if before and report.seq <= before.seq:
            raise Conflict("a later report has overtaken this one")
        meter.set_limits(report.limits)
        if before:
            meter.add(
                totals.requests - before.totals.requests, totals.tokens - before.totals.tokens
            )
        else:
            ours, theirs = meter.levels, report.levels
            requests, tokens = max(ours.requests, theirs.requests), max(ours.tokens, theirs.tokens)
            meter.set_levels(Levels(requests=requests, tokens=tokens))


class Accounts:
    def __init__(self) -> None:
        self._by_tenant: dict[bytes, _Account] = {}

    async def report(self, call: Call) -> AllowanceReply:
        report = call.body(AllowanceReport)
        return self._by_tenant.setdefault(report.tenant, _Account()).take(report)

    async def forget_idle(self) -> None:
        for tenant, account in list(self._by_tenant.items()):
            account.forget_the_silent()
            if not account.front_ends and account.meter.levels == Levels():
                del self._by_tenant[tenant]
