"""The router serves suspended and ended sessions from their logs, so no verifier need hold them.

Each read tries etcd first and then the object store. A session is written there before it leaves
etcd, so one of the two has it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from cachetools import LRUCache

from sdcp.protocol.extensions.activity import MAX_ROUNDS, Rounds, RoundSummary
from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.stored.records import CANCELLED, Record, Round
from sdcp.protocol.wire.messages import Logprobs, Output
from sdcp.protocol.wire.problems import NotFound
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE
from sdcp.roles.router.placements import Placements, Tracked
from sdcp.roles.router.resting.stored_sessions import StoredSessions
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.rpc.peers import VerifierClient
from sdcp.rpc.resources import Call
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Response

T = TypeVar("T")

_MOST_REPLAYS = 32


@dataclass(frozen=True, slots=True)
class _Replay:
    session: Session
    records: list[Record]
    prompt_logprobs: list[Logprobs] | None = None
    """The prompt's log probabilities, which only a session in the object store has."""


class AtRest:
    def __init__(
        self, node: Node, placements: Placements, reconciler: Reconciler, stored: StoredSessions
    ) -> None:
        self._node = node
        self._placements = placements
        self._reconciler = reconciler
        self._stored = stored
        self._replays = LRUCache[bytes, _Replay](_MOST_REPLAYS)
        """The ended sessions that were read last. A long one is read in many parts."""

    def or_stored(
        self, from_etcd: Callable[[Call], Awaitable[T]], from_store: Callable[[StoredSession], T]
    ) -> Callable[[Call], Awaitable[T]]:
        """Make a handler that turns to the object store for a session that has left etcd."""

        async def handle(call: Call) -> T:
            with suppress(NotFound):
                return await from_etcd(call)
            return from_store(await self._stored.read(call.session))

        return handle

    async def output(self, call: Call) -> Output:
        """Return a session's output. Unlike a verifier, a router never waits for more tokens."""
        return (await self._replay(call.session)).session.output_from(call.number("from") or 1)

    async def rounds(self, call: Call) -> Rounds:
        replay, skipped = await self._replay(call.session), (call.number("from") or 1) - 1
        rounds = [record.summary() for record in replay.records if isinstance(record, Round)]
        return replay.session.rounds(list(map(RoundSummary.of, rounds[skipped:][:MAX_ROUNDS])))

    async def prompt_logprobs(self, call: Call) -> Output:
        start = call.number("from") or 1
        with suppress(NotFound):
            return await self.score_prompt(await self._placements.find(call.session), start)
        replay = self._replays.get(call.session)
        if not (replay and replay.prompt_logprobs):
            replay = await self._replay_stored(call.session)
        reason = replay.session.failure_reason or "its model had gone before the answer was stored"
        return replay.session.prompt_output(replay.prompt_logprobs or [], start, reason)

    async def score_prompt(self, tracked: Tracked, start: int) -> Output:
        """Have a verifier score an ended session's prompt, since the log holds no such scores."""
        if tracked.placement.finish is not None:
            await self._placements.change(tracked, lambda _: {"suspended": None})
        await self._reconciler.reconcile(tracked)
        verifier = VerifierClient.of(self._node, tracked.placement.verifier)
        return await verifier.prompt_logprobs(
            tracked.session, start, self._node.timing.output_wait_s
        )

    async def stored_object(self, call: Call) -> Response:
        return Response(200, (await self._stored.read(call.session)).to_bytes(), DENSE_MEDIA_TYPE)

    async def delete(self, session: bytes) -> None:
        """Remove the session from etcd and from the object store, if it is in either."""
        tracked = self._placements.all.get(session)
        if tracked is None or tracked.placement.stored is not False:
            await self._stored.delete(session)
        if tracked:
            await self._placements.delete(tracked)
        self._replays.pop(session, None)

    async def forget_replays(self) -> None:
        """Empty the cache of ended sessions, since another router may have deleted some."""
        self._replays.clear()

    async def _replay(self, session: bytes) -> _Replay:
        if replay := self._replays.get(session):
            return replay
        # The placement is read first, so that the log has all that came before the session's end.
        tracked = self._placements.all.get(session)
        has_ended = tracked is not None and tracked.placement.finish is not None
        if (history := await self._placements.logs.read(session)) is None:
            return await self._replay_stored(session)
        replay = _Replay(history.replay(session), history.records)
        return self._keep_ended(replay) if has_ended or replay.session.closed else replay

    async def _replay_stored(self, session: bytes) -> _Replay:
        records = (stored := await self._stored.read(session)).records()
        replayed = Session(session, stored.fence.epoch, stored.opening, records)
        return self._keep_ended(_Replay(replayed, records, stored.prompt_logprobs))

    def _keep_ended(self, replay: _Replay) -> _Replay:
        # The log has no ending if a router gave the session up because no verifier would take it.
        if failure := replay.session.fail(CANCELLED):
            replay.session.apply(failure)
        self._replays[replay.session.id] = replay
        return replay
