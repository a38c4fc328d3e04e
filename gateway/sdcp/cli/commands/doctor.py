"""`sdcp doctor`."""

import asyncio
from pathlib import Path

from sdcp.adapters.tls import pem
from sdcp.cli.common import ConfigFile, out
from sdcp.cli.running_cluster import print_report
from sdcp.cluster.admin.instances import Instance, described_in, is_readable, running_in
from sdcp.cluster.doctor.cluster import check_cluster
from sdcp.cluster.doctor.machine import check_machine
from sdcp.cluster.home import Home
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.loading import load_config
from sdcp.cluster.settings.tls_files import read_chain
from sdcp.errors import UserError
from sdcp.protocol.wire.identity import Role


def doctor(config: ConfigFile = None) -> None:
    """Check certificates, reachability, versions and models, and say how to fix each fault."""
    if instances := (described_in(config) if config else []) or _without_tables(config):
        print_report(asyncio.run(check_cluster(instances, _caller(instances))))
    else:
        out.print("No cluster is running, so this checks what `sdcp up` needs.\n")
        print_report(check_machine(load_config(config)))


def _without_tables(file: Path | None) -> list[Instance]:
    """The one gateway that the settings are for, or else the local cluster's."""
    settings = load_config(file)
    if settings.tls:
        roles = pem.roles(read_chain(settings.tls.cert)[0])
        if len(roles) != 1 or roles[0] not in tuple(Role):
            raise UserError(f"{settings.tls.cert} names no role. Make one with `sdcp certs`.")
        return [Instance(roles[0], Role(roles[0]), settings, surely_here=True)]
    home = Home.from_environment()
    return running_in(home) if home.live_state() else []


def _caller(instances: list[Instance]) -> Config | None:
    """An operator if its key is here. Any gateway's certificate shows nearly as much."""
    able = [i for i in instances if i.is_here and i.config.tls and is_readable(i.config.tls.key)]
    return min(able, key=lambda instance: instance.role != Role.OPERATOR).config if able else None
