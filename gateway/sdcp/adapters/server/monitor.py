"""A gateway's second port, in plain HTTP: its metrics, and probes for an orchestrator."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import prometheus_client
from aiohttp import web

from sdcp.adapters.tls import pem
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime import metrics
from sdcp.runtime.ports import Monitored


class Monitor:
    def __init__(self, role: Role, gateway: Monitored, certificates: Mapping[str, Path]) -> None:
        self._role = role
        self._gateway = gateway
        self._certificates = certificates
        metrics.ready.labels(version("sdcp")).set_function(gateway.fit)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    async def listen(self, host: str, port: int) -> None:
        application = web.Application()
        pages = {"/metrics": self._metrics, "/live": self._live, "/ready": self._ready}
        application.add_routes(web.get(path, handler) for path, handler in pages.items())
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, host, port).start()

    def collect(self) -> Iterator[prometheus_client.Metric]:
        """Yield the metrics with a `role` label, so that dashboards need none from the scraper."""
        for group in metrics.OF_ROLE[self._role]:
            for family in group.collect():
                role = {"role": self._role.value}
                family.samples = [s._replace(labels=s.labels | role) for s in family.samples]
                yield family

    async def _metrics(self, _: web.Request) -> web.Response:
        self._gateway.set_gauges()
        for use, file in self._certificates.items():
            with suppress(OSError, ValueError):  # The file may be in the middle of a renewal.
                chain = pem.certificates(pem.read(file))
                # A chain needs all its links, and a bundle of CAs any one of them.
                ends = max if use.endswith("_ca") else min
                expiry = ends(certificate.not_valid_after_utc for certificate in chain)
                metrics.certificate_expiry.labels(use).set(expiry.timestamp())
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=prometheus_client.generate_latest(self), headers=headers)

    async def _live(self, _: web.Request) -> web.Response:
        """Answer the liveness probe, on the role's own event loop, which shows that it runs."""
        return web.Response(text="live\n")

    async def _ready(self, _: web.Request) -> web.Response:
        fit = self._gateway.fit()
        return web.Response(status=200 if fit else 503, text="ready\n" if fit else "not ready\n")
