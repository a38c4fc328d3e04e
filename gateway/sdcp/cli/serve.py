"""`sdcp serve`."""

import asyncio
import gc
import signal
import socket
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlsplit

import typer
from aiohttp import web

from sdcp.adapters.envoy import envoy_config, exec_envoy
from sdcp.cli.common import AllowUnauthenticated, ApiKeys, ConfigFile, TlsCert, TlsKey, api_guards
from sdcp.cli.wiring import (
    CONFIG_VARIABLE,
    ROLE_VARIABLE,
    build_node,
    check_settings,
    start_logging,
    start_monitor,
)
from sdcp.cluster.config import Config, load_config, required
from sdcp.cluster.exposure import check_exposure, read_keys, server_context
from sdcp.cluster.models import fetch
from sdcp.cluster.named_weights import named_digest
from sdcp.cluster.preflight import check_port, listen_on
from sdcp.protocol.identity import Role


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
    api_keys: ApiKeys = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_unauthenticated: AllowUnauthenticated = False,
) -> None:
    """Run one gateway in the foreground. SIGTERM hands its sessions on, then stops it."""
    flags = {"uri": uri, "listen": listen, "routers": router or None, "caches": cache or None}
    flags["metrics"] = metrics
    guards = api_guards(api_keys, tls_cert, tls_key, allow_unauthenticated)
    tables = {"triton": {"address": triton}, "api": guards}
    settings = load_config(config, flags | tables, Role(role), instance)
    check_settings(Role(role), settings)
    default = settings.api.url if role == Served.FRONTEND else required(settings.uri, "uri")
    address = urlsplit(f"//{settings.listen}" if settings.listen else default)
    host, port = address.hostname or "", address.port or 443
    if role == Served.FRONTEND:
        check_exposure(settings.api, host)
    ip = check_port(host, port, "pass another address with --listen")
    if settings.metrics:
        monitor = urlsplit(f"//{settings.metrics}")
        check_port(monitor.hostname or "", monitor.port or 0, "pass another with --metrics")
    if role == Served.FRONTEND:
        start_logging()
        asyncio.run(_serve_api(settings, ip, port))
        return
    exec_envoy(
        envoy_config("sdcp.cli.hosted:application", ip, port, required(settings.tls, "tls")),
        {ROLE_VARIABLE: role, CONFIG_VARIABLE: settings.model_dump_json()},
    )


async def _serve_api(settings: Config, host: str, port: int) -> None:
    # Imported here, because transformers takes a second that no other command needs.
    from sdcp.frontend.access import Keys
    from sdcp.frontend.api import Api
    from sdcp.frontend.service import AnswerService
    from sdcp.frontend.target import TargetTracker
    from sdcp.frontend.vocabulary import Vocabulary

    checkpoint = fetch(settings.api.model, weights=False)
    name, vocabulary = settings.api.name or checkpoint.name, Vocabulary(checkpoint.folder)
    node = build_node(settings)
    tokenizer = bytes.fromhex(checkpoint.tokenizer_digest())
    target = TargetTracker(tokenizer, named_digest(settings.api, checkpoint))
    service = AnswerService(node, name, vocabulary, target, settings.api.cache_scope == "cluster")
    api = Api(node, service, Keys(read_keys(settings.api)))
    runner = web.AppRunner(
        api.application(),
        handler_cancellation=True,  # a client that hangs up cancels its session
        access_log=None,
        shutdown_timeout=settings.timing.drain_s,
        keepalive_timeout=settings.timing.idle_s,  # which also ends headers that never finish
    )
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    gc.freeze()  # Each full collection would pause every stream to walk the imported modules.
    await runner.setup()
    tls = server_context(settings.api)
    listener = listen_on(host, port)
    # The kernel then drops a client that takes none of its response.
    unread_ms = min(round(1000 * settings.timing.abandon_s), 2**31 - 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, unread_ms)
    await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
    await start_monitor(Role.FRONTEND, settings, api)
    await stop.wait()
    await runner.cleanup()
