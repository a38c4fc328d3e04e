"""The gateways that a file or the local cluster describes, as seen from this machine."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sdcp.adapters.tls import pem
from sdcp.cluster.home import Home, Member
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.config import Api, Config, required
from sdcp.cluster.settings.layers import build
from sdcp.cluster.settings.loading import instance_configs, load_config
from sdcp.cluster.settings.settings_file import SettingsFile
from sdcp.cluster.settings.tls_files import read_chain
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role


def is_readable(file: Path) -> bool:
    return os.access(file, os.R_OK)


@dataclass(frozen=True)
class Instance:
    name: str
    role: Role
    config: Config
    surely_here: bool = False

    @property
    def host(self) -> str:
        if self.config.uri:
            return Address.parse(self.config.uri).host
        return "127.0.0.1" if self._api_address.is_wildcard else self._api_address.host

    @cached_property
    def is_here(self) -> bool:
        """Whether the gateway runs on this machine, so that its paths and loopback apply here."""
        if self.surely_here:
            return True
        if self.role == Role.OPERATOR:
            return self.config.tls is not None and is_readable(self.config.tls.key)
        with suppress(OSError, UnicodeError), Address(self.host, 0).listen():
            return True
        return False

    @property
    def api(self) -> Api:
        """A front end's API settings, with the host and port at which we can reach it."""
        address = {"host": self.host, "port": self._api_address.port}
        return self.config.api.model_copy(update=address)

    @property
    def uri(self) -> str:
        return self.api.url if self.role == Role.FRONTEND else required(self.config.uri, "uri")

    def reach(self, address: str) -> str | None:
        """Return where we can dial a gateway's HOST:PORT, or None if it is another's loopback."""
        if (parsed := Address.parse(address)).is_wildcard:
            return str(Address(self.host, parsed.port))
        return None if parsed.is_loopback and not self.is_here else address

    def member(self) -> Member:
        tls = required(self.config.tls, f"instances.{self.name}.tls")
        files = {"cert": tls.cert, "key": tls.key}
        return Member(
            name=self.name, role=self.role, uri=self.uri, metrics=self.config.metrics, **files
        )

    @property
    def _api_address(self) -> Address:
        return self.config.listen_address(Role.FRONTEND)


def described_in(path: Path) -> list[Instance]:
    """Return a gateway for each `[instances.NAME]` table of a settings file."""
    file = SettingsFile(path)
    configs = instance_configs(file)
    return [Instance(name, role, _usable(role, configs[name])) for name, role in file.roles.items()]


def _usable(role: Role, config: Config) -> Config:
    """Drop etcd from an operator's settings if this machine has no key for it."""
    etcd_tls = config.mutual_tls().get("etcd")
    if role == Role.OPERATOR and etcd_tls and not is_readable(etcd_tls.key):
        return config.model_copy(update={"etcd": None})
    return config


def _running_in(home: Home) -> list[Instance]:
    def instance(name: str, role: Role, metrics: str | None = None) -> Instance:
        config = build(Config, [SettingsFile(home.run / f"{name}.toml").shared])
        return Instance(name, role, config.model_copy(update={"metrics": metrics}), True)

    members = [member for member in home.running_state().members if member.role in tuple(Role)]
    gateways = [instance(member.name, Role(member.role), member.metrics) for member in members]
    return [*gateways, instance("operator", Role.OPERATOR)]


def find_instances(file: Path | None) -> list[Instance]:
    """Return the gateways that the settings describe, or else those of the local cluster."""
    if file and (instances := described_in(file)):
        return instances
    settings = load_config(file)
    if settings.tls:
        roles = pem.roles(read_chain(settings.tls.cert)[0])
        if len(roles) != 1 or roles[0] not in tuple(Role):
            raise UserError(f"{settings.tls.cert} names no role. Make one with `sdcp certs`.")
        return [Instance(roles[0], Role(roles[0]), settings, surely_here=True)]
    home = Home.from_environment()
    return _running_in(home) if home.live_state() else []
