"""How commands reach a cluster that is running, and report on it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from sdcp.bench.client import Endpoint
from sdcp.cli.common import out
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.home import Home
from sdcp.cluster.settings.api_security import read_keys
from sdcp.cluster.settings.api_trust import own_trust
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError

T = TypeVar("T")

_STYLES = {"FAULT": "red", "warning": "yellow", "skipped": "dim"}


def endpoint(url: str | None) -> Endpoint:
    """The key is SDCP_API_KEY or, for the local cluster, its first one without limits."""
    key = os.environ.get("SDCP_API_KEY", "").strip()
    if url:
        return Endpoint(url, key)
    api = operator_config().api
    own = {} if key else read_keys(api)
    unlimited = [k for k, tenant in own.items() if not (tenant.has_limits or tenant.models)]
    return Endpoint(api.url, key or next(iter(unlimited or own), None), own_trust(api))


def operator_config(file: Path | None = None) -> Config:
    """The given cluster's settings, or those that `sdcp up` wrote for the local one."""
    if file is None:
        home = Home.from_environment()
        home.running_state()
        file = home.operator_config
    return load_config(file)


def with_admin(file: Path | None, work: Callable[[AdminClient], Awaitable[T]]) -> T:
    async def run() -> T:
        async with AdminClient(operator_config(file)) as admin:
            return await work(admin)

    return asyncio.run(run())


def print_report(report: Report) -> None:
    """By subject, and then fail if it holds a fault."""
    subjects = list(dict.fromkeys(finding.subject for finding in report.findings))
    width = max(map(len, subjects))
    for finding in sorted(report.findings, key=lambda finding: subjects.index(finding.subject)):
        text = "".join(c if c.isprintable() else " " for c in finding.text)  # peers wrote some
        style = _STYLES.get(finding.level)
        out.print(f"{finding.level:8} {finding.subject:{width}}  {text}", style=style)
    if faults := sum(finding.level == "FAULT" for finding in report.findings):
        raise UserError(f"Found {faults} fault{'s' * (faults > 1)}.")
