"""Helpers with which commands reach a running cluster, and print the doctor's report."""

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
    """Return the API to call, with SDCP_API_KEY or the local cluster's first unlimited key."""
    key = os.environ.get("SDCP_API_KEY", "").strip()
    if url:
        return Endpoint(url, key)
    api = operator_config().api
    own = {} if key else read_keys(api)
    unlimited = [k for k, tenant in own.items() if not (tenant.has_limits or tenant.models)]
    return Endpoint(api.url, key or next(iter(unlimited or own), None), own_trust(api))


def operator_config(file: Path | None = None) -> Config:
    """Load a cluster's settings file, or else the one that `sdcp up` wrote for operators."""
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
    """Print the findings grouped by subject, and then raise if any is a fault."""
    subjects = list(dict.fromkeys(finding.subject for finding in report.findings))
    width = max(map(len, subjects))
    for finding in sorted(report.findings, key=lambda finding: subjects.index(finding.subject)):
        text = "".join(c if c.isprintable() else " " for c in finding.text)  # Peers wrote some.
        style = _STYLES.get(finding.level)
        out.print(f"{finding.level:8} {finding.subject:{width}}  {text}", style=style)
    if faults := sum(finding.level == "FAULT" for finding in report.findings):
        raise UserError(f"Found {faults} fault{'s' * (faults > 1)}.")
