"""An answer's rounds, for the key that made it."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.metadata import id_prefix
from sdcp.frontend.service import AnswerService, no_such_answer
from sdcp.protocol.extensions import Location
from sdcp.protocol.messages import Action
from sdcp.protocol.problems import NotFound, Problem
from sdcp.roles.node import Node
from sdcp.roles.rpc.peers import VerifierClient

_MAX_FOLLOWED = 256


class Timelines:
    def __init__(self, node: Node, service: AnswerService) -> None:
        self._node = node
        self._service = service
        # So that following a session asks no router for as long as it advances.
        self._followed: OrderedDict[tuple[bytes, str, int], tuple[Location, int]] = OrderedDict()

    async def read(self, caller: bytes, name: str, choice: int, start: int) -> dict[str, Any]:
        """`state` is "unreachable" between one verifier and the next."""
        key = (caller, name, choice)
        followed = self._followed.pop(key, None)
        try:
            location, choices = followed or await self._locate(*key)
        except NotFound:
            raise no_such_answer(self._node) from None
        except Problem as problem:
            if not problem.transient:
                raise
            return {"state": "unreachable", "rounds": []}
        timeout_s = self._node.timing.call_timeout_s
        verifier = VerifierClient(self._node.transport, location.verifier, timeout_s)
        with suppress(Problem):
            found = await verifier.rounds(location.session, start)
            if found.rounds:  # a verifier that is cut off has none, and may have been replaced
                self._followed[key] = location, choices
                if len(self._followed) > _MAX_FOLLOWED:
                    self._followed.popitem(last=False)
            facts = {"verifier": location.verifier, "choices": choices}
            facts["state"] = Action(found.state).name.lower()
            return found.model_dump(exclude_none=True) | facts
        return {"state": "unreachable", "rounds": []}

    async def _locate(self, caller: bytes, name: str, choice: int) -> tuple[Location, int]:
        answer_id = self._service.recent.answer_id(name, caller)
        chat = answer_id.startswith(id_prefix(chat=True))
        metadata, _ = await self._service.owned(answer_id, chat, caller)
        if choice >= len(sessions := metadata.sessions()):
            raise ApiError(400, f"The choices run from 0 to {len(sessions) - 1}.", "choice")
        return await self._service.routers.locate(sessions[choice]), len(sessions)
