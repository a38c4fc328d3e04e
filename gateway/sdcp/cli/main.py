"""The entry point."""

import sys
from io import TextIOWrapper
from typing import cast

import typer

from sdcp.cli import (
    audit,
    bench,
    certs,
    chat,
    conformance,
    doctor,
    down,
    generate,
    logs,
    repo,
    scale,
    serve,
    sessions,
    status,
    up,
)
from sdcp.errors import UserError
from sdcp.protocol.problems import Problem

app = typer.Typer(
    help="Speculative decoding on NVIDIA Triton, behind an OpenAI-compatible API.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    up.up,
    down.down,
    scale.scale,
    status.status,
    logs.logs,
    generate.generate,
    chat.chat,
):
    app.command()(command)
app.command()(bench.bench)
app.add_typer(sessions.app, name="sessions")
app.command(context_settings=sessions.IDS_MAY_START_WITH_A_DASH)(audit.audit)
app.command()(serve.serve)
app.command()(certs.certs)
app.add_typer(repo.app, name="repo")
app.command()(doctor.doctor)
app.command()(conformance.conformance)


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # a model writes any script
    try:
        app(prog_name="sdcp")
    except (UserError, Problem) as error:
        sys.exit(f"sdcp: {error}")
