"""Options and output that several commands share."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import rich.console
import typer
from rich.table import Table

from sdcp.bench.client import Endpoint
from sdcp.cluster.checks.report import Report
from sdcp.cluster.config import Config, load_config
from sdcp.cluster.console import Console
from sdcp.cluster.exposure import own_trust, read_keys
from sdcp.cluster.home import Home
from sdcp.errors import UserError

T = TypeVar("T")

# No markup: what we print holds other people's text.
out = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_STYLES = {"FAULT": "red", "warning": "yellow", "skipped": "dim"}

ConfigFile = Annotated[Path | None, typer.Option("--config", help="A TOML file of settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiUrl = Annotated[
    str | None,
    typer.Option("--url", help="An OpenAI-compatible server. Default: the local cluster."),
]
ApiKeys = Annotated[Path | None, typer.Option(help="A file of API keys, one a line.")]
TlsCert = Annotated[Path | None, typer.Option(help="Serve the API over HTTPS, with this PEM.")]
TlsKey = Annotated[Path | None, typer.Option(help="The certificate's key.")]
AllowUnauthenticated = Annotated[
    bool,
    typer.Option("--allow-unauthenticated", help="Let the API leave loopback without keys."),
]


def api_guards(
    keys: Path | None, cert: Path | None, key: Path | None, allow_unauthenticated: bool
) -> dict[str, Any]:
    """Those four flags as settings."""
    guards = {"keys_file": keys, "tls": {"cert": cert, "key": key}}
    return guards | {"allow_unauthenticated": allow_unauthenticated or None}


def endpoint(url: str | None) -> Endpoint:
    """The key is SDCP_API_KEY or, for the local cluster, the first of its own."""
    key = os.environ.get("SDCP_API_KEY", "").strip()
    if url:
        return Endpoint(url, key)
    api = operator_config().api
    return Endpoint(api.url, key or next(iter(read_keys(api)), None), own_trust(api))


def operator_config(file: Path | None = None) -> Config:
    """The given cluster's settings, or those that `sdcp up` wrote for the local one."""
    if file is None:
        home = Home.from_environment()
        home.running_state()
        file = home.operator_config
    return load_config(file)


def with_console(file: Path | None, work: Callable[[Console], Awaitable[T]]) -> T:
    async def run() -> T:
        async with Console(operator_config(file)) as console:
            return await work(console)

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


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    # As wide as it needs: an id that is cut short cannot be copied.
    rich.console.Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
