"""Sends a front end's reports on a tenant to the router that counts for that tenant."""

import asyncio
import logging
from contextlib import suppress
from hashlib import sha256

from sdcp.protocol.extensions.allowances import (
    REPORT_S,
    AllowanceReply,
    AllowanceReport,
    Amounts,
    Levels,
)
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Problem
from sdcp.rpc.peers import exchange
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Request

log = logging.getLogger(__name__)

_SHARE_OF_TIMEOUT = 1 / 3  # A router answers from memory, and a client is waiting.


class CountingRouters:
    """The routers that count tenants' usage. A failed one is skipped until it answers a probe."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._boot_id = node.rng.randbytes(16)
        self._seq = 0
        self._failed: set[str] = set()

    async def report(
        self, tenant: bytes, limits: Amounts, totals: Amounts, levels: Levels, wanted: Amounts
    ) -> AllowanceReply | None:
        """Return the reply of the first router that answers, or None if none does."""
        report = AllowanceReport(
            tenant=tenant,
            front_end=self._boot_id,
            seq=self._seq + 1,
            limits=limits,
            totals=totals,
            levels=levels,
            wanted=wanted,
        )
        # The order does not depend on how a front end lists the routers.
        for uri in sorted(self.node.routers, key=lambda u: sha256(tenant + u.encode()).digest()):
            if uri in self._failed:
                continue
            try:
                return await self._send(uri, report)
            except Problem as problem:
                if uri not in self._failed:
                    log.warning("%s does not count keys' limits: %s", uri, problem)
                    self._failed.add(uri)
                    self.node.spawn(self._await_return(uri, report))
        return None

    async def _await_return(self, uri: str, failed: AllowanceReport) -> None:
        amounts = dict.fromkeys(("limits", "totals", "wanted"), Amounts())
        trial = failed.model_copy(update={"tenant": bytes(16), "levels": Levels(), **amounts})
        while uri in self._failed:
            await asyncio.sleep(REPORT_S)
            with suppress(Problem):
                await self._send(uri, trial)
                self._failed.remove(uri)

    async def _send(self, uri: str, report: AllowanceReport) -> AllowanceReply:
        self._seq += 1
        report = report.model_copy(update={"seq": self._seq})
        request = Request("POST", "allowances", {}, codec.encode(report), codec.MEDIA_TYPE)
        timeout_s = self.node.timing.call_timeout_s * _SHARE_OF_TIMEOUT
        response = await exchange(self.node.transport, uri, request, timeout_s)
        return codec.decode_small(AllowanceReply, response.body)
