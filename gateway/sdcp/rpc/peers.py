"""The calls that one gateway makes to another. A peer's error is raised here as a Problem."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from sdcp.protocol.extensions.activity import Activity, Alone, Rounds
from sdcp.protocol.extensions.resources import (
    Attachment,
    Instances,
    Location,
    Locations,
    SessionRequest,
    Usage,
)
from sdcp.protocol.extensions.summary import Summary
from sdcp.protocol.stored.catalogue import Catalogue
from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identity import NO_SESSION, to_base64url
from sdcp.protocol.wire.messages import (
    Action,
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
from sdcp.protocol.wire.problems import Overloaded, Problem, Unavailable, parse_problem
from sdcp.runtime.ports import Request, Response, Transport

_CROWDED_CALLS = 8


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

    async def suspend(self, session: bytes) -> None:
        await self._send(_request("POST", _session_path(session, "/suspend")))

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

    async def status(self) -> Status:
        return codec.decode_small(Status, await self._send(_request("GET", "status")))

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
    """Any router will do, and a call that fails at one goes on to the others.

    The last byte of a session's id picks the router that is tried first. That shares the sessions
    out, and brings all the calls about one session to the router that has its opening in memory. A
    router that has failed is passed over until it answers a trial.
    """

    def __init__(self, transport: Transport, uris: Sequence[str], timeout_s: float) -> None:
        self._transport = transport
        self._listed = tuple(uris)
        self._uris = list(uris)
        """The one that failed longest ago comes first."""
        self._failed: dict[str, None] = {}
        self._calls = dict.fromkeys(uris, 0)
        self._timeout_s = timeout_s

    def is_crowded(self, session: bytes) -> bool:
        """Whether the session's router has far more of our calls in progress than another."""
        calls = self._calls[self._listed[session[-1] % len(self._listed)]]
        return calls >= min(self._calls.values()) + _CROWDED_CALLS

    # Each trial is about no session, and succeeds only at a router that can read the store.

    async def try_failed_by_reading(self) -> None:
        await self._try_failed(_request("GET", _session_path(NO_SESSION, "/request")))

    async def try_failed_by_notifying(self) -> None:
        event = Event(
            session=NO_SESSION, epoch=0, kind=Action.FINISH, committed=0, digest=bytes(32)
        )
        await self._try_failed(_request("POST", "events", event))

    async def _try_failed(self, request: Request) -> None:
        for uri in list(self._failed) if len(self._listed) > 1 else ():
            with suppress(Problem):
                response = await self._transport.send(uri, request, self._timeout_s)
                if response.status < 500:
                    self._failed.pop(uri, None)

    async def notify(self, event: Event) -> None:
        await self._send(_request("POST", "events", event), event.session)

    async def listing(self) -> Instances:
        return codec.decode(Instances, await self._send(_request("GET", "instances")))

    async def instances(self) -> list[Status]:
        return (await self.listing()).instances

    async def catalogue(self) -> Catalogue:
        return codec.decode(Catalogue, await self._send(_request("GET", "catalogue")))

    async def replace_catalogue(self, catalogue: Catalogue) -> None:
        await self._send(_request("PUT", "catalogue", catalogue))

    async def sessions(self) -> list[Location]:
        return codec.decode(Locations, await self._send(_request("GET", "sessions"))).sessions

    async def create(self, request: SessionRequest) -> Location:
        # An answer's choices share a prompt, and only one router knows where it has sent that.
        body = await self._send(
            _request("POST", "sessions", request), request.group or request.session
        )
        return codec.decode(Location, body)

    async def locate(self, session: bytes) -> Location:
        return codec.decode(Location, await self._about(session, "GET"))

    async def recall(self, session: bytes) -> SessionRequest:
        return codec.decode(SessionRequest, await self._about(session, "GET", "/request"))

    async def attachment(self, session: bytes) -> bytes:
        return codec.decode(Attachment, await self._about(session, "GET", "/attachment")).attachment

    async def output(self, session: bytes, start: int) -> Output:
        return codec.decode(Output, await self._read_from(start, session, "/output"))

    async def prompt_logprobs(self, session: bytes, start: int) -> Output:
        return codec.decode(Output, await self._read_from(start, session, "/prompt-logprobs"))

    async def rounds(self, session: bytes, start: int) -> Rounds:
        return codec.decode(Rounds, await self._read_from(start, session, "/rounds"))

    async def _read_from(self, start: int, session: bytes, tail: str) -> bytes:
        request = _request("GET", _session_path(session, tail), query={"from": str(start)})
        return await self._send(request, session)

    async def stored(self, session: bytes) -> StoredSession:
        return StoredSession.from_bytes(session, await self._about(session, "GET", "/stored"))

    async def delete(self, session: bytes) -> None:
        await self._about(session, "DELETE", "/stored")

    async def suspend(self, session: bytes, counted: int | None = None) -> None:
        query = {} if counted is None else {"counted": str(counted)}
        await self._send(_request("POST", _session_path(session, "/suspend"), query=query), session)

    async def resume(self, session: bytes) -> Location:
        return codec.decode(Location, await self._about(session, "POST", "/resume"))

    async def cancel(self, session: bytes) -> None:
        await self._about(session, "DELETE")

    async def change_policy(self, session: bytes, sampling: Sampling) -> SessionState:
        return codec.decode(SessionState, await self._about(session, "POST", "/policy", sampling))

    async def _about(
        self, session: bytes, method: str, tail: str = "", message: Message | None = None
    ) -> bytes:
        return await self._send(_request(method, _session_path(session, tail), message), session)

    def _in_order(self, session: bytes | None) -> list[str]:
        sound = [uri for uri in self._listed if uri not in self._failed]
        if not (session and sound):
            return list(self._uris)
        turn, place = divmod(session[-1], len(self._listed))
        own = self._listed[place] if self._listed[place] in sound else sound[turn % len(sound)]
        return sorted(self._uris, key=lambda uri: uri != own)

    async def _send(self, request: Request, session: bytes | None = None) -> bytes:
        failure: Problem = Unavailable("no router is configured")
        for uri in self._in_order(session):
            self._calls[uri] += 1
            try:
                # The router may have to wait for a call of its own to time out first.
                response = await exchange(self._transport, uri, request, 2 * self._timeout_s)
            except Problem as problem:
                if not problem.transient or isinstance(problem, Overloaded):
                    raise
                failure, self._failed[uri] = problem, None
                self._uris.remove(uri)
                self._uris.append(uri)
            else:
                return response.body
            finally:
                self._calls[uri] -= 1
        raise failure
