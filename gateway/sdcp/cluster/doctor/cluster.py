"""Checks of a whole cluster: each part, and whether the parts fit together."""

import asyncio
from collections.abc import Sequence

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.admin.instances import Instance, is_readable
from sdcp.cluster.admin.models import describe_models
from sdcp.cluster.doctor import gateway, stores
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.doctor.triton import SAME_TOKENIZER, check_model
from sdcp.cluster.models.download import fetch
from sdcp.errors import UserError
from sdcp.protocol.rules.features import suits
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import StatusRole
from sdcp.protocol.wire.problems import Forbidden, Problem
from sdcp.roles.commit_log import root_of
from sdcp.rpc.peers import RouterClient


async def check_cluster(instances: Sequence[Instance]) -> Report:
    report = Report()
    for instance in instances:
        gateway.check_files(report, instance)
    able = [i for i in instances if i.is_here and i.config.tls and is_readable(i.config.tls.key)]
    with report.checking("cluster"):
        if not able:
            raise UserError(
                "No key for calling the gateways is on this machine. Add a table with "
                'role = "operator" to the file, and put its certificate here.'
            )
        # An operator's certificate shows the most, and any gateway's shows nearly as much.
        caller = min(able, key=lambda instance: instance.role != Role.OPERATOR)
        async with AdminClient(caller.config) as admin:
            await _Survey(report, admin, instances).run()
    return report


class _Survey:
    def __init__(self, report: Report, admin: AdminClient, instances: Sequence[Instance]) -> None:
        self._report = report
        self._admin = admin
        self._wait_s = admin.config.timing.call_timeout_s
        self._instances = instances
        self._gateways = [i for i in instances if i.role != Role.OPERATOR]
        self._names = {i.config.uri: i.name for i in self._gateways}
        self._answering: set[str] = set()
        self._versions: dict[str, str] = {}
        self._targets: dict[str, str] = {}
        self._identities: dict[str, str] = {}
        self._tokenizers: dict[str, str] = {}
        self._front_end_vocabularies: dict[str, str] = {}

    async def run(self) -> None:
        config = self._admin.config
        listed = dict.fromkeys(config.routers, Role.ROUTER)
        listed |= dict.fromkeys(config.caches, Role.CACHE)
        await asyncio.gather(
            *map(self._gateway, self._gateways),
            *map(self._dependencies, self._gateways),
            *(self._call(uri, role, uri) for uri, role in listed.items() if uri not in self._names),
            self._etcd(),
        )
        await asyncio.gather(*(self._router(r) for r in config.routers if r in self._answering))
        agree = self._report.agree
        agree("versions", _sorted(self._versions), "Finish the upgrade.", "warning")
        if not await self._several_models():
            fix = "Give every verifier's Triton the same weights, or use `sdcp model add`."
            agree("targets", _sorted(self._targets), fix)
            fix = "One name needs one configuration and arithmetic: see `sdcp model list --json`."
            agree("identities", _sorted(self._identities), fix)
            agree("tokenizers", _sorted(self._tokenizers), SAME_TOKENIZER)

    async def _several_models(self) -> bool:
        """Check each served model, or return False if only the settings' one model exists."""
        admin, report = self._admin, self._report
        try:
            catalogue = await admin.routers.catalogue()
            if not (admin.config.api.models or catalogue.models):
                return False
            statuses = await admin.instances()
        except Problem:
            return False
        for row in describe_models(admin.config.api, catalogue, statuses):
            weights = f"{row['verifiers']} verifiers have the weights {(row['digest'] or '?')[:12]}"
            if row["name"] and row["verifiers"]:
                report.add("ok", "models", f"{row['name']}: {weights}")
            elif row["name"]:
                report.add("FAULT", "models", f"{row['name']}: {weights}. Start one, or remove it.")
            else:
                advice = "Name them with `sdcp model add`, or stop those once their answers end."
                report.add("warning", "models", f"{weights}, which no name stands for. {advice}")
        verifiers = [status for status in statuses if status.role == StatusRole.VERIFIER]
        for status in statuses:
            if status.role == StatusRole.DRAFTER and not suits(status, verifiers):
                name = self._names.get(status.instance, status.instance)
                report.add("warning", name, f"It suits no verifier. {SAME_TOKENIZER}")
        return True

    async def _call(self, name: str, role: Role, uri: str) -> None:
        with self._report.checking(name):
            await gateway.check_answers(self._report, self._admin, name, role, uri)
            self._answering.add(uri)

    async def _gateway(self, instance: Instance) -> None:
        with self._report.checking(instance.name):
            if instance.role == Role.FRONTEND:
                await gateway.check_api(self._report, self._admin, instance)
            else:
                await self._call(instance.name, instance.role, instance.uri)
                if instance.uri not in self._answering:
                    return
            if version := await gateway.read_version(self._report, instance):
                self._versions[instance.name] = version

    async def _dependencies(self, instance: Instance) -> None:
        with self._report.checking(instance.name):
            if instance.role == Role.CACHE:
                await stores.check_store(self._report, instance)
            elif instance.role == Role.FRONTEND and instance.is_here:
                checkpoint = await asyncio.to_thread(fetch, instance.config.api.model, False)
                self._tokenizers[instance.name] = checkpoint.tokenizer_digest()
                self._front_end_vocabularies[instance.name] = checkpoint.vocabulary_digest()
            elif instance.role in (Role.VERIFIER, Role.DRAFTER):
                await self._triton(instance)

    async def _triton(self, instance: Instance) -> None:
        name, triton = instance.name, instance.config.triton
        if triton is None:
            return
        has_key = instance.is_here or not triton.tls or is_readable(triton.tls.key)
        if not (has_key and instance.reach(triton.address)):
            self._report.add("skipped", name, f"its Triton can be tried only on {instance.host}")
            return
        kind = "target" if instance.role == Role.VERIFIER else "draft"
        info = await check_model(self._report, name, triton, kind, instance.config.timing)
        self._note(name, instance.role, info.model, info.tokenizer)

    def _note(self, name: str, role: Role, model: bytes, tokenizer: bytes) -> None:
        self._tokenizers.setdefault(name, tokenizer.hex())
        if role == Role.VERIFIER:
            self._targets.setdefault(name, model.hex())

    async def _etcd(self) -> None:
        configs = [self._admin.config, *(i.config for i in self._instances if i.is_here)]
        if not (etcd := next((config.etcd for config in configs if config.etcd), None)):
            self._report.add("skipped", "etcd", "no instance on this machine uses it")
            return
        root = root_of(self._admin.config.name)

        async def check(endpoint: str) -> None:
            with self._report.checking("etcd"):
                await stores.check_etcd(self._report, endpoint, etcd.tls, root, self._wait_s)

        await asyncio.gather(*map(check, etcd.endpoints))

    async def _router(self, uri: str) -> None:
        """Check what a router knows, which includes instances that we cannot reach ourselves."""
        name = self._names.get(uri, uri)
        try:
            statuses = await RouterClient(self._admin.transport, uri, self._wait_s).instances()
        except Forbidden:
            self._report.add("skipped", name, "its instances are not told to this role")
            return
        except Problem as problem:
            self._report.add("FAULT", name, f"It lists no instances ({problem}). Read its log.")
            return
        for status in statuses:
            role = Role.VERIFIER if status.role == StatusRole.VERIFIER else Role.DRAFTER
            if status.model and status.tokenizer:
                holder = self._names.get(status.instance, status.instance)
                self._note(holder, role, status.model, status.tokenizer)
                if status.identity:
                    self._identities[holder] = status.identity.hex()
                for front_end, vocabulary in self._front_end_vocabularies.items():
                    if status.vocabulary == bytes.fromhex(vocabulary):
                        self._tokenizers[front_end] = status.tokenizer.hex()
        if not any(status.role == StatusRole.VERIFIER for status in statuses):
            self._report.add("FAULT", name, "It knows no verifier. Start one.")
        unheard = self._answering - {status.instance for status in statuses}
        for instance in self._gateways:
            if instance.role in (Role.VERIFIER, Role.DRAFTER) and instance.config.uri in unheard:
                text = f"{name} does not hear from it. Check its Triton, and that it reaches {uri}."
                self._report.add("FAULT", instance.name, text)


def _sorted(values: dict[str, str]) -> dict[str, str]:
    return dict(sorted(values.items()))
