"""The `sdcp serve` command."""

from enum import StrEnum
from typing import Annotated

import typer

from sdcp.app.gateway import run_gateway
from sdcp.cli.common import ConfigFile
from sdcp.cli.flags import API_SECURITY, MODEL_NAME, MODEL_OPTIONS, Flag, Given, setting_flags
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp.protocol.wire.identity import Role


class Served(StrEnum):
    ROUTER = "router"
    DRAFTER = "drafter"
    VERIFIER = "verifier"
    CACHE = "cache"
    FRONTEND = "frontend"


@setting_flags(
    Flag("uri", str, "This gateway's base URI."),
    Flag("listen", str, "HOST:PORT. Default: the URI's."),
    Flag("metrics", str, "HOST:PORT for metrics and probes."),
    Flag("routers", list[str], "A router's URI. May repeat."),
    Flag("caches", list[str], "A cache's URI. May repeat."),
    Flag("triton.address", str, "Triton's gRPC HOST:PORT."),
    MODEL_NAME,
    *MODEL_OPTIONS,
    *API_SECURITY,
)
def serve(
    role: Served,
    config: ConfigFile = None,
    instance: Annotated[
        str | None, typer.Option(help="Its [instances.NAME] table, in a cluster's file.")
    ] = None,
    *,
    flags: Given,
) -> None:
    """Run one gateway in the foreground. SIGTERM hands its sessions on, then stops it."""
    if role != Served.FRONTEND and any(f.setting in flags for f in (MODEL_NAME, *MODEL_OPTIONS)):
        flag_names = "--served-model-name, --max-model-len, --chat-template and --generation-config"
        raise UserError(f"{flag_names} are for a front end, and not a {role}.")
    run_gateway(Role(role), load_config(config, flags, Role(role), instance))
