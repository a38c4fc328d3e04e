"""Runs the front end, for `sdcp serve frontend`."""

import asyncio
import gc
import logging
import signal
import socket

from aiohttp import web

from sdcp.cli.wiring import build_node, start_logging, start_monitor
from sdcp.cluster.chat_template import read_chat_template
from sdcp.cluster.config import Config
from sdcp.cluster.exposure import follow_keys, read_keys, server_context
from sdcp.cluster.models import fetch, using
from sdcp.cluster.named_weights import named_digest
from sdcp.cluster.preflight import listen_on
from sdcp.errors import UserError
from sdcp.frontend.access import Keys
from sdcp.frontend.api import Api
from sdcp.frontend.defaults import Defaults
from sdcp.frontend.planning import Conventions
from sdcp.frontend.service import AnswerService
from sdcp.frontend.target import TargetTracker
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol.identity import Role
from sdcp_models.interface.checkpoint import GENERATION_CONFIG, Checkpoint

log = logging.getLogger(__name__)


async def serve_api(settings: Config, host: str, port: int) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are keys to reload
    start_logging()
    checkpoint = fetch(settings.api.model, weights=False)
    with using(checkpoint.name):
        defaults = _defaults(settings, checkpoint)
        vocabulary = _vocabulary(settings, checkpoint)
    name, node = settings.api.name or checkpoint.name, build_node(settings)
    target = TargetTracker(
        bytes.fromhex(checkpoint.tokenizer_digest()),
        named_digest(settings.api, checkpoint),
        bytes.fromhex(checkpoint.vocabulary_digest()),
        settings.api.max_model_len,
    )
    conventions = Conventions(
        share_across_keys=settings.api.cache_scope == "cluster",
        separate_reasoning=settings.api.separate_reasoning,
        counts_prediction=settings.api.prediction_tokens == "openai",
        defaults=defaults,
    )
    service = AnswerService(node, name, vocabulary, target, conventions)
    keys, keys_file = Keys(read_keys(settings.api)), settings.api.keys_file
    followed = follow_keys(keys_file, keys.replace) if keys_file else None
    api = Api(node, service, keys, settings.api.cors_origins, settings.api.access_log)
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
    reload = followed.catch_up if followed else lambda: None
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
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


def _defaults(settings: Config, checkpoint: Checkpoint) -> Defaults:
    stored = checkpoint.generation_config()  # A damaged one would also lose the stop tokens.
    try:
        defaults = Defaults.of(stored if settings.api.generation_config == "auto" else {})
    except ValueError as error:
        advice = "Mend it, or pass --generation-config off."
        raise UserError(f"In {checkpoint.folder / GENERATION_CONFIG}, {error} {advice}") from error
    if defaults != Defaults():
        log.info("from %s: %s", GENERATION_CONFIG, defaults)
    return defaults


def _vocabulary(settings: Config, checkpoint: Checkpoint) -> Vocabulary:
    template = read_chat_template(settings.api)
    vocabulary = Vocabulary(checkpoint.folder, template, checkpoint.vocab())
    if template is not None:
        fault = vocabulary.chat_template.fault() if vocabulary.chat_template else "It is empty."
        if fault:
            raise UserError(f"Cannot use {settings.api.chat_template} as a chat template. {fault}")
    return vocabulary
