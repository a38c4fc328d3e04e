"""Starts one gateway for `sdcp serve`, after checking its settings, files and ports."""

import asyncio

from sdcp.adapters.server.envoy import envoy_config, exec_envoy
from sdcp.cluster.doctor.certificates import check_holder
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.api_security import check_exposure
from sdcp.cluster.settings.config import CONFIG_VARIABLE, ROLE_VARIABLE, Config, required
from sdcp.cluster.settings.tls_files import client_context, read_chain
from sdcp.protocol.wire.identifiers import Role


def run_gateway(role: Role, settings: Config) -> None:
    """Serve until stopped. A front end runs in this process, and any other role becomes Envoy."""
    check_settings(role, settings)
    address = settings.listen_address(role)
    if role == Role.FRONTEND:
        # A front end that restarts must not stay down for one bad line, which it logs.
        check_exposure(settings.api, address.host, skip_bad_lines=True)
    ip, port = address.check_free("pass another address with --listen")
    if settings.metrics:
        Address.parse(settings.metrics).check_free("pass another with --metrics")
    if role == Role.FRONTEND:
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
