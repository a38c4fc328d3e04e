"""`sdcp serve`."""

import asyncio
from enum import StrEnum
from typing import Annotated

import typer

from sdcp.adapters.server.envoy import envoy_config, exec_envoy
from sdcp.cli.common import (
    AllowUnauthenticated,
    ApiKeys,
    ChatTemplate,
    ConfigFile,
    GenerationConfig,
    MaxModelLen,
    ServedModelName,
    TlsCert,
    TlsKey,
    api_guards,
    api_model,
)
from sdcp.cluster.doctor.certificates import check_holder
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.api_security import check_exposure
from sdcp.cluster.settings.config import CONFIG_VARIABLE, ROLE_VARIABLE, Config, required
from sdcp.cluster.settings.loading import load_config
from sdcp.cluster.settings.tls_files import client_context, read_chain
from sdcp.errors import UserError
from sdcp.protocol.wire.identity import Role


class Served(StrEnum):
    ROUTER = "router"
    DRAFTER = "drafter"
    VERIFIER = "verifier"
    CACHE = "cache"
    FRONTEND = "frontend"


def serve(
    role: Served,
    config: ConfigFile = None,
    instance: Annotated[
        str | None, typer.Option(help="Its [instances.NAME] table, in a cluster's file.")
    ] = None,
    uri: Annotated[str | None, typer.Option(help="This gateway's base URI.")] = None,
    listen: Annotated[str | None, typer.Option(help="HOST:PORT. Default: the URI's.")] = None,
    metrics: Annotated[str | None, typer.Option(help="HOST:PORT for metrics and probes.")] = None,
    router: Annotated[list[str] | None, typer.Option(help="A router's URI. May repeat.")] = None,
    cache: Annotated[list[str] | None, typer.Option(help="A cache's URI. May repeat.")] = None,
    triton: Annotated[str | None, typer.Option(help="Triton's gRPC HOST:PORT.")] = None,
    served_model_name: ServedModelName = None,
    max_model_len: MaxModelLen = None,
    chat_template: ChatTemplate = None,
    generation_config: GenerationConfig = None,
    api_keys: ApiKeys = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_unauthenticated: AllowUnauthenticated = False,
) -> None:
    """Run one gateway in the foreground. SIGTERM hands its sessions on, then stops it."""
    flags = {"uri": uri, "listen": listen, "routers": router or None, "caches": cache or None}
    flags["metrics"] = metrics
    guards = api_guards(api_keys, tls_cert, tls_key, allow_unauthenticated)
    model = api_model(served_model_name, max_model_len, chat_template, generation_config)
    if role != Served.FRONTEND and any(value is not None for value in model.values()):
        flag_names = "--served-model-name, --max-model-len, --chat-template and --generation-config"
        raise UserError(f"{flag_names} are for a front end, and not a {role}.")
    tables = {"triton": {"address": triton}, "api": guards | model}
    settings = load_config(config, flags | tables, Role(role), instance)
    check_settings(Role(role), settings)
    address = settings.listen_address(Role(role))
    if role == Served.FRONTEND:
        # A front end that restarts must not stay down for one bad line, which it logs.
        check_exposure(settings.api, address.host, skip_bad_lines=True)
    ip, port = address.check_free("pass another address with --listen")
    if settings.metrics:
        Address.parse(settings.metrics).check_free("pass another with --metrics")
    if role == Served.FRONTEND:
        # The other roles become Envoy, and would import all this only to throw it away.
        from sdcp.app.api_server import serve_api

        asyncio.run(serve_api(settings, ip, port))
        return
    exec_envoy(
        envoy_config("sdcp.app.hosted:application", ip, port, required(settings.tls, "tls")),
        {ROLE_VARIABLE: role, CONFIG_VARIABLE: settings.model_dump_json()},
    )


def check_settings(role: Role, config: Config) -> None:
    config.check_needs(role)
    for files in config.mutual_tls().values():
        client_context(files)
    if role == Role.CACHE and config.store.ca:
        read_chain(config.store.ca)
    file = required(config.tls, "tls").cert
    check_holder(read_chain(file)[0], str(file), role, config.uri)
