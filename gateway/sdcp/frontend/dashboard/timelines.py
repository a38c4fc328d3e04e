"""The rounds of an answer, for the live page's timeline. Only the answer's owner may read them."""

from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from sdcp.frontend.answer.metadata import first_session_of
from sdcp.frontend.errors import ApiError, without_addresses
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.tenants.access import Caller
from sdcp.protocol.extensions.activity import Rounds
from sdcp.protocol.extensions.resources import Location
from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.problems import Problem
from sdcp.rpc.peers import VerifierClient


class Timelines:
    def __init__(self, service: AnswerService) -> None:
        self._service = service
        # Locations are remembered, so that no router is asked while a session advances.
        self._followed: LRUCache[tuple[Caller, str, int], tuple[Location, int]] = LRUCache(256)

    async def read(self, caller: Caller, name: str, choice: int, start: int) -> dict[str, Any]:
        """Return the rounds from `start` on. During a failover, `state` is "unreachable"."""
        key = (caller, name, choice)
        followed = self._followed.pop(key, None)
        try:
            with self._service.refusing_unknown():
                location, choices = followed or await self._locate(*key)
        except Problem as problem:
            if not problem.transient:
                raise
            return {"state": "unreachable", "rounds": []}
        with suppress(Problem):
            found = await self._rounds(caller, name, location, start)
            # A verifier with no new rounds may have been replaced, so its location is dropped.
            if found.rounds:
                self._followed[key] = location, choices
            facts = {"verifier": location.verifier, "choices": choices}
            facts["state"] = Action(found.state).name.lower()
            body = found.model_dump(exclude_none=True) | facts
            return body if caller.tenant.is_operator else _for_a_tenant(body)
        return {"state": "unreachable", "rounds": []}

    async def _rounds(self, caller: Caller, name: str, location: Location, start: int) -> Rounds:
        """Fetch a session's rounds from its verifier, which has timings, or else a router."""
        verifier = VerifierClient.of(self._service.node, location.verifier)
        try:
            return await verifier.rounds(location.session, start)
        except Problem:
            if not location.at_rest:
                raise
        first_session = first_session_of(self._service.recent.answer_id(name, caller))
        return await self._service.shards.of(first_session).routers.rounds(location.session, start)

    async def _locate(self, caller: Caller, name: str, choice: int) -> tuple[Location, int]:
        answer_id = self._service.recent.answer_id(name, caller)
        metadata, _ = await self._service.owned(answer_id, caller)
        if choice >= len(sessions := metadata.sessions()):
            raise ApiError(400, f"The choices run from 0 to {len(sessions) - 1}.", "choice")
        routers = self._service.shards.of(metadata.first_session).routers
        return await routers.locate(sessions[choice]), len(sessions)


def _for_a_tenant(body: dict[str, Any]) -> dict[str, Any]:
    """Remove the instances' addresses from a timeline, since only operators may see them."""
    del body["verifier"]
    for summary in body["rounds"]:
        if "drafter" in summary:
            summary["drafter"] = "a drafter"
    if "reason" in body:
        body["reason"] = without_addresses(body["reason"])
    return body
