"""The router's resources. A router keeps nothing that the store lacks, so any one will do."""

import asyncio
from contextlib import suppress

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.extensions.resources import (
    Attachment,
    Instances,
    Location,
    Locations,
    SessionRequest,
    Usage,
)
from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.identity import Peer, Role, to_base64url
from sdcp.protocol.wire.messages import (
    Action,
    Event,
    Policy,
    Sampling,
    SessionState,
    Status,
    StatusRole,
)
from sdcp.protocol.wire.problems import (
    BadContract,
    Conflict,
    Forbidden,
    NotFound,
    Overloaded,
    Problem,
    SessionClosed,
    StaleBase,
    StaleEpoch,
    Unavailable,
)
from sdcp.roles.cache_client.caches import Caches
from sdcp.roles.cache_client.objects import Objects
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.router.allowances import Accounts
from sdcp.roles.router.instances.catalogue import StoredCatalogue
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.instances.selection import Selection, load
from sdcp.roles.router.placements import Outdated, Placement, Placements, Tracked
from sdcp.roles.router.resting.archiver import Mover
from sdcp.roles.router.resting.at_rest import AtRest
from sdcp.roles.router.resting.janitor import Janitor
from sdcp.roles.router.resting.stored_sessions import StoredSessions
from sdcp.roles.router.resting.suspension import Suspension
from sdcp.roles.router.running.assigner import Assigner, note_drafter_failure
from sdcp.roles.router.running.checks import Checks
from sdcp.roles.router.running.failover import Failover
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.roles.router.work_sharing import Shares
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node
from sdcp.runtime.ports import STORE_FULL, Entry, Request, Response

_SCANS_PER_CHECK = 5
_RENEWALS_PER_TTL = 3
_POLICY_ATTEMPTS = 10


class Router:
    def __init__(self, node: Node, logs: CommitLogs) -> None:
        self._node = node
        self._logs = logs
        self._registry = Registry(node, logs.store, f"{logs.routing}instances/")
        self._placements = Placements(logs)
        self._catalogue = StoredCatalogue(logs.store, f"{logs.routing}catalogue")
        self._selection = Selection(self._registry, self._catalogue, node.limits.cpu_chunk)
        objects = Objects(node, caches := Caches(node))
        self._failover = Failover(node, self._registry, self._selection, self._placements, objects)
        assigner = Assigner(node, self._registry, self._selection, self._placements, objects)
        self._reconciler = Reconciler(node, self._placements, self._failover, assigner)
        self._shares = Shares(node, logs.store, f"{logs.routing}routers/")
        self._checks = Checks(
            node, self._registry, self._shares, self._placements, self._reconciler
        )
        self._following = False
        self._accounts = Accounts()
        self._suspension = Suspension(
            node, self._placements, self._selection, self._reconciler, self._shares
        )
        self._stored = StoredSessions(node, logs, caches, self._shares)
        self._at_rest = at_rest = AtRest(node, self._placements, self._reconciler, self._stored)
        self._mover = Mover(node, self._placements, at_rest, self._stored)
        self._janitor = Janitor(node, self._placements, self._shares, self._mover)
        locate = at_rest.or_stored(self._locate, StoredSession.location)
        resume = at_rest.or_stored(self._suspension.resume, StoredSession.location)
        recall = at_rest.or_stored(self._recall, StoredSession.request)
        attachment = at_rest.or_stored(self._attachment, StoredSession.attached)
        cancel = at_rest.or_stored(self._cancel, lambda _: None)
        change_policy = at_rest.or_stored(self._change_policy, _refuse_as_ended)
        instances, clients = [Role.DRAFTER, Role.VERIFIER], [Role.FRONTEND, Role.OPERATOR]
        self.resources = Resources(
            [
                Resource("PUT", "instances/{id}/status", instances, self._report),
                Resource("POST", "events", instances, self._event),
                Resource("GET", "instances", [*clients, Role.DRAFTER], self._instances),
                Resource("POST", "allowances", [Role.FRONTEND], self._accounts.report),
                Resource("GET", "catalogue", clients, self._catalogue.read),
                Resource("PUT", "catalogue", [Role.OPERATOR], self._catalogue.replace),
                Resource("POST", "sessions", clients, self._create),
                Resource("GET", "sessions", [Role.OPERATOR], self._list),
                Resource("GET", "sessions/{id}", clients, locate),
                Resource("GET", "sessions/{id}/request", clients, recall),
                Resource("GET", "sessions/{id}/attachment", clients, attachment),
                Resource("GET", "sessions/{id}/output", clients, at_rest.output),
                Resource("GET", "sessions/{id}/prompt-logprobs", clients, at_rest.prompt_logprobs),
                Resource("GET", "sessions/{id}/rounds", clients, at_rest.rounds),
                Resource("GET", "sessions/{id}/stored", [Role.OPERATOR], at_rest.stored_object),
                Resource("DELETE", "sessions/{id}/stored", clients, self._delete),
                Resource("POST", "sessions/{id}/suspend", clients, self._suspension.suspend),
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
        node.every(timing.status_ttl_s / _RENEWALS_PER_TTL, self._shares.renew)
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
        """There is nothing to hand on, since the other routers take over its share."""

    def fit(self) -> bool:
        return self._following

    def set_gauges(self) -> None:
        metrics.sessions.set(len(self._placements.running))
        metrics.suspended.set(len(self._placements.suspended))
        metrics.unstored_sessions.set(self._mover.overdue)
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
        elif entry.key.startswith(self._shares.prefix):
            self._shares.observe(entry, fresh)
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
                note_drafter_failure(tracked)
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

    async def _create(self, call: Call) -> Location:
        request = call.body(SessionRequest)
        opening = Opening(contract=request.contract, prompt=request.prompt, options=request.options)
        new = request.session not in self._placements.all and await self._place(request, opening)
        tracked = await self._placements.find(request.session)
        if not new and opening != await self._placements.opening(tracked):
            raise Conflict("the session exists with another contract or prompt")
        # The session is stored, and so accepted. The caller need not wait for a slow verifier.
        start = self._node.spawn(self._start(tracked, new))
        await asyncio.wait([start], timeout=self._node.timing.call_timeout_s)
        if start.done():
            start.result()
        return tracked.location()

    async def _start(self, tracked: Tracked, new: bool) -> None:
        try:
            await self._reconciler.reconcile(tracked, new)
        except Problem as problem:
            if isinstance(problem, BadContract):
                await self._placements.delete(tracked)
            if not problem.transient:  # After any other, a later check will start the session.
                raise

    async def _place(self, request: SessionRequest, opening: Opening) -> bool:
        contract, placed = request.contract, self._placements.counts()
        if not request.speculate and contract.self_load is None:
            raise BadContract("a session without speculation needs self_load")
        verifiers = self._selection.verifiers(opening, request.identity, request.speculate, placed)
        if not verifiers or load(verifiers[0], placed) >= 100:
            if self._logs.store.is_full:  # Verifiers that cannot commit withdraw their status.
                raise Unavailable(STORE_FULL)
            # Callers retry this error, and take most of those below as final.
            if not self._following or self._registry.expects_a_verifier():
                raise Unavailable("no verifier that this router has heard from yet can take it")
            if verifiers:
                raise Overloaded("every verifier is full")
            raise self._selection.why_no_verifier(opening, request.identity, request.speculate)
        self._selection.affinity.note(opening, verifiers[0])
        placement = Placement(
            epoch=1,
            verifier=verifiers[0].instance,
            verifier_boot=verifiers[0].boot_id,
            identity=request.identity or verifiers[0].identity,
            speculate=request.speculate,
            memo=request.memo,
            group=request.group,
            stored=request.stored,
        )
        return await self._placements.create(
            request.session, placement, opening, request.attachment
        )

    async def _locate(self, call: Call) -> Location:
        """Callers ask when they have lost the verifier, so make sure that one has the session."""
        tracked = await self._placements.find(call.session)
        if not tracked.placement.is_at_rest:
            await self._reconciler.reconcile(tracked)
        return tracked.location()

    async def _recall(self, call: Call) -> SessionRequest:
        tracked = await self._placements.find(call.session)
        opening = await self._placements.opening(tracked)
        return SessionRequest(
            session=tracked.session,
            contract=opening.contract,
            prompt=opening.prompt,
            speculate=tracked.placement.speculate,
            options=opening.options,
            memo=tracked.placement.memo,
            group=tracked.placement.group,
            identity=tracked.placement.identity,
        )

    async def _attachment(self, call: Call) -> Attachment:
        return Attachment(attachment=await self._placements.attachment(call.session))

    async def _cancel(self, call: Call) -> None:
        """The cancellation is stored first, so that it survives the loss of the verifier."""
        tracked = await self._placements.find(call.session)
        while tracked.placement.finish is None and not tracked.placement.cancelled:
            try:
                if tracked.placement.suspended:
                    await self._suspension.cancel(tracked)
                else:
                    await self._placements.update(tracked, tracked.placement, cancelled=True)
            except Outdated:
                tracked = await self._placements.find(call.session)
        self._reconciler.reconcile_soon(tracked)

    async def _delete(self, call: Call) -> None:
        """A running session is cancelled first, so that its readers learn how it ended."""
        with suppress(NotFound):
            await self._cancel(call)
            if (tracked := await self._placements.find(call.session)).placement.finish is None:
                with suppress(Unavailable):  # Without its log, a verifier can commit no more.
                    await self._reconciler.reconcile(tracked)
        await self._at_rest.delete(call.session)

    async def _change_policy(self, call: Call) -> SessionState:
        sampling = call.body(Sampling)
        tracked = await self._placements.find(call.session)
        state = None if tracked.placement.is_at_rest else await self._reconciler.reconcile(tracked)
        if state is None:
            if tracked.placement.finish is not None:
                raise SessionClosed("the session has ended")
            raise Conflict("the session is suspended")
        verifier = self._failover.verifier(tracked.placement.verifier)
        for attempt in range(_POLICY_ATTEMPTS):
            # Rounds go on meanwhile, so each try aims further ahead.
            from_round = state.round + 2**attempt
            try:
                return await verifier.change_policy(
                    Policy(session=tracked.session, from_round=from_round, sampling=sampling)
                )
            except StaleBase as stale:
                state = stale.state or state
            except (NotFound, StaleEpoch) as problem:
                raise Unavailable("the session is being moved") from problem
        raise Unavailable("the session's rounds outran the policy")


def _refuse_as_ended(_: StoredSession) -> SessionState:
    raise SessionClosed("the session has ended")
