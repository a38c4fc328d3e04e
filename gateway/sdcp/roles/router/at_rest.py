"""Serves the sessions that no verifier holds, from their commit logs."""

from sdcp.protocol.messages import Output
from sdcp.protocol.problems import NotFound
from sdcp.protocol.session import Session
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.rpc.resources import Call


class AtRest:
    def __init__(self, logs: CommitLogs) -> None:
        self._logs = logs

    async def output(self, call: Call) -> Output:
        """Unlike a verifier, a router never waits for more tokens."""
        if (history := await self._logs.read(call.session)) is None:
            raise NotFound("no such session")
        session = Session(call.session, history.fence.epoch, history.opening, history.records)
        return session.output_from(call.number("from") or 1)
