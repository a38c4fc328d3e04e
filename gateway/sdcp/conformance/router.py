"""The checks of a router. The spec leaves open how a session is asked for, so a command of the
user's does that, and the suite joins in as a drafter.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sdcp.conformance.rig import UNKNOWN_KEY, Party, Reply, Rig, read
from sdcp.conformance.suite import Failed, Skipped, Suite, given, require, same
from sdcp.protocol.wire import problems
from sdcp.protocol.wire.identifiers import Peer, Role
from sdcp.protocol.wire.messages import Assignment
from sdcp.runtime.ports import Request, Response

_TTL_MS = 1000
_TRIES = 3


class PlayedDrafter:
    party: Party

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.received: asyncio.Queue[Request] = asyncio.Queue()
        self.tasks: list[asyncio.Future[None]] = []

    async def handle(self, _: Peer, request: Request) -> Response:
        if (request.method, request.path) != ("POST", "assignments"):
            return Response.of_problem(problems.NotFound("no such resource"))
        self.received.put_nowait(request)
        return Response(204)

    async def report(self, ttl_ms: int = _TTL_MS) -> None:
        """Report a status with perfect acceptance, so that the router prefers this drafter."""
        status = self.party.status(1, ttl_ms) | {"accept_milli": 1000}
        (await self.party.report(self.rig.url, status)).status(204)

    async def get_assignment(self) -> Assignment:
        """Start sessions until one is assigned here. The drafter's status then soon expires."""
        start = given(self.rig.start_session, "--start-session")
        chosen = asyncio.Event()

        async def start_a_few() -> None:
            for _ in range(_TRIES):
                if not chosen.is_set():
                    await start()

        await self.report()
        self.tasks.append(sessions := asyncio.ensure_future(start_a_few()))
        with suppress(TimeoutError):
            async with asyncio.timeout(_TRIES * self.rig.timeout_s):
                while self.received.empty() and not sessions.done():
                    await self.report()
                    await asyncio.sleep(_TTL_MS / 10_000)
        if self.received.empty():
            if sessions.done():
                sessions.result()
            raise Skipped("the router did not choose the suite's drafter; stop the others")
        chosen.set()
        request = self.received.get_nowait()
        return read(Assignment, request.content_type, request.body)

    async def probe(self, assignment: Assignment) -> Reply:
        """Send a proposal that cannot commit, whose refusal shows if the suite is the drafter."""
        message = {"session": assignment.session, "epoch": assignment.epoch, "round": 2**31}
        message |= {"drafter": self.party.uri, "base": 2**31, "base_digest": bytes(32)}
        message |= {"tokens": [1], "status": self.party.status(1)}
        return await self.party.send("POST", assignment.verifier, "proposals", message)


@asynccontextmanager
async def _played_drafter(rig: Rig) -> AsyncIterator[PlayedDrafter]:
    drafter = PlayedDrafter(rig)
    async with rig.listen(Role.DRAFTER, drafter.handle) as uri:
        drafter.party = rig.party(Role.DRAFTER, uri)
        try:
            yield drafter
        finally:
            with suppress(Failed):
                await drafter.report(ttl_ms=0)
            for task in drafter.tasks:
                task.cancel()
            await asyncio.gather(*drafter.tasks, return_exceptions=True)


suite = Suite(_played_drafter)
check = suite.check


@check("5.1", "A status is answered with 204, whatever unknown keys it has")
async def status(drafter: PlayedDrafter) -> None:
    party = drafter.party
    (await party.report(drafter.rig.url, party.status(1, 1) | UNKNOWN_KEY)).status(204)


@check("5.1", "A malformed status is refused, in Problem Details")
async def malformed_status(drafter: PlayedDrafter) -> None:
    party = drafter.party
    (await party.report(drafter.rig.url, party.status(1) | {"load": "none"})).refusal()


@check("5.2", "An event with unknown keys, or an unknown action, is understood")
async def event(drafter: PlayedDrafter) -> None:
    verifier = drafter.rig.party(Role.VERIFIER)
    message = {"session": bytes(16), "epoch": 1, "kind": 5, "committed": 0, "digest": bytes(32)}
    plain, *others = [
        await verifier.send("POST", drafter.rig.url, "events", message | changes)
        for changes in ({}, UNKNOWN_KEY, {"kind": 77})
    ]
    require(plain.response.status in (204, 403, 404, 410), f"a fail event got {plain}")
    for reply in others:
        reply.status(plain.response.status)


@check("6.1", "The verifier hears of an assignment before the drafter does")
async def assigning(drafter: PlayedDrafter) -> None:
    assignment = await drafter.get_assignment()
    (await drafter.probe(assignment)).problem(problems.StaleBase)
    same("drafter", assignment.drafter, drafter.party.uri)
    require(1 <= assignment.m_init <= assignment.contract.m_max, f"m_init is {assignment.m_init}")


@check("6.9", "A session is taken from a drafter whose status has expired")
async def reassigning(drafter: PlayedDrafter) -> None:
    assignment = await drafter.get_assignment()

    async def relieved() -> None:
        while (await drafter.probe(assignment)).has(problems.StaleBase):  # noqa: ASYNC110
            await asyncio.sleep(0.25)

    await drafter.rig.soon(relieved(), "the session was not moved")


@check("6.1", "An instance whose status has expired gets no session")
async def expiry(drafter: PlayedDrafter) -> None:
    start = given(drafter.rig.start_session, "--start-session")
    await drafter.get_assignment()
    await asyncio.sleep(1.5 * _TTL_MS / 1000)
    while not drafter.received.empty():
        drafter.received.get_nowait()
    with suppress(TimeoutError):
        await asyncio.wait_for(start(), drafter.rig.timeout_s)
    require(drafter.received.empty(), "it sent an assignment after the status had expired")
