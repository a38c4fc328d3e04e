"""An operator's client for a running cluster's routers, gateways and commit logs."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import starmap
from typing import Any, Self

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sdcp.adapters.etcd import EtcdStore
from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.instances import Instance
from sdcp.cluster.home import Member, triton_name
from sdcp.cluster.settings.api_trust import own_trust
from sdcp.cluster.settings.config import Config, required
from sdcp.cluster.settings.tls_files import client_context
from sdcp.protocol.extensions.resources import Usage
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Status
from sdcp.protocol.wire.problems import Problem
from sdcp.roles.commit_log import CommitLogs, template_of
from sdcp.rpc.peers import Client, RouterClient, Routers

log = logging.getLogger(__name__)


class AdminClient:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.tls = required(config.tls, "tls")
        client_context(self.tls)  # This raises clearer errors than the transport does.
        self._timeout_s = config.timing.call_timeout_s
        self.transport = Http2Transport(self.tls)
        self.routers = Routers(self.transport, config.routers, self._timeout_s)
        self._store: EtcdStore | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._store:
            await self._store.close()

    @cached_property
    def logs(self) -> CommitLogs:
        etcd = required(self.config.etcd, "etcd")
        self._store = EtcdStore(etcd.endpoints, etcd.tls, self._timeout_s)
        return CommitLogs(self._store, self.config.name)

    async def usage(self, member: Member | Instance) -> Usage | None:
        """Return a member's load, or None if it does not answer or its process does not run."""
        try:
            if member.role == Role.FRONTEND:
                return await self.frontend_usage(member)
            if member.role in tuple(Role):
                return await Client(self.transport, member.uri, self._timeout_s).usage()
        except (Problem, aiohttp.ClientError, TimeoutError):
            return None
        return Usage() if isinstance(member, Member) and _is_running(member) else None

    async def _model_is_up(self, member: Member | Instance) -> bool | None:
        if isinstance(member, Member):
            address = member.metrics
        else:
            address = member.config.metrics and member.reach(member.config.metrics)
        if address and member.role in (Role.VERIFIER, Role.DRAFTER):
            return await model_is_up(address, self._timeout_s)
        return None

    async def describe(self, members: Sequence[Member | Instance]) -> dict[str, Any]:
        """Return the members' state, as `sdcp status --json` prints it."""
        usages, models_up = await asyncio.gather(
            asyncio.gather(*map(self.usage, members)),
            asyncio.gather(*map(self._model_is_up, members)),
        )
        instances = list(map(_describe_member, members, usages, models_up))
        # A Triton server that is loading or has hung still has a process, but it is not up.
        silent = [triton_name(i["name"]) for i in instances if i["model_up"] is False]
        for instance in instances:
            instance["up"] &= not (instance["role"] == "triton" and instance["name"] in silent)
        apis = [member.uri for member in members if member.role == Role.FRONTEND]
        return {
            "api": apis[0] if apis else None,
            "ca": str(self.tls.ca),
            "commit_log": template_of(self.config.name),
            "instances": instances,
        }

    async def not_ready(self, members: Sequence[Member]) -> list[str]:
        """Name the members that do not answer, or that some router has yet to hear from."""
        usages = await asyncio.gather(*map(self.usage, members))
        waiting = [member for member, usage in zip(members, usages, strict=True) if not usage]
        try:
            await self.logs.store.get(self.logs.root)
        except Problem:
            waiting += [member for member in members if member.role == "etcd"]
        reporting = [m for m in members if m.role in (Role.DRAFTER, Role.VERIFIER)]
        for router in self.config.routers:
            statuses: Sequence[Status] = []
            with suppress(Problem):
                statuses = await RouterClient(self.transport, router, self._timeout_s).instances()
            known = {status.instance for status in statuses}
            waiting += [member for member in reporting if member.uri not in known]
        return [member.name for member in members if member in waiting]

    async def instances(self) -> list[Status]:
        """List the verifiers and drafters of all shards. Only the first shard must answer."""

        async def of_shard(name: str, uris: Sequence[str]) -> list[Status]:
            try:
                return await Routers(self.transport, uris, self._timeout_s).instances()
            except Problem as problem:
                log.warning("The instances of the shard %s are left out: %s", name, problem)
                return []

        others = starmap(of_shard, self.config.shards.items())
        lists = await asyncio.gather(self.routers.instances(), *others)
        return [status for statuses in lists for status in statuses]

    async def frontend_usage(self, member: Member | Instance) -> Usage:
        config = member.config if isinstance(member, Instance) else self.config
        requests = (await self.frontend_health(member, must_be_well=True))["requests"]
        return Usage(load=min(100, 100 * requests // config.limits.requests), sessions=requests)

    async def frontend_health(
        self, member: Member | Instance, must_be_well: bool
    ) -> dict[str, Any]:
        config = member.config if isinstance(member, Instance) else self.config
        # A front end on another machine has no certificate file here to pin.
        is_remote = isinstance(member, Instance) and not member.is_here
        trust = is_remote or own_trust(config.api)
        url, timeout = f"{member.uri}/health", aiohttp.ClientTimeout(self._timeout_s)
        async with aiohttp.request("GET", url, ssl=trust, timeout=timeout) as response:
            if must_be_well:
                response.raise_for_status()
            return dict(await response.json())


async def read_metric(address: str, name: str, timeout_s: float) -> list[Sample]:
    """Return a metric's samples from a gateway's metrics port, or none if it does not answer."""
    url, timeout = f"http://{address}/metrics", aiohttp.ClientTimeout(timeout_s)
    with suppress(aiohttp.ClientError, TimeoutError, ValueError):
        async with aiohttp.request("GET", url, timeout=timeout) as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families if family.name == name for sample in family.samples]
    return []


async def model_is_up(metrics_address: str, timeout_s: float) -> bool | None:
    """Return whether a gateway says that its model answers, or None if it cannot be asked."""
    samples = await read_metric(metrics_address, "sdcp_model_up", timeout_s)
    return all(sample.value for sample in samples) if samples else None


def _is_running(member: Member) -> bool:
    """Tell whether a member's process is alive, and neither it nor a child of it is paused."""
    with suppress(psutil.Error):
        if process := member.find():
            return all(p.status() != psutil.STATUS_STOPPED for p in [process, *process.children()])
    return False


def _describe_member(
    which: Member | Instance, usage: Usage | None, model_up: bool | None
) -> dict[str, Any]:
    member = which.member() if isinstance(which, Instance) else which
    figures = (usage or Usage()).model_dump()
    return {
        **member.model_dump(mode="json", exclude={"process"}),
        "pid": process.pid if (process := member.find()) else None,
        "up": usage is not None,
        "model_up": model_up,
        **{name: v.hex() if isinstance(v, bytes) else v for name, v in figures.items()},
    }
