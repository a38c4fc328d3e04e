"""Runs the front end, for `sdcp serve frontend`."""

import asyncio
import gc
import resource
import signal
import socket

from aiohttp import web

from sdcp.app.model_loading import model_of_catalogue, model_of_settings
from sdcp.app.wiring import build_node, start_logging, start_monitor
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.api_security import read_keys, server_context
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.key_file import FollowedKeys
from sdcp.errors import UserError
from sdcp.frontend.catalogue.served_models import ServedModels
from sdcp.frontend.server.api import Api
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Conventions
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import Keys
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime import tracing
from sdcp.runtime.node import Node

_LAST_WRITES_S = 1  # `Api` has waited for the requests in progress before this time starts.


async def serve_api(settings: Config, host: str, port: int) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # There are no keys to reload yet.
    # Each request in the queue holds a connection, and the usual soft limit is only 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    start_logging()
    tracing.start(Role.FRONTEND, f"{socket.gethostname()}:{port}")
    node = build_node(settings)
    shards = Shards(node, settings.shards, settings.draining_shards)
    conventions = Conventions(
        share_across_keys=settings.api.cache_scope == "cluster",
        separate_reasoning=settings.api.separate_reasoning,
    )
    service = AnswerService(node, await _served_models(settings, node, shards), shards, conventions)
    keys, keys_file = Keys(read_keys(settings.api)), settings.api.keys_file
    followed = FollowedKeys(keys_file, keys.replace) if keys_file else None
    own_names = [host, settings.api.host, Address.parse(settings.uri or "").host]
    hosts = [*settings.api.allowed_hosts, *own_names]
    api = Api(node, service, keys, settings.api.cors_origins, settings.api.access_log, hosts)
    runner = web.AppRunner(
        api.application(),
        handler_cancellation=True,  # a client that hangs up stops its answer at once
        access_log=None,
        shutdown_timeout=_LAST_WRITES_S,
        keepalive_timeout=settings.timing.idle_s,  # This also times out unfinished headers.
    )
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():  # A second signal says not to wait for the answers to finish.
            service.open.interrupt()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    reload = followed.catch_up if followed else lambda: None
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    gc.freeze()  # Each full collection would pause every stream to walk the imported modules.
    await runner.setup()
    tls = server_context(settings.api)
    listener = Address(host, port).listen()
    # The kernel then drops a client that takes none of its response.
    unread_ms = min(round(1000 * settings.timing.abandon_s), 2**31 - 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, unread_ms)
    await web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN).start()
    await start_monitor(Role.FRONTEND, settings, api)
    await stop.wait()
    await runner.cleanup()
    tracing.flush()


async def _served_models(settings: Config, node: Node, shards: Shards) -> ServedModels:
    """Load the settings' models. One may fail to load if the catalogue overrides its name."""
    models, faults = [], {}
    names = {model.served_name: model for model in settings.api.all_models()}
    for name, model in names.items():
        try:
            models.append(model_of_settings(model))
        except UserError as error:
            faults[name] = str(error)
    served = ServedModels(node, shards, models, model_of_catalogue, default=next(iter(names)))
    await served.prepare()
    if left := [fault for name, fault in faults.items() if not served.is_in_catalogue(name)]:
        raise UserError("\n".join(left))
    return served
