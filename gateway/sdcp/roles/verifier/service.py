"""The verifier's HTTP resources, and how it opens sessions and later drops them.

`live_session` runs each session's rounds.
"""

import asyncio
from functools import partial

from sdcp.protocol.extensions.activity import Activity, Alone, Rounds, Totals
from sdcp.protocol.extensions.summary import Summary
from sdcp.protocol.rules import features
from sdcp.protocol.rules.session import Session, check_prompt
from sdcp.protocol.stored.records import CANCELLED, Fence, Opening, Secret
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identity import Role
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
from sdcp.protocol.wire.problems import (
    BadContract,
    Conflict,
    Malformed,
    NotAssigned,
    NotFound,
    Overloaded,
    StaleEpoch,
    Unavailable,
)
from sdcp.roles.commit_log import CommitLogs, History, LogWriter
from sdcp.roles.instance import Instance
from sdcp.roles.verifier.counting import report_proposals
from sdcp.roles.verifier.identity import with_identity
from sdcp.roles.verifier.journal import Counts, Journal
from sdcp.roles.verifier.live_session import LiveSession
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Holds, Model, Put
from sdcp.speculation.draft_length import pass_s

# A verifier may go this many times over its limit for sessions that a failed one had accepted.
_FAILOVER_HEADROOM = 2


class Verifier(Instance):
    role = StatusRole.VERIFIER

    def __init__(self, node: Node, model: Model, logs: CommitLogs) -> None:
        super().__init__(node, model)
        self._logs = logs
        self._held: dict[bytes, LiveSession] = {}
        """The running sessions, and those that ended lately and may still have readers."""
        self._running: dict[bytes, LiveSession] = {}
        self._opening = 0
        self._store_answered_at = now()
        self._housekeeping: dict[bytes, asyncio.Task[None]] = {}
        self._counts = Counts()
        router, watchers = [Role.ROUTER], [Role.FRONTEND, Role.OPERATOR]
        readers = [Role.FRONTEND, Role.ROUTER, Role.DRAFTER, Role.OPERATOR]
        self.resources = Resources(
            [
                Resource("POST", "proposals", [Role.DRAFTER], self._propose),
                Resource("GET", "sessions/{id}/output", readers, self._output),
                Resource("POST", "sessions", router, self._open),
                Resource("PUT", "sessions/{id}/drafter", router, self._assign),
                Resource("POST", "sessions/{id}/policy", router, self._change_policy),
                Resource(
                    "POST", "sessions/{id}/self-decode", [*router, Role.DRAFTER], self._self_decode
                ),
                Resource("GET", "sessions/{id}/turn", [Role.DRAFTER], self._turn),
                Resource("GET", "sessions/{id}", [Role.ROUTER, Role.OPERATOR], self._state),
                Resource("DELETE", "sessions/{id}", router, self._cancel),
                Resource("POST", "sessions/{id}/suspend", router, self._suspend),
                Resource(
                    "GET",
                    "sessions/{id}/prompt-logprobs",
                    [*router, *watchers],
                    self._prompt_logprobs,
                ),
                Resource("GET", "sessions/{id}/rounds", watchers, self._rounds),
                Resource("GET", "status", router, self._status),
                Resource("GET", "summary", router, self._summary),
                Resource("GET", "activity", watchers, self._activity),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def start(self) -> None:
        super().start()
        self.node.every(self.node.timing.check_s, self._sweep)
        self.node.every(self.node.timing.check_s, self._probe_store)

    def sessions(self) -> int:
        return len(self._running)

    def features(self) -> list[str]:
        """What the engine can do, and what this gateway adds."""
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
        waits = [live.writer.waiting_since for live in self._running.values()]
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
            self.stored.secret = await self._agree_on_secret()

    async def _agree_on_secret(self) -> bytes:
        """Return the key that seals KV pages, which the cluster's first verifier picks."""
        key = f"{self._logs.root}secrets/pages"
        mine = codec.encode(Secret(secret=self.node.rng.randbytes(32)))
        outcome = await self._logs.store.transact([Holds(key, None)], [Put(key, mine)])
        return codec.decode(
            Secret, mine if outcome.succeeded else outcome.found[key].value or b""
        ).secret

    def _live(self, session: bytes) -> LiveSession:
        if (live := self._held.get(session)) is None:
            raise NotFound("no such session")
        live.check_not_fenced()
        return live

    def _live_for_standby(self, call: Call) -> LiveSession:
        live = self._live(call.session)
        if not (live.session.standby and call.peer.uri == live.session.drafter):
            raise NotAssigned("this drafter does not stand by for the session")
        return live

    # Resources

    async def _propose(self, call: Call) -> Verdict:
        proposal = call.body(Proposal)
        return await self._live(proposal.session).verify(proposal, call.peer.uri)

    async def _output(self, call: Call) -> Output:
        live = self._live(call.session)
        if call.peer.role in (Role.FRONTEND, Role.OPERATOR):
            live.read_at = now()
        elif call.peer.role == Role.DRAFTER and call.peer.uri != live.session.drafter:
            raise NotAssigned("this drafter is not assigned to the session")
        output = await live.output(call.number("from") or 1)
        if not output.tokens and live.is_busy() and self._would_notice_a_fence():
            return output.model_copy(update={"busy": True})
        return output

    def _would_notice_a_fence(self) -> bool:
        """Routers replace a verifier that is cut off or unfit, and it may not learn of that."""
        reaches_store = now() - self._store_answered_at < self.node.timing.status_ttl_s
        return reaches_store and super().fit()

    async def _prompt_logprobs(self, call: Call) -> Output:
        live = self._live(call.session)
        live.read_at = now()
        return await live.prompt_logprobs(call.number("from") or 1)

    async def _assign(self, call: Call) -> SessionState:
        assignment = call.body(Assignment)
        if assignment.session != call.session:
            raise Malformed("the assignment names another session")
        self._live(call.session).session.assign(assignment)
        return await self._state(call)

    async def _change_policy(self, call: Call) -> SessionState:
        await self._live(call.session).change_policy(call.body(Policy))
        return await self._state(call)

    async def _self_decode(self, call: Call) -> SessionState:
        named = call.request.query.get("reason")
        reason = next((reason for reason in Alone if reason == named), Alone.UNKNOWN)
        standby = call.peer.role == Role.DRAFTER
        live = self._live_for_standby(call) if standby else self._live(call.session)
        live.begin_self_decoding(call.number("tokens"), reason, standby)
        return live.state()

    async def _turn(self, call: Call) -> SessionState:
        await self._live_for_standby(call).wait_for_turn()
        return self._live_for_standby(call).state()

    async def _cancel(self, call: Call) -> SessionState:
        await self._live(call.session).fail(CANCELLED)
        return await self._state(call)

    async def _suspend(self, call: Call) -> None:
        if (live := self._live(call.session)).running:
            live.let_go()

    async def _state(self, call: Call) -> SessionState:
        return self._live(call.session).state()

    async def _rounds(self, call: Call) -> Rounds:
        return self._live(call.session).rounds_from(call.number("from") or 1)

    async def _status(self, _: Call) -> Status:
        return self.status()

    async def _summary(self, _: Call) -> Summary:
        return Summary.of(filter(None, (live.progress() for live in self._running.values())))

    async def _activity(self, _: Call) -> Activity:
        return Activity(
            boot_id=self._boot_id,
            sessions=self.sessions(),
            totals=Totals(**self._counts.totals),
            alone=dict(self._counts.alone),
        )

    async def _open(self, call: Call) -> SessionState:
        message = call.body(SessionOpen)
        if message.commit_log != self._logs.reference(message.session):
            raise BadContract(f"commit_log must have the form {self._logs.template}")
        prompt = await self.objects.tokens(message.prompt)
        opening = Opening(contract=message.contract, prompt=prompt, options=message.options)
        try:
            self._check_can_serve(opening)
        except BadContract:
            # An ended session is opened only to be read, which needs no model and takes no room.
            if not await self._logs.has_ended(message.session):
                raise
        if live := self._already_open(message, opening):
            return live.session.state(cost=self.cost())
        if self.draining:
            raise Unavailable("this verifier is shutting down")
        if self._is_full(message.epoch) and not await self._logs.has_ended(message.session):
            raise Overloaded("this verifier is full")
        self._opening += 1
        try:
            history = await self._claim_log(message, opening)
        finally:
            self._opening -= 1
        live = self._already_open(message, opening) or self._install(message, history)
        return live.session.state(cost=self.cost())

    # Opening

    def _check_can_serve(self, opening: Opening) -> None:
        contract, prompt, info = opening.contract, opening.prompt, self.scheduler.info
        if contract.target != info.model:
            raise BadContract("the target digest is not this verifier's model")
        if contract.tokenizer != info.tokenizer:
            raise BadContract("the tokenizer digest is not this verifier's tokenizer")
        check_prompt(contract, prompt, info.vocab)
        if missing := features.missing_for(opening, self.features()):
            raise BadContract(f"this verifier lacks support for {' and '.join(missing)}")
        if len(prompt) + contract.max_new > info.context:
            raise BadContract(
                f"{len(prompt)} prompt tokens and {contract.max_new} new ones "
                f"pass the context of {info.context}"
            )

    def _already_open(self, message: SessionOpen, opening: Opening) -> LiveSession | None:
        live = self._held.get(message.session)
        if live is None or live.fenced or live.session.epoch < message.epoch:
            return None
        if live.session.epoch > message.epoch:
            raise StaleEpoch(f"the session is in epoch {live.session.epoch}")
        if live.session.opening != opening:
            raise Conflict("the session exists with another contract or prompt")
        return live

    def _is_full(self, epoch: int) -> bool:
        capacity = self.node.limits.sessions * (1 if epoch == 1 else _FAILOVER_HEADROOM)
        return self.sessions() + self._opening >= capacity

    async def _claim_log(self, message: SessionOpen, opening: Opening) -> History:
        """Return the log, which must name this verifier. It outranks the message's `resume`."""
        logs, session = self._logs, message.session
        history, own = await logs.read(session), self.status().identity
        identity = (history and history.fence.identity) or own
        # An ended session is only read, but its prompt's logprobs would be computed again.
        if own not in (None, identity) and (
            opening.options.prompt_logprobs or not await logs.has_ended(session)
        ):
            raise Unavailable("the session began under another configuration or arithmetic")
        mine = Fence(epoch=message.epoch, owner=self.node.uri, identity=identity)
        if history is None and message.epoch == 1:
            await logs.store.transact([logs.absent(session)], logs.creation(session, mine, opening))
            history = await logs.read(session)
        if history and history.opening != opening:
            raise Conflict("the session exists with another contract or prompt")
        if history and history.fence.epoch + 1 == message.epoch:
            # For a router that does not write to our store, we append the fence.
            guard = logs.held_by(session, history.fence)
            await logs.store.transact([guard], [logs.fencing(session, mine)])
            history = await logs.read(session)
        if history is None or (history.fence.epoch, history.fence.owner) != (
            mine.epoch,
            mine.owner,
        ):
            raise StaleEpoch(f"the commit log does not give epoch {message.epoch} to this verifier")
        return history

    def _install(self, message: SessionOpen, history: History) -> LiveSession:
        session_id = message.session
        known_cached = bool(message.prompt_kv or (message.resume and message.resume.target_kv))
        if earlier := self._held.get(session_id):
            earlier.mark_fenced()
        session = Session(session_id, history.fence.epoch, history.opening, history.records)
        writer = LogWriter(self._logs, session_id, history)
        journal, on_end = (
            Journal(self._counts, history.records),
            partial(self._running.pop, session_id),
        )
        live = LiveSession(self, session, writer, known_cached, journal, on_end)
        self._held[session_id] = live
        if live.running:
            self._running[session_id] = live
            self._counts.totals["takeovers"] += session.epoch > 1
            live.start()
        return live

    # Leaving

    async def _sweep(self) -> None:
        """Fold and forget ended sessions, fail those that nobody reads, and check on idle ones."""
        timing = self.node.timing
        self._housekeeping = {
            key: task for key, task in self._housekeeping.items() if not task.done()
        }
        for key, live in list(self._held.items()):
            if not live.running and now() - live.changed_at >= timing.linger_s:
                self._held.pop(key).stop_scoring()
            elif live.session.closed and not live.folded and key not in self._housekeeping:
                self._housekeeping[key] = self.node.spawn(self._fold(live))
        for key, live in self._running.items():
            if key in self._housekeeping:
                continue
            # Our routers have suspended it long before this, but another's may know no suspension.
            if live.is_unread() and now() - live.read_at > timing.abandon_s:
                self._housekeeping[key] = self.node.spawn(
                    live.fail("abandoned: nobody read the output")
                )
            # A busy session will soon append, which also finds a fence.
            elif now() - max(live.changed_at, live.fence_read_at) > (
                timing.stall_s if live.is_busy() else timing.check_s
            ):
                self._housekeeping[key] = self.node.spawn(self._notice_fence(live))
            elif live.is_unread():
                self.announce(live.session.event())

    async def _fold(self, live: LiveSession) -> None:
        await live.writer.fold(len(live.session.output), live.session.digest)
        live.folded = True

    async def _notice_fence(self, live: LiveSession) -> None:
        """Look for a fence, which an idle session has no failed append to learn of."""
        live.fence_read_at = now()
        if await live.writer.is_fenced():
            live.mark_fenced()
