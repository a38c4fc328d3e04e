"""Turns a configuration into the processes of a local cluster, with their ports and files."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.home import Home, Member
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.deployments import Deployed, Deployments, LocalInstance, servers_of
from sdcp.cluster.local.preflight import find_etcd
from sdcp.cluster.local.watchdog import Watchdog
from sdcp.cluster.models.memory import HostMemory
from sdcp.cluster.models.repository import describe, write_repository, write_tokenizer
from sdcp.cluster.models.selection import Models
from sdcp.cluster.models.servers import ModelServer, check_gpus_have_room
from sdcp.cluster.settings.addresses import Address, free_loopback_address
from sdcp.cluster.settings.config import Api, Config, Etcd, Local, LocalModel, Triton
from sdcp.protocol.wire.identifiers import Role
from sdcp_models.checkpoints.engines import DEFAULT_VLLM_PYTHON, EngineName
from sdcp_models.checkpoints.start_cache import StartCache

HOST = "127.0.0.1"
OPERATOR_URI = "https://operator.invalid"


@dataclass(frozen=True, slots=True)
class Launch:
    member: Member
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    watchdog: Watchdog | None = None


class EtcdPorts(BaseModel):
    """etcd's peer ports, kept between runs because its members know each other by them."""

    version: Literal[1] = 1
    peers: list[int]


def child_environment() -> dict[str, str]:
    """Return our environment without the variables that would override a child's settings."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("SDCP_", "ETCD_"))}


class Plan:
    """The commands, ports, certificates and settings files of a local cluster's processes.

    etcd and each kind of Triton server trust a CA of their own, because neither checks roles.
    Under one CA, a drafter's certificate could write to the commit log.
    """

    def __init__(
        self,
        home: Home,
        config: Config,
        wanted: Sequence[Models[LocalModel]],
        earlier_pools_mb: Mapping[str, int] | None = None,
    ) -> None:
        self.launches: list[Launch] = []
        self._home = home
        self._taken = [config.api.port]
        shutil.rmtree(home.run, ignore_errors=True)
        home.run.mkdir(mode=0o700)
        triton_server.write_backends(home.run / "backends")
        self.local = local = config.local
        self.deployments = Deployments()
        instances = [new for models in wanted for new in self.deployments.add(Deployed(models))]
        self._first_servers = self.deployments.servers()
        self.memory = HostMemory(earlier_pools_mb)
        self.memory.size_pools(self._first_servers, len(instances) + local.other_processes)
        self._etcd = etcd = self._add_etcd(local.etcd_nodes)
        routers = [self._new_uri() for _ in range(local.routers)]
        caches = [self._new_uri() for _ in range(local.caches)]
        shared = {"routers": routers, "caches": caches, "local": Local()}
        self._shared = config.model_copy(update=shared | {"listen": None, "metrics": None})

        for number, uri in enumerate(routers, start=1):
            self._add_gateway(f"router-{number}", Role.ROUTER, uri, etcd=etcd)
        for number, uri in enumerate(caches, start=1):
            location = f"{config.store.location or home.cache}/cache-{number}"
            answers = config.store.answers or config.store.location or str(home.root)
            store = config.store.model_copy(update={"location": location, "answers": answers})
            self._add_gateway(f"cache-{number}", Role.CACHE, uri, store=store)
        for instance in instances:
            self._add_instance(instance)
        api = self._add_front_end(config.api, self._first_servers[0])

        tls = self._issue("gateways", "operator", Role.OPERATOR, OPERATOR_URI)
        self.operator = self._shared.model_copy(update={"tls": tls, "etcd": etcd, "api": api})
        self.operator.save(home.operator_config)

    def launches_for(self, instances: Sequence[LocalInstance]) -> list[Launch]:
        """Plan the processes of instances that were added to `deployments` after the start."""
        check_gpus_have_room(self._first_servers, servers_of(instances))
        self.memory.size_pools(servers_of(instances), len(instances), self.deployments.servers())
        self.launches = []
        for instance in instances:
            self._add_instance(instance)
        return self.launches

    def _add_front_end(self, api: Api, server: ModelServer) -> Api:
        """Plan the front end. Return the operator's API settings, which name the model's folder."""
        target, folder = server.checkpoint, self._home.run / "tokenizer"
        # The verifiers then find the files' digests in the start cache, and need not hash them.
        digest = target.weights_digest(StartCache(self._home.start_cache).file_digest)
        write_tokenizer(folder, target, model := describe(server, digest))
        api = api.model_copy(update={"model": str(folder), "name": api.name or target.name})
        self._add_gateway("frontend-1", Role.FRONTEND, api.url, api=api)
        shown = {"model": str(target.folder), "model_digest": api.model_digest or model.model}
        return api.model_copy(update=shown)

    def _add_instance(self, instance: LocalInstance) -> None:
        (name, server_name), metrics = instance.process_names, self._new_address()
        settings: dict[str, Any] = {"etcd": self._etcd} if instance.role == Role.VERIFIER else {}
        if server := instance.server:
            parameters = server.parameters(self.deployments.servers(), self.local.threads)
            parameters["kv_mb"] = self.memory.pool_mb(server)
            parameters["start_cache"] = self._home.start_cache
            if server.engine == EngineName.VLLM:
                parameters.setdefault("vllm_python", DEFAULT_VLLM_PYTHON)
            settings["triton"] = self._add_triton(server_name, server, parameters, metrics)
        else:
            settings["lookup_tokenizer"] = str(instance.target.folder)
        self._add_gateway(name, instance.role, self._new_uri(), metrics, **settings)

    def _new_port(self) -> int:
        self._taken.append(port := free_loopback_address(self._taken).port)
        return port

    def _new_address(self) -> str:
        return f"{HOST}:{self._new_port()}"

    def _new_uri(self) -> str:
        return f"https://{self._new_address()}"

    def _issue(self, authority: str, name: str, role: str, uri: str) -> TlsFiles:
        return Authority(self._home.certs / authority).issue(name, role, uri)

    def _add_gateway(
        self, name: str, role: Role, uri: str, metrics: str | None = None, **settings: Any
    ) -> None:
        tls = self._issue("gateways", name, role, uri)
        own = {"tls": tls, "uri": None if role == Role.FRONTEND else uri, **settings}
        file = self._shared.model_copy(update=own).save(self._home.run / f"{name}.toml")
        command = [sys.executable, "-P", "-m", "sdcp", "serve", role, "--config", str(file)]
        # The metrics address is a flag, because a second front end may use the same file.
        metrics = metrics or self._new_address()
        member = _member(name, role, uri, tls, metrics)
        self.launches.append(Launch(member, [*command, "--metrics", metrics]))

    def _add_triton(
        self, name: str, server: ModelServer, parameters: Mapping[str, object], gateway_metrics: str
    ) -> Triton:
        model, number, port = server.kind, server.number, self._new_port()
        uri, repository = f"https://{HOST}:{port}", self._home.triton_repository(name)
        shutil.rmtree(repository, ignore_errors=True)  # A scale-down may have left one.
        write_repository(repository, model, parameters)
        tls = self._issue(f"triton-{model}", name, "triton", uri)
        command = triton_server.command(repository, self._home.run / "backends", port, tls)
        client = self._issue(f"triton-{model}", f"client-{number}", "client", OPERATOR_URI)
        triton = Triton(address=f"{HOST}:{port}", tls=client)
        watchdog = Watchdog(triton, model, gateway_metrics, self._shared.timing)
        member = _member(name, "triton", uri, tls)
        self.launches.append(Launch(member, command, triton_server.environment(), watchdog))
        return triton

    def _add_etcd(self, nodes: int) -> Etcd:
        folder = self._home.etcd / f"{nodes}-node"
        peers = {
            f"etcd-{number}": f"https://{HOST}:{port}"
            for number, port in enumerate(self._etcd_peer_ports(folder, nodes), start=1)
        }
        uris = [self._new_uri() for _ in peers]
        for (name, peer_uri), uri in zip(peers.items(), uris, strict=True):
            tls = self._issue("etcd", name, "etcd", uri)
            command = [
                find_etcd(),
                f"--name={name}",
                f"--data-dir={folder / name}",
                f"--listen-client-urls={uri}",
                f"--advertise-client-urls={uri}",
                f"--listen-peer-urls={peer_uri}",
                f"--initial-advertise-peer-urls={peer_uri}",
                f"--initial-cluster={','.join(f'{n}={u}' for n, u in peers.items())}",
                "--pre-vote",
                "--snapshot-count=10000",  # etcd keeps this many entries in memory.
                "--logger=zap",
                "--log-level=warn",
            ]
            for side in ("--", "--peer-"):
                command += [f"{side}cert-file={tls.cert}", f"{side}key-file={tls.key}"]
                command += [f"{side}trusted-ca-file={tls.ca}", f"{side}client-cert-auth"]
            self.launches.append(Launch(_member(name, "etcd", uri, tls), command))
        client = self._issue("etcd", "client", "client", OPERATOR_URI)
        return Etcd(endpoints=[uri.removeprefix("https://") for uri in uris], tls=client)

    def _etcd_peer_ports(self, folder: Path, nodes: int) -> Sequence[int]:
        file = folder / "ports.json"
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            ports = EtcdPorts(peers=[self._new_port() for _ in range(nodes)])
            file.write_text(ports.model_dump_json(), encoding="utf-8")
        peers = EtcdPorts.model_validate_json(file.read_bytes()).peers
        for port in peers:
            Address(HOST, port).check_free(f"delete {folder} and the stored sessions in it")
        self._taken += peers
        return peers


def _member(name: str, role: str, uri: str, tls: TlsFiles, metrics: str | None = None) -> Member:
    return Member(name=name, role=role, uri=uri, cert=tls.cert, key=tls.key, metrics=metrics)
