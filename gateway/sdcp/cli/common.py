"""Options and output that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import rich.console
import typer
from rich.table import Table

from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

# No markup: what we print holds other people's text.
out = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

Engine = Annotated[
    EngineName | None,
    typer.Option(help="What runs the target. Default: llamacpp for a GGUF file, or else native."),
]
Drafts = Annotated[
    list[str] | None, typer.Option(help="A draft model, lookup, or the default: auto. May repeat.")
]
Devices = Annotated[
    list[str] | None,
    typer.Option(help="auto, cpu, cuda or cuda:N. May repeat: verifiers take them in turn."),
]
DraftDevices = Annotated[
    list[str] | None, typer.Option(help="The same for drafters. Default: --device.")
]
TargetPrecision = Annotated[
    Precision | None, typer.Option(help="The target's arithmetic on a CPU. Default: exact.")
]
ModelName = Annotated[str | None, typer.Option(help="Default: the first that the server lists.")]
EngineArgs = Annotated[
    str | None,
    typer.Option(help='The flags of vLLM or llama.cpp, as in "--tensor-parallel-size 2".'),
]
VllmPython = Annotated[
    Path | None, typer.Option(help="The Python that has vLLM. Default: that of make install-vllm.")
]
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

ServedModelName = Annotated[
    str | None, typer.Option(help="The name that clients use. Default: the target's.")
]
MaxModelLen = Annotated[
    int | None, typer.Option(help="The most tokens in a prompt and its answer.")
]
ChatTemplate = Annotated[
    Path | None, typer.Option(help="A Jinja file, in place of the model's own template.")
]
GenerationConfig = Annotated[
    str | None,
    typer.Option(help="auto: the model's generation_config.json sets defaults. off: it does not."),
]


def api_model(
    name: str | None, max_model_len: int | None, template: Path | None, generation: str | None
) -> dict[str, Any]:
    """Those four flags as settings."""
    settings = {"name": name, "max_model_len": max_model_len}
    return settings | {"chat_template": template, "generation_config": generation}


def api_guards(
    keys: Path | None, cert: Path | None, key: Path | None, allow_unauthenticated: bool
) -> dict[str, Any]:
    """The flags for keys and TLS, as settings."""
    guards = {"keys_file": keys, "tls": {"cert": cert, "key": key}}
    return guards | {"allow_unauthenticated": allow_unauthenticated or None}


def valid_flag(flag: str, check: Callable[[str], str], text: str) -> str:
    try:
        return check(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}, not {text!r}.") from error


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    # As wide as it needs: an id that is cut short cannot be copied.
    rich.console.Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
