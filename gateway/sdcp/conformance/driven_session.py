"""A session at the verifier under test, with the suite as its router and its drafter."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np

from sdcp.conformance.rig import PROMPT, Map, Party, Reply, Rig, first_digest, other_than
from sdcp.conformance.suite import Failed, given, require, same
from sdcp.protocol.wire.digests import extend_digest
from sdcp.protocol.wire.identifiers import Role, to_base64url
from sdcp.protocol.wire.messages import CLOSED, Output, SessionState, Verdict


class DrivenSession:
    def __init__(self, rig: Rig, terms: Map) -> None:
        self.rig = rig
        self.router, self.drafter = rig.party(Role.ROUTER), rig.party(Role.DRAFTER)
        self.id = os.urandom(16)
        self.contract = rig.contract(terms)
        self.round, self.digest = 0, first_digest(self.contract)
        self.text: list[int] = []
        self.path = f"sessions/{to_base64url(self.id)}"
        self.needs_ending = False
        self._common = {"session": self.id, "epoch": 1, "contract": self.contract, "prompt": PROMPT}

    async def open(self, **changes: Any) -> Reply:
        log = given(self.rig.commit_log, "--commit-log").replace("{id}", to_base64url(self.id))
        message = self._common | {"commit_log": log} | changes
        reply = await self.router.send("POST", self.rig.url, "sessions", message)
        self.needs_ending |= reply.response.status < 300
        return reply

    async def assign(self, **changes: Any) -> SessionState:
        position = {"round": self.round, "committed": len(self.text), "digest": self.digest}
        peers = {"verifier": self.rig.url, "drafter": self.drafter.uri, "m_init": 8}
        message = self._common | position | peers | changes
        reply = await self.router.send("PUT", self.rig.url, f"{self.path}/drafter", message)
        return reply.message(SessionState)

    async def propose(self, tokens: list[int], by: Party | None = None, **changes: Any) -> Reply:
        by = by or self.drafter
        message = {"session": self.id, "epoch": 1, "round": self.round + 1, "drafter": by.uri}
        message |= {"base": len(self.text), "base_digest": self.digest, "tokens": tokens}
        message |= {"status": by.status(role=1)} | changes
        return await by.send("POST", self.rig.url, "proposals", message)

    async def play(self, tokens: list[int], **changes: Any) -> Verdict:
        if self.contract["rule"] == 2:
            changes["q_rows"] = await self.certain_rows(tokens)
        return self.follow(await self.propose(tokens, **changes), tokens)

    def follow(self, reply: Reply, tokens: list[int]) -> Verdict:
        """Check what must hold of every verdict, and advance the session by it."""
        verdict = reply.message(Verdict)
        accepted, emitted = verdict.accepted, verdict.emitted
        self.advance(emitted, rounds=1)
        self.needs_ending = verdict.action not in CLOSED
        same("the session", (verdict.session, verdict.epoch), (self.id, 1))
        same("round", verdict.round, self.round)
        same("committed", verdict.committed, len(self.text))
        same("digest", verdict.digest, self.digest)
        require(accepted <= len(tokens), f"{accepted} of {len(tokens)} tokens were accepted")
        same("the start of emitted", emitted[:accepted], tokens[:accepted][: len(emitted)])
        require(1 <= verdict.m_cap <= self.contract["m_max"], f"m_cap is {verdict.m_cap}")
        if self.needs_ending:
            same("the length of emitted", len(emitted), accepted + 1)
        return verdict

    def advance(self, tokens: list[int], rounds: int) -> None:
        self.text += tokens
        self.round, self.digest = self.round + rounds, extend_digest(self.digest, tokens)

    async def certain_rows(self, tokens: list[int]) -> str:
        """Publish q rows that give each token a probability of 1, and return their URI."""
        rows = np.zeros((len(tokens), given(self.rig.vocab, "--vocab")), "<f4")
        rows[range(len(tokens)), tokens] = 1
        return await self.rig.publish(self.drafter, rows.tobytes())

    async def output(self, start: int = 1) -> Output:
        path, query = f"{self.path}/output", {"from": str(start)}
        return (await self.router.send("GET", self.rig.url, path, None, **query)).message(Output)

    async def change_policy(self, from_round: int, **sampling: int) -> Reply:
        policy = {"session": self.id, "from_round": from_round, "sampling": sampling}
        return await self.router.send("POST", self.rig.url, f"{self.path}/policy", policy)

    async def end(self) -> None:
        """Play the session to its end, since the spec has no way to cancel one."""
        with suppress(Failed):
            while self.needs_ending and len(self.text) < self.contract["max_new"]:
                state = await self.assign()
                if state.committed > len(self.text):
                    new = (await self.output(len(self.text) + 1)).tokens
                    require(new, "no progress")
                    self.advance(new, 0)
                self.round = state.round
                await self.play(self.rig.greedy_text[len(self.text) :][:4] or [1])


class Sessions:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.made: list[DrivenSession] = []

    def new(self, **terms: Any) -> DrivenSession:
        self.made.append(DrivenSession(self.rig, terms))
        return self.made[-1]

    async def start(self, **terms: Any) -> DrivenSession:
        session = self.new(**terms)
        (await session.open()).message(SessionState)
        await session.assign()
        return session

    async def greedy_text(self) -> list[int]:
        """Find the target's greedy answer, which rule 1 emits whatever is proposed."""
        if not self.rig.greedy_text:
            session = await self.start()
            while len(session.text) < session.contract["max_new"]:
                require((await session.play([1])).emitted, "a round committed nothing")
            self.rig.greedy_text = session.text
        return self.rig.greedy_text

    def objects_for_rule_2(self) -> str:
        """Return where q rows go, or skip the check if the suite cannot publish any."""
        return given(self.rig.objects if self.rig.vocab else None, "--objects and --vocab")

    async def miss(self, session: DrivenSession) -> Verdict:
        return await session.play([other_than((await self.greedy_text())[len(session.text)])])

    async def hit(self, session: DrivenSession) -> Verdict:
        return await session.play([(await self.greedy_text())[len(session.text)]])


@asynccontextmanager
async def driven_sessions(rig: Rig) -> AsyncIterator[Sessions]:
    sessions = Sessions(rig)
    try:
        yield sessions
    finally:
        try:
            for session in sessions.made:
                await session.end()
        finally:
            await rig.release_objects()
