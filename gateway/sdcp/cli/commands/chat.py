import asyncio
import readline  # noqa: F401  (gives `input` its line editing and history)
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from sdcp.bench.client import user_turn
from sdcp.cli.common import ApiUrl, ModelName, err
from sdcp.cli.running_cluster import endpoint
from sdcp.cli.terminal import MaxTokens, Seed, ShowRounds, Speculate, Temperature, Terminal
from sdcp.errors import UserError


def chat(
    url: ApiUrl = None,
    model: ModelName = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0,
    seed: Seed = None,
    speculate: Speculate = True,
    show_rounds: ShowRounds = False,
) -> None:
    """Chat in the terminal. Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D leaves."""
    terminal = Terminal(endpoint(url), model, max_tokens, temperature, seed, speculate, show_rounds)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    for line in _lines():
        if line == "/reset":
            history = opening
            continue
        asked = [*history, user_turn(line)]
        try:
            reply = asyncio.run(terminal.show_answer(asked))
        except KeyboardInterrupt:
            err.print("Stopped. That turn is forgotten.", style="dim")
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            err.print(f"{error}\nThat turn is forgotten; /reset forgets them all.", style="red")
        else:
            history = [*asked, {"role": "assistant", "content": reply.text}]
            if show_rounds:
                terminal.show_figures(reply)


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        err.print("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D leaves.", style="dim")
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            print(end="\n" * interactive)
            return
        except UnicodeError as error:
            raise UserError(f"The input is not {sys.stdin.encoding} text: {error}") from error
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
