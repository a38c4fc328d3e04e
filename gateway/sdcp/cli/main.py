"""The entry point of `sdcp`, which imports only the command that was asked for."""

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from importlib import import_module, metadata
from io import TextIOWrapper
from itertools import takewhile
from typing import Annotated, Any, cast

import typer

from sdcp.cli.common import err
from sdcp.errors import UserError
from sdcp.protocol.wire.problems import Problem

# Each command is a module, with a function of the same name or a Typer called `app`.
COMMANDS = (
    *("up", "down", "scale", "model", "status", "logs", "doctor", "generate", "chat", "bench"),
    *("sessions", "audit", "serve", "certs", "repo", "draft", "conformance"),
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sdcp {metadata.version('sdcp')}")
        raise typer.Exit


def _sdcp(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Speculative decoding on NVIDIA Triton, behind an OpenAI-compatible API."""


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(callback=_sdcp, no_args_is_help=True, pretty_exceptions_enable=False)
    for name in names:
        module = import_module(f"sdcp.cli.commands.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(context_settings=settings)(getattr(module, name))
    return app


def check_repeats(command: Any, words: Sequence[str]) -> None:
    """Warn of a flag that is given twice, where the parser would keep the last in silence."""
    while words and (subcommand := getattr(command, "commands", {}).get(words[0])):
        command, words = subcommand, words[1:]
    given = Counter(word.partition("=")[0] for word in takewhile("--".__ne__, words))
    for option in command.params:
        if option.param_type_name != "option" or option.multiple or option.is_flag:
            continue
        if sum(given[spelling] for spelling in option.opts) > 1:
            flag = max(option.opts, key=len)
            if flag in ("--target", "--draft"):  # The user expects both models to be used.
                raise UserError(f"{flag} is given more than once, and takes one model here.")
            err.print(f"{flag} is given more than once. The last value is used.")


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # A model may write any script.
    # Imports are most of a command's time: load only its own, and collect no garbage meanwhile.
    gc.disable()
    app = build_app([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    gc.freeze()
    gc.enable()
    try:
        check_repeats(typer.main.get_command(app), sys.argv[1:])
        app(prog_name="sdcp")
    except (UserError, Problem) as error:
        sys.exit(f"sdcp: {error}")
