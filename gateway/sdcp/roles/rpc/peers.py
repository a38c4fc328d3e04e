"""The calls that one gateway makes to another. A peer's error is raised here as a Problem."""

from collections.abc import Mapping, Sequence

from sdcp.ports import Request, Response, Transport
from sdcp.protocol import codec
from sdcp.protocol.activity import Activity, Alone, Rounds
from sdcp.protocol.extensions import (
    Attachment,
    Instances,
    Location,
    Locations,
    SessionRequest,
    Usage,
)
from sdcp.protocol.identity import to_base64url
from sdcp.protocol.messages import (
    Assignment,
    Event,
    Message,
    Output,
    Policy,
    Proposal,
    Sampling,
    SessionOpen,
    SessionState,
    Status,
    Verdict,
)
from sdcp.protocol.problems import NotFound, Overloaded, Problem, Unavailable, parse_problem
from sdcp.protocol.summary import Summary


async def exchange(
    transport: Transport, base_uri: str, request: Request, timeout_s: float
) -> Response:
    response = await transport.send(base_uri, request, timeout_s)
    if response.status not in range(200, 300):
        raise parse_problem(response.status, response.body)
    return response


def _request(
    method: str, path: str, message: Message | None = None, query: Mapping[str, str] | None = None
) -> Request:
    if message is None:
        return Request(method, path, query or {})
    return Request(method, path, query or {}, codec.encode(message), codec.MEDIA_TYPE)


def _session_path(session: bytes, tail: str = "") -> str:
    return f"sessions/{to_base64url(session)}{tail}"


class Client:
    def __init__(self, transport: Transport, uri: str, timeout_s: float) -> None:
        self.uri = uri
        self._transport = transport
        self._timeout_s = timeout_s

    async def usage(self) -> Usage:
        return codec.decode_small(Usage, await self._send(_request("GET", "usage")))

    async def _send(self, request: Request, extra_s: float = 0) -> bytes:
        return (await exchange(self._transport, self.uri, request, self._timeout_s + extra_s)).body


class VerifierClient(Client):
    async def open(self, message: SessionOpen) -> SessionState:
        return await self._state("POST", "sessions", message)

    async def assign(self, assignment: Assignment) -> SessionState:
        return await self._state("PUT", _session_path(assignment.session, "/drafter"), assignment)

    async def change_policy(self, policy: Policy) -> SessionState:
        return await self._state("POST", _session_path(policy.session, "/policy"), policy)

    async def self_decode(self, session: bytes, tokens: int | None, reason: Alone) -> None:
        query = {"reason": reason.value} | ({"tokens": str(tokens)} if tokens else {})
        await self._send(_request("POST", _session_path(session, "/self-decode"), query=query))

    async def state(self, session: bytes) -> SessionState:
        return await self._state("GET", _session_path(session))

    async def turn(self, session: bytes, wait_s: float) -> SessionState:
        """Return the state once the session is not self-decoding, or the verifier's wait is up."""
        request = _request("GET", _session_path(session, "/turn"))
        return codec.decode(SessionState, await self._send(request, wait_s))

    async def cancel(self, session: bytes) -> SessionState:
        return await self._state("DELETE", _session_path(session))

    async def propose(self, proposal: Proposal, wait_s: float) -> Verdict:
        request = _request("POST", "proposals", proposal)
        return codec.decode(Verdict, await self._send(request, wait_s))

    async def output(self, session: bytes, start: int, wait_s: float) -> Output:
        request = _request("GET", _session_path(session, "/output"), query={"from": str(start)})
        return codec.decode(Output, await self._send(request, wait_s))

    async def prompt_logprobs(self, session: bytes, start: int, wait_s: float) -> Output:
        path = _session_path(session, "/prompt-logprobs")
        request = _request("GET", path, query={"from": str(start)})
        return codec.decode(Output, await self._send(request, wait_s))

    async def rounds(self, session: bytes, start: int) -> Rounds:
        request = _request("GET", _session_path(session, "/rounds"), query={"from": str(start)})
        return codec.decode(Rounds, await self._send(request))

    async def summary(self) -> Summary:
        return codec.decode(Summary, await self._send(_request("GET", "summary")))

    async def activity(self) -> Activity:
        return codec.decode(Activity, await self._send(_request("GET", "activity")))

    async def _state(self, method: str, path: str, message: Message | None = None) -> SessionState:
        return codec.decode(SessionState, await self._send(_request(method, path, message)))


class DrafterClient(Client):
    async def assign(self, assignment: Assignment) -> None:
        await self._send(_request("POST", "assignments", assignment))

    async def withdraw(self, session: bytes, assign_seq: int) -> None:
        path = f"assignments/{to_base64url(session)}"
        await self._send(_request("DELETE", path, query={"assign_seq": str(assign_seq)}))


class RouterClient(Client):
    async def instances(self) -> list[Status]:
        return codec.decode(Instances, await self._send(_request("GET", "instances"))).instances

    async def report(self, status: Status) -> None:
        path = f"instances/{to_base64url(status.instance.encode())}/status"
        await self._send(_request("PUT", path, status))


class Routers:
    """Any router will do: a call goes to the last one that answered, then to the others."""

    def __init__(self, transport: Transport, uris: Sequence[str], timeout_s: float) -> None:
        self._transport = transport
        self._uris = list(uris)
        self._timeout_s = timeout_s

    async def notify(self, event: Event) -> None:
        await self._send(_request("POST", "events", event))

    async def instances(self) -> list[Status]:
        return codec.decode(Instances, await self._send(_request("GET", "instances"))).instances

    async def sessions(self) -> list[Location]:
        return codec.decode(Locations, await self._send(_request("GET", "sessions"))).sessions

    async def create(self, request: SessionRequest) -> Location:
        is_first_version = request.options.version == 1 and not request.attachment
        path = "sessions" if is_first_version else "sessions-v2"
        try:
            return codec.decode(Location, await self._send(_request("POST", path, request)))
        except NotFound as problem:
            if is_first_version:
                raise
            raise Unavailable("a router is too old for this request: upgrade it") from problem

    async def locate(self, session: bytes) -> Location:
        return codec.decode(Location, await self._send(_request("GET", _session_path(session))))

    async def recall(self, session: bytes) -> SessionRequest:
        request = _request("GET", _session_path(session, "/request"))
        return codec.decode(SessionRequest, await self._send(request))

    async def attachment(self, session: bytes) -> bytes:
        request = _request("GET", _session_path(session, "/attachment"))
        return codec.decode(Attachment, await self._send(request)).attachment

    async def cancel(self, session: bytes) -> None:
        await self._send(_request("DELETE", _session_path(session)))

    async def change_policy(self, session: bytes, sampling: Sampling) -> SessionState:
        request = _request("POST", _session_path(session, "/policy"), sampling)
        return codec.decode(SessionState, await self._send(request))

    async def _send(self, request: Request) -> bytes:
        failure: Problem = Unavailable("no router is configured")
        for uri in list(self._uris):
            try:
                # The router may have to wait for a call of its own to time out first.
                response = await exchange(self._transport, uri, request, 2 * self._timeout_s)
            except Problem as problem:
                if not problem.transient or isinstance(problem, Overloaded):
                    raise
                failure = problem
                self._uris.remove(uri)
                self._uris.append(uri)
            else:
                return response.body
        raise failure
