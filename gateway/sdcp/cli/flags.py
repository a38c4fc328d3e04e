"""The flags that stand for settings, each declared once for all the commands that take it."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from sdcp.cluster.settings.loading import flag_for
from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

Command = Callable[..., None]
Given = dict[str, Any]
"""The values of the flags that the user gave, keyed by setting."""


class Flag(NamedTuple):
    setting: str
    """A dotted setting such as "api.port", from which `flag_for` derives the flag's name."""
    kind: Any
    help: str
    most: int | None = None

    def parameter(self) -> Parameter:
        flag = flag_for(tuple(self.setting.split(".")))
        name, kind = flag[2:].replace("-", "_"), self.kind | None
        option: Any = Annotated[kind, typer.Option(flag, help=self.help, max=self.most)]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option)


def takes(*flags: Flag) -> Callable[[Command], Command]:
    """Give a command these options in place of its parameter `given`, which gets their values."""
    options = {flag.setting: flag.parameter() for flag in flags}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            values = {setting: arguments.pop(option.name) for setting, option in options.items()}
            command(given={k: v for k, v in values.items() if v is not None}, **arguments)

        parameters: list[Parameter] = []
        for name, own in signature(command).parameters.items():
            as_keyword = own.replace(kind=Parameter.KEYWORD_ONLY)
            parameters += options.values() if name == "given" else [as_keyword]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


def checked(flag: str, check: Callable[[str], str], text: str) -> str:
    try:
        return check(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}, not {text!r}.") from error


TARGET = Flag("local.target", str, "A hub name, folder, LoRA adapter or GGUF file.")
DRAFTS = Flag(
    "local.drafts",
    list[str],
    "A draft model or head, mtp, lookup, or the default: auto. May repeat.",
)
DEVICES = (
    Flag(
        "local.devices",
        list[str],
        "auto, cpu, cuda or cuda:N. May repeat: verifiers take them in turn.",
    ),
    Flag("local.draft_devices", list[str], "The same for drafters. Default: --device."),
)
PRECISION = Flag("local.precision", Precision, "The target's arithmetic on a CPU. Default: exact.")
ENGINE = Flag(
    "local.engine",
    EngineName,
    "What runs the target. Default: llamacpp for a GGUF file, or else native.",
)
ENGINE_OPTIONS = (
    Flag(
        "local.engine_args",
        str,
        'The flags of vLLM or llama.cpp, as in "--tensor-parallel-size 2".',
    ),
    Flag(
        "local.vllm_python", Path, "The Python that has vLLM. Default: that of make install-vllm."
    ),
)
MODEL_NAME = Flag("api.name", str, "The name that clients use. Default: the target's.")
CHAT_TEMPLATE = Flag(
    "api.chat_template", Path, "A Jinja file, in place of the model's own template."
)
MODEL_OPTIONS = (
    Flag("api.max_model_len", int, "The most tokens in a prompt and its answer."),
    CHAT_TEMPLATE,
    Flag("api.model_format", Path, "A TOML file: how the model writes reasoning and tool calls."),
    Flag(
        "api.generation_config",
        str,
        "auto: the model's generation_config.json sets defaults. off: it does not.",
    ),
)
API_SECURITY = (
    Flag("api.keys_file", Path, "A file of API keys, one a line."),
    Flag("api.tls.cert", Path, "Serve the API over HTTPS, with this PEM."),
    Flag("api.tls.key", Path, "The certificate's key."),
    Flag("api.allow_unauthenticated", bool, "Let the API leave loopback without keys."),
)

# The commands that read no settings use these two options, with defaults of their own.
OneDevice = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
CpuPrecision = Annotated[Precision, typer.Option(help="The target's arithmetic on a CPU.")]
