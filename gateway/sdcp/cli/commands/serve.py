from typing import Annotated, Literal

import typer

from sdcp.app.gateway import run_gateway
from sdcp.cli import flags
from sdcp.cli.common import ConfigFile
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role


@flags.takes(
    flags.Flag("uri", str, "This gateway's base URI."),
    flags.Flag("listen", str, "HOST:PORT. Default: the URI's."),
    flags.Flag("metrics", str, "HOST:PORT for metrics and probes."),
    flags.Flag("routers", list[str], "A router's URI. May repeat."),
    flags.Flag("caches", list[str], "A cache's URI. May repeat."),
    flags.Flag("triton.address", str, "Triton's gRPC HOST:PORT."),
    flags.MODEL_NAME,
    *flags.MODEL_OPTIONS,
    *flags.API_SECURITY,
)
def serve(
    role: Literal["router", "drafter", "verifier", "cache", "frontend"],
    config: ConfigFile = None,
    instance: Annotated[
        str | None, typer.Option(help="Its [instances.NAME] table, in a cluster's file.")
    ] = None,
    *,
    given: flags.Given,
) -> None:
    """Run one gateway in the foreground. SIGTERM hands its sessions on, then stops it."""
    model_settings = {flag.setting for flag in (flags.MODEL_NAME, *flags.MODEL_OPTIONS)}
    if role != "frontend" and model_settings & given.keys():
        flag_names = (
            "--served-model-name, --max-model-len, --chat-template, --model-format and "
            "--generation-config"
        )
        raise UserError(f"{flag_names} are for a front end, and not a {role}.")
    run_gateway(Role(role), load_config(config, given, Role(role), instance))
