"""Options and output that several commands share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import rich.console
import typer
from rich.table import Table

# Markup is off, because what we print holds other people's text.
out = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

ModelName = Annotated[str | None, typer.Option(help="Default: the first that the server lists.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A TOML file of settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiUrl = Annotated[
    str | None,
    typer.Option("--url", help="An OpenAI-compatible server. Default: the local cluster."),
]
PROMPTS_FILE = typer.Option(help='JSON lines, each with a "prompt" or "messages".')
Limit = Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")]
Runs = Annotated[int, typer.Option(min=1, help="Report the median of this many.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_rows(
    headings: Mapping[str, str], rows: Sequence[Mapping[str, Any]], as_json: bool
) -> None:
    """Print the rows whole as JSON, or else a table of the keys that have headings."""
    if as_json:
        print_json(rows)
    else:
        print_table(headings.values(), [[row[key] for key in headings] for row in rows])


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    # The table is as wide as it needs, because an id that is cut short cannot be copied.
    rich.console.Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
