"""The router's parts, its routes and its periodic work.

A router keeps nothing that etcd lacks, so any router can answer any call.
"""

from contextlib import suppress

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.extensions.resources import Instances, Locations, Usage
from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.wire.identifiers import Peer, Role, to_base64url
from sdcp.protocol.wire.messages import Action, Event, SessionState, Status, StatusRole
from sdcp.protocol.wire.problems import Forbidden, NotFound, SessionClosed
from sdcp.roles.cache_client.caches import Caches
from sdcp.roles.cache_client.objects import Objects
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.router.allowances import Accounts
from sdcp.roles.router.instances.catalogue import StoredCatalogue
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.instances.selection import Selection
from sdcp.roles.router.placements import Placements
from sdcp.roles.router.resting.archiver import Archiver
from sdcp.roles.router.resting.at_rest import AtRest
from sdcp.roles.router.resting.janitor import Janitor
from sdcp.roles.router.resting.stored_sessions import StoredSessions
from sdcp.roles.router.resting.suspension import Suspension
from sdcp.roles.router.running.assigner import Assigner
from sdcp.roles.router.running.checks import Checks
from sdcp.roles.router.running.failover import Failover
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.roles.router.session_calls import SessionCalls
from sdcp.roles.router.work_sharing import WorkSharing
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Entry, Request, Response

_SCANS_PER_CHECK = 5
_RENEWALS_PER_TTL = 3


class Router:
    def __init__(self, node: Node, logs: CommitLogs) -> None:
        self._node = node
        self._logs = logs
        self._following = False
        self._registry = registry = Registry(node, logs.store, f"{logs.routing}instances/")
        self._catalogue = StoredCatalogue(logs.store, f"{logs.routing}catalogue")
        self._sharing = sharing = WorkSharing(node, logs.store, f"{logs.routing}routers/")
        self._placements = placements = Placements(logs)
        self._accounts = Accounts()
        selection = Selection(registry, self._catalogue, node.limits.cpu_chunk)
        objects = Objects(node, caches := Caches(node))
        failover = Failover(node, registry, selection, placements, objects)
        assigner = Assigner(node, registry, selection, placements, objects)
        self._reconciler = reconciler = Reconciler(node, placements, failover, assigner)
        self._checks = Checks(node, registry, sharing, placements, reconciler)
        self._suspension = suspension = Suspension(node, placements, selection, reconciler, sharing)
        self._stored = StoredSessions(node, logs, caches, sharing)
        self._at_rest = at_rest = AtRest(node, placements, reconciler, self._stored)
        self._archiver = Archiver(node, placements, at_rest, self._stored)
        self._janitor = Janitor(node, placements, sharing, self._archiver)
        calls = SessionCalls(
            node, registry, selection, placements, reconciler, suspension, at_rest, self.fit
        )
        locate = at_rest.or_stored(calls.locate, StoredSession.location)
        resume = at_rest.or_stored(suspension.resume, StoredSession.location)
        recall = at_rest.or_stored(calls.recall, StoredSession.request)
        attachment = at_rest.or_stored(calls.attachment, StoredSession.attached)
        cancel = at_rest.or_stored(calls.cancel, lambda _: None)
        change_policy = at_rest.or_stored(calls.change_policy, _refuse_as_ended)
        instances, clients = [Role.DRAFTER, Role.VERIFIER], [Role.FRONTEND, Role.OPERATOR]
        self.resources = Resources(
            [
                Resource("PUT", "instances/{id}/status", instances, self._report),
                Resource("POST", "events", instances, self._event),
                Resource("GET", "instances", [*clients, Role.DRAFTER], self._instances),
                Resource("POST", "allowances", [Role.FRONTEND], self._accounts.report),
                Resource("GET", "catalogue", clients, self._catalogue.read),
                Resource("PUT", "catalogue", [Role.OPERATOR], self._catalogue.replace),
                Resource("POST", "sessions", clients, calls.create),
                Resource("GET", "sessions", [Role.OPERATOR], self._list),
                Resource("GET", "sessions/{id}", clients, locate),
                Resource("GET", "sessions/{id}/request", clients, recall),
                Resource("GET", "sessions/{id}/attachment", clients, attachment),
                Resource("GET", "sessions/{id}/output", clients, at_rest.output),
                Resource("GET", "sessions/{id}/prompt-logprobs", clients, at_rest.prompt_logprobs),
                Resource("GET", "sessions/{id}/rounds", clients, at_rest.rounds),
                Resource("GET", "sessions/{id}/stored", [Role.OPERATOR], at_rest.stored_object),
                Resource("DELETE", "sessions/{id}/stored", clients, calls.delete),
                Resource("POST", "sessions/{id}/suspend", clients, suspension.suspend),
                Resource("POST", "sessions/{id}/resume", clients, resume),
                Resource("DELETE", "sessions/{id}", clients, cancel),
                Resource("POST", "sessions/{id}/policy", clients, change_policy),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def start(self) -> None:
        node, timing = self._node, self._node.timing
        node.every(timing.check_s / _SCANS_PER_CHECK, self._follow_store)
        node.every(timing.check_s / _SCANS_PER_CHECK, self._checks.notice_lost_instances)
        node.every(timing.check_s, self._checks.check_sessions)
        node.every(timing.status_ttl_s / _RENEWALS_PER_TTL, self._sharing.renew)
        node.every(timing.check_s, self._registry.forget_expired)
        node.every(timing.check_s, self._suspension.cancel_expired)
        node.every(timing.compact_s, self._accounts.forget_idle)
        node.every(timing.check_s, self._janitor.store_ended)
        node.every(timing.check_s, self._janitor.delete_ended)
        node.every(timing.linger_s, self._at_rest.forget_replays)
        node.every(timing.compact_s, self._stored.finish_deletions)
        node.every(timing.check_s, self._janitor.report_space)
        node.every(timing.compact_s, self._janitor.delete_orphans)
        node.every(timing.compact_s, self._janitor.compact)

    async def handle(self, peer: Peer, request: Request) -> Response:
        return await self.resources.handle(peer, request)

    async def drain(self) -> None:
        """Do nothing, since the other routers take over this one's share of the work."""

    def fit(self) -> bool:
        return self._following

    def set_gauges(self) -> None:
        metrics.sessions.set(len(self._placements.running))
        metrics.suspended.set(len(self._placements.suspended))
        metrics.unstored_sessions.set(self._archiver.overdue)
        metrics.etcd_full.set(self._logs.store.is_full)
        alive = [status.role for status in self._registry.alive()]
        for role in StatusRole:
            metrics.instances.labels(role.name.lower()).set(alive.count(role))

    async def _follow_store(self) -> None:
        """List the placements and statuses, then watch them. This runs again if the watch ends."""
        store, placements = self._logs.store, self._placements
        entries, revision = await store.scan(self._logs.routing)
        self._catalogue.observe(None)
        for entry in entries:
            self._observe(entry, fresh=False)
        placements.forget_missing(entries, revision)
        self._following = True
        try:
            async for entry in store.watch(self._logs.routing, revision):
                self._observe(entry, fresh=True)
        finally:
            self._following = False

    def _observe(self, entry: Entry, fresh: bool) -> None:
        if entry.key.startswith(self._registry.prefix):
            self._registry.observe(entry, fresh)
        elif entry.key.startswith(self._placements.prefix):
            self._placements.observe(entry)
        elif entry.key.startswith(self._sharing.prefix):
            self._sharing.observe(entry, fresh)
        elif entry.key == self._catalogue.key:
            self._catalogue.observe(entry)

    # From instances

    async def _report(self, call: Call) -> None:
        status = call.body(Status)
        if status.instance != call.peer.uri or call.name != to_base64url(call.peer.uri.encode()):
            raise Forbidden("an instance may report only its own status")
        if StatusRole(status.role).name != call.peer.role.name:
            raise Forbidden("the status names another role than the certificate")
        self._registry.report(status)

    async def _event(self, call: Call) -> None:
        event = call.body(Event)
        with suppress(NotFound):  # The session may belong to a router that is not ours.
            # A drafter can hand a session back before our watch has shown us its assignment.
            from_drafter = call.peer.role == Role.DRAFTER
            read = self._placements.refresh if from_drafter else self._placements.find
            tracked = await read(event.session)
            placement = tracked.placement
            if (call.peer.uri, event.epoch) == (placement.drafter, placement.epoch):
                tracked.note_drafter_failure()
                tracked.does_not_pay = event.kind == Action.SELF_DECODE
            elif call.peer.uri == placement.verifier and event.kind == Action.SELF_DECODE:
                # The verifier has begun a period without asking us, and its drafter stands by.
                if event.reason in (Alone.SATURATED, Alone.DOES_NOT_PAY):
                    metrics.self_decode_periods.labels(event.reason).inc()
                if event.reason == Alone.SATURATED:
                    return
                tracked.wants_standby = True  # Another draft model might do better.
            self._reconciler.reconcile_soon(tracked)

    # From front ends and operators

    async def usage(self, _: Call) -> Usage:
        return Usage(sessions=len(self._placements.running))

    async def _instances(self, _: Call) -> Instances:
        return Instances(instances=self._registry.alive(), catalogue=self._catalogue.revision)

    async def _list(self, _: Call) -> Locations:
        return Locations(sessions=[t.location() for t in self._placements.all.values()])


def _refuse_as_ended(_: StoredSession) -> SessionState:
    raise SessionClosed("the session has ended")
