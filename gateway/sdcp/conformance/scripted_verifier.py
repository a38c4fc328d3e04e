"""The router and the verifier that the suite plays for the drafter under test."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import cbor2

from sdcp.conformance.rig import PROMPT, Map, Reply, Rig, first_digest, read
from sdcp.conformance.suite import Failed, require, same
from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.digests import extend_digest, pack_tokens
from sdcp.protocol.wire.identifiers import Peer, Role, to_base64url
from sdcp.protocol.wire.messages import Proposal
from sdcp.runtime.ports import Request, Response

QUIET_S = 1
"""How long a drafter is watched for a proposal that it must not send."""


def _proposal(request: Request) -> Proposal:
    return read(Proposal, request.content_type, request.body)


def _response(message: Map) -> Response:
    return Response(200, cbor2.dumps(message), codec.MEDIA_TYPE)


class ScriptedVerifier:
    """The verifier of one session, at which each proposal waits until a check answers it."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.uri = ""
        self.id = os.urandom(16)
        self.text: list[int] = []
        self.round, self.m_cap, self.digest = 0, 4, b""
        self._arrivals: asyncio.Queue[Request] = asyncio.Queue()
        self._waiting: list[asyncio.Future[Response]] = []

    async def assign(self, terms: Map | None = None, **changes: Any) -> Reply:
        router, contract = self.rig.party(Role.ROUTER), self.rig.contract(terms or {})
        self.digest = extend_digest(first_digest(contract), self.text)
        message = {"session": self.id, "epoch": 3, "contract": contract, "prompt": PROMPT}
        message |= {"verifier": self.uri, "drafter": self.rig.url, "m_init": self.m_cap}
        message |= {"round": self.round, "committed": len(self.text), "digest": self.digest}
        if self.text and self.rig.objects:
            message["committed_tokens"] = await self.rig.publish(router, pack_tokens(self.text))
        return await router.send("POST", self.rig.url, "assignments", message | changes)

    async def begin(self) -> Proposal:
        (await self.assign()).status(204)
        return await self.next_proposal()

    async def next_proposal(self) -> Proposal:
        """Wait for the next proposal, and check what must hold of every proposal."""
        proposal = _proposal(await self.rig.soon(self._arrivals.get(), "no proposal came"))
        same("epoch and round", (proposal.epoch, proposal.round), (3, self.round + 1))
        same("base", proposal.base, len(self.text))
        same("base_digest", proposal.base_digest, self.digest)
        same("drafter", proposal.drafter, self.rig.url)
        same("status", (proposal.status.instance, proposal.status.role), (self.rig.url, 1))
        require(len(proposal.tokens) <= self.m_cap, f"M is {len(proposal.tokens)}, over the limit")
        return proposal

    async def further_proposals(self) -> list[Proposal]:
        await asyncio.sleep(QUIET_S)
        return [_proposal(self._arrivals.get_nowait()) for _ in range(self._arrivals.qsize())]

    def judge(self, proposal: Proposal, accepted: int, action: int = 0, **changes: Any) -> None:
        tokens = proposal.tokens
        accepted = min(accepted, len(tokens))
        emitted = [*tokens[:accepted], 2 if tokens[accepted:][:1] == [1] else 1]
        self.text += emitted
        self.round, self.digest = self.round + 1, extend_digest(self.digest, emitted)
        verdict = {"session": self.id, "epoch": 3, "round": self.round, "accepted": accepted}
        verdict |= {"emitted": emitted, "committed": len(self.text), "digest": self.digest}
        verdict |= {"action": action, "m_cap": self.m_cap, "low": 0, "load": 0}
        self.answer(_response(verdict | changes))

    def answer(self, response: Response) -> None:
        """Answer every proposal that is waiting, since the later ones are retries."""
        for answer in self._waiting:
            if not answer.done():
                answer.set_result(response)
        self._waiting.clear()

    async def handle(self, _: Peer, request: Request) -> Response:
        if request.path == f"sessions/{to_base64url(self.id)}/output":
            start = max(1, int(request.query.get("from", 1)))
            output = {"session": self.id, "epoch": 3, "from": start, "final": False}
            return _response(output | {"tokens": self.text[start - 1 :]})
        if request.path != "proposals":
            return Response.of_problem(problems.NotFound("no such resource"))
        with suppress(Failed):  # The check that reads this proposal reports its fault.
            if _proposal(request).session != self.id:
                return Response.of_problem(problems.SessionClosed("that check is over"))
        self._waiting.append(asyncio.Future())
        self._arrivals.put_nowait(request)
        return await self._waiting[-1]


@asynccontextmanager
async def scripted_verifier(rig: Rig) -> AsyncIterator[ScriptedVerifier]:
    verifier = ScriptedVerifier(rig)
    async with rig.listen(Role.VERIFIER, verifier.handle) as verifier.uri:
        party = rig.party(Role.VERIFIER, verifier.uri)

        async def register(ttl_ms: int) -> None:
            """Register as a verifier at full load, which drafters trust and routers skip."""
            if rig.router:
                status = party.status(2, ttl_ms, load=100) | {"context": 0}
                (await party.report(rig.router, status)).status(204)

        await register(round(1000 * rig.timeout_s))
        try:
            yield verifier
        finally:
            # A drafter that is left without an answer would retry, and keep its session.
            for _ in range(5):
                verifier.answer(Response.of_problem(problems.SessionClosed("the check is over")))
                await asyncio.sleep(0.05)
            await rig.release_objects()
            await register(0)
