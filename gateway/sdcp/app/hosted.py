"""The module that Envoy imports once `sdcp serve` has become it."""

import os
from urllib.parse import urlsplit

from sdcp.adapters.server.hosted import Application
from sdcp.app.wiring import build_gateway, start_logging, start_monitor
from sdcp.cluster.settings.config import CONFIG_VARIABLE, ROLE_VARIABLE, Config, required
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.limits import MAX_MESSAGE_BYTES, MAX_OBJECT_BYTES
from sdcp.runtime import tracing
from sdcp.runtime.ports import Gateway

start_logging()
_role = Role(os.environ[ROLE_VARIABLE])
_config = Config.model_validate_json(os.environ[CONFIG_VARIABLE])
tracing.start(_role, _config.uri or "")


async def _start() -> Gateway:
    gateway = build_gateway(_role, _config)
    gateway.start()
    await start_monitor(_role, _config, gateway)
    return gateway


application = Application(
    _start,
    base_path=urlsplit(required(_config.uri, "uri")).path,
    max_body_bytes=MAX_OBJECT_BYTES if _role == Role.CACHE else MAX_MESSAGE_BYTES,
    receive_s=_config.timing.receive_s,
)
