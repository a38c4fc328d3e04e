"""The verifier's status and HTTP resources.

`opening` opens a session, `held_sessions` keeps it until it is dropped, and `live_session` runs it.
"""

from sdcp.protocol.extensions.activity import Activity, Alone, Rounds, Totals
from sdcp.protocol.extensions.summary import Summary
from sdcp.protocol.rules import features
from sdcp.protocol.stored.records import CANCELLED, Secret
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import (
    Assignment,
    Output,
    Policy,
    Proposal,
    SessionOpen,
    SessionState,
    Status,
    StatusRole,
    Verdict,
)
from sdcp.protocol.wire.problems import Malformed, NotAssigned
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.held_sessions import HeldSessions
from sdcp.roles.verifier.identity import with_identity
from sdcp.roles.verifier.journal import report_proposals
from sdcp.roles.verifier.live_session import LiveSession
from sdcp.roles.verifier.opening import Opener
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Holds, Model, Put
from sdcp.speculation.draft_length import pass_s


class Verifier(Instance):
    role = StatusRole.VERIFIER

    def __init__(self, node: Node, model: Model, logs: CommitLogs) -> None:
        super().__init__(node, model)
        self._logs = logs
        self._held = HeldSessions(self)
        self._opener = Opener(self, logs, self._held)
        self._store_answered_at = now()
        router, drafter, watchers = [Role.ROUTER], [Role.DRAFTER], [Role.FRONTEND, Role.OPERATOR]
        readers = router + watchers
        self.resources = Resources(
            [
                Resource("POST", "proposals", drafter, self._propose),
                Resource("GET", "sessions/{id}/output", readers + drafter, self._output),
                Resource("POST", "sessions", router, self._open),
                Resource("PUT", "sessions/{id}/drafter", router, self._assign),
                Resource("POST", "sessions/{id}/policy", router, self._change_policy),
                Resource("POST", "sessions/{id}/self-decode", router + drafter, self._self_decode),
                Resource("GET", "sessions/{id}/turn", drafter, self._turn),
                Resource("GET", "sessions/{id}", [Role.ROUTER, Role.OPERATOR], self._state),
                Resource("DELETE", "sessions/{id}", router, self._cancel),
                Resource("POST", "sessions/{id}/suspend", router, self._suspend),
                Resource("GET", "sessions/{id}/prompt-logprobs", readers, self._prompt_logprobs),
                Resource("GET", "sessions/{id}/rounds", watchers, self._rounds),
                Resource("GET", "status", router, self._status),
                Resource("GET", "summary", router, self._summary),
                Resource("GET", "activity", watchers, self._activity),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def start(self) -> None:
        super().start()
        self.node.every(self.node.timing.check_s, self._held.sweep)
        self.node.every(self.node.timing.check_s, self._probe_store)

    def sessions(self) -> int:
        return len(self._held.running)

    def features(self) -> list[str]:
        return [
            *self.scheduler.info.features,
            features.BACKGROUND,
            features.SELF_DECODE,
            features.STANDBY,
            features.IN_MEMORY,
            features.SUMMARY,
            features.PACKED_LOGS,
        ]

    def status(self) -> Status:
        return with_identity(super().status(), self.scheduler.info)

    def fit(self) -> bool:
        # A verifier that is cut off from the store can commit nothing, yet still answers a
        # router's checks. It must withdraw its status for its sessions to be moved.
        stuck_before = now() - self.node.timing.stall_s
        waits = [live.committer.writer.waiting_since for live in self._held.running.values()]
        waits.append(self._store_answered_at)
        return super().fit() and all(since is None or since > stuck_before for since in waits)

    def set_gauges(self) -> None:
        super().set_gauges()
        report_proposals()
        metrics.plain_step.set(pass_s(self.measured_cost(), 0))

    async def _probe_store(self) -> None:
        await self._logs.store.get(self._logs.root)
        self._store_answered_at = now()
        if self.stored.secret is None:
            # The cluster's first verifier picks the secret that seals KV pages.
            key = f"{self._logs.root}secrets/pages"
            mine = codec.encode(Secret(secret=self.node.rng.randbytes(32)))
            outcome = await self._logs.store.transact([Holds(key, None)], [Put(key, mine)])
            agreed = mine if outcome.succeeded else outcome.found[key].value
            self.stored.secret = codec.decode(Secret, agreed or b"").secret

    def _live_for_standby(self, call: Call) -> LiveSession:
        live = self._held.find(call.session)
        if not (live.session.standby and call.peer.uri == live.session.drafter):
            raise NotAssigned("this drafter does not stand by for the session")
        return live

    # Resources

    async def _open(self, call: Call) -> SessionState:
        live = await self._opener.open(call.body(SessionOpen))
        return live.session.state(cost=self.cost())

    async def _propose(self, call: Call) -> Verdict:
        proposal = call.body(Proposal)
        return await self._held.find(proposal.session).rounds.verify(proposal, call.peer.uri)

    async def _output(self, call: Call) -> Output:
        live = self._held.find(call.session)
        if call.peer.role in (Role.FRONTEND, Role.OPERATOR):
            live.readers.read_at = now()
        elif call.peer.role == Role.DRAFTER and call.peer.uri != live.session.drafter:
            raise NotAssigned("this drafter is not assigned to the session")
        output = await live.readers.output(call.number("from") or 1)
        if not output.tokens and live.is_busy() and self._would_notice_a_fence():
            return output.model_copy(update={"busy": True})
        return output

    def _would_notice_a_fence(self) -> bool:
        """Return whether this verifier is fit and reaches etcd, and so would see a takeover."""
        reaches_store = now() - self._store_answered_at < self.node.timing.status_ttl_s
        return reaches_store and super().fit()

    async def _prompt_logprobs(self, call: Call) -> Output:
        live = self._held.find(call.session)
        live.readers.read_at = now()
        if live.session.closed:
            live.changed_at = now()  # An ended session is held for as long as these are being read.
        return await live.readers.prompt_logprobs(call.number("from") or 1)

    async def _assign(self, call: Call) -> SessionState:
        assignment = call.body(Assignment)
        if assignment.session != call.session:
            raise Malformed("the assignment names another session")
        self._held.find(call.session).session.assign(assignment)
        return await self._state(call)

    async def _change_policy(self, call: Call) -> SessionState:
        await self._held.find(call.session).committer.change_policy(call.body(Policy))
        return await self._state(call)

    async def _self_decode(self, call: Call) -> SessionState:
        named = call.request.query.get("reason")
        reason = next((reason for reason in Alone if reason == named), Alone.UNKNOWN)
        standby = call.peer.role == Role.DRAFTER
        live = self._live_for_standby(call) if standby else self._held.find(call.session)
        live.decoder.begin_period(call.number("tokens"), reason, standby)
        return live.state()

    async def _turn(self, call: Call) -> SessionState:
        await self._live_for_standby(call).readers.wait_for_turn()
        return self._live_for_standby(call).state()

    async def _cancel(self, call: Call) -> SessionState:
        await self._held.find(call.session).committer.fail(CANCELLED)
        return await self._state(call)

    async def _suspend(self, call: Call) -> None:
        if (live := self._held.find(call.session)).committer.running:
            live.let_go()

    async def _state(self, call: Call) -> SessionState:
        return self._held.find(call.session).state()

    async def _rounds(self, call: Call) -> Rounds:
        live = self._held.find(call.session)
        return live.session.rounds(live.journal.rounds_from(call.number("from") or 1))

    async def _status(self, _: Call) -> Status:
        return self.status()

    async def _summary(self, _: Call) -> Summary:
        return self._held.summary()

    async def _activity(self, _: Call) -> Activity:
        return Activity(
            boot_id=self._boot_id,
            sessions=self.sessions(),
            totals=Totals(**self._held.counts.totals),
            alone=dict(self._held.counts.alone),
        )
