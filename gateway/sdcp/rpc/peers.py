"""The calls that one gateway makes to another. A peer's error is raised here as a Problem."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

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
from sdcp.protocol.wire.codec import M
from sdcp.protocol.wire.identifiers import NO_SESSION, to_base64url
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
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Request, Response, Transport

_CROWDED_CALLS = 8


async def exchange(
    transport: Transport, base_uri: str, request: Request, timeout_s: float
) -> Response:
    response = await transport.send(base_uri, request, timeout_s)
    if response.status not in range(200, 300):
        raise parse_problem(response.status, response.body)
    return response


def _request(method: str, path: str, message: Message | None = None, **query: object) -> Request:
    """Build a request, leaving out the query parameters that are None."""
    given = {name.rstrip("_"): str(value) for name, value in query.items() if value is not None}
    if message is None:
        return Request(method, path, given)
    return Request(method, path, given, codec.encode(message), codec.MEDIA_TYPE)


def _about(
    session: bytes, method: str, tail: str = "", message: Message | None = None, **query: object
) -> Request:
    """Build a request for a session's resource, or for the one that `tail` names below it."""
    return _request(method, f"sessions/{to_base64url(session)}{tail}", message, **query)


class Client:
    def __init__(self, transport: Transport, uri: str, timeout_s: float) -> None:
        self.uri = uri
        self._transport = transport
        self._timeout_s = timeout_s

    @classmethod
    def of(cls, node: Node, uri: str) -> Self:
        return cls(node.transport, uri, node.timing.call_timeout_s)

    async def usage(self) -> Usage:
        return codec.decode_small(Usage, await self._send(_request("GET", "usage")))

    async def _call(self, kind: type[M], request: Request, extra_s: float = 0) -> M:
        return codec.decode(kind, await self._send(request, extra_s))

    async def _send(self, request: Request, extra_s: float = 0) -> bytes:
        return (await exchange(self._transport, self.uri, request, self._timeout_s + extra_s)).body


class VerifierClient(Client):
    async def open(self, message: SessionOpen) -> SessionState:
        return await self._call(SessionState, _request("POST", "sessions", message))

    async def assign(self, message: Assignment) -> SessionState:
        return await self._call(SessionState, _about(message.session, "PUT", "/drafter", message))

    async def change_policy(self, policy: Policy) -> SessionState:
        return await self._call(SessionState, _about(policy.session, "POST", "/policy", policy))

    async def self_decode(self, session: bytes, tokens: int | None, reason: Alone) -> None:
        request = _about(session, "POST", "/self-decode", reason=reason, tokens=tokens or None)
        await self._send(request)

    async def state(self, session: bytes) -> SessionState:
        return await self._call(SessionState, _about(session, "GET"))

    async def turn(self, session: bytes, wait_s: float) -> SessionState:
        """Long-poll the verifier until the session stops self-decoding, and return its state."""
        return await self._call(SessionState, _about(session, "GET", "/turn"), wait_s)

    async def cancel(self, session: bytes) -> SessionState:
        return await self._call(SessionState, _about(session, "DELETE"))

    async def suspend(self, session: bytes) -> None:
        await self._send(_about(session, "POST", "/suspend"))

    async def propose(self, proposal: Proposal, wait_s: float) -> Verdict:
        return await self._call(Verdict, _request("POST", "proposals", proposal), wait_s)

    async def output(self, session: bytes, start: int, wait_s: float) -> Output:
        return await self._call(Output, _about(session, "GET", "/output", from_=start), wait_s)

    async def prompt_logprobs(self, session: bytes, start: int, wait_s: float) -> Output:
        request = _about(session, "GET", "/prompt-logprobs", from_=start)
        return await self._call(Output, request, wait_s)

    async def rounds(self, session: bytes, start: int) -> Rounds:
        return await self._call(Rounds, _about(session, "GET", "/rounds", from_=start))

    async def status(self) -> Status:
        return codec.decode_small(Status, await self._send(_request("GET", "status")))

    async def summary(self) -> Summary:
        return await self._call(Summary, _request("GET", "summary"))

    async def activity(self) -> Activity:
        return await self._call(Activity, _request("GET", "activity"))


class DrafterClient(Client):
    async def assign(self, assignment: Assignment) -> None:
        await self._send(_request("POST", "assignments", assignment))

    async def withdraw(self, session: bytes, assign_seq: int) -> None:
        path = f"assignments/{to_base64url(session)}"
        await self._send(_request("DELETE", path, assign_seq=assign_seq))


class RouterClient(Client):
    async def instances(self) -> list[Status]:
        return (await self._call(Instances, _request("GET", "instances"))).instances

    async def report(self, status: Status) -> None:
        path = f"instances/{to_base64url(status.instance.encode())}/status"
        await self._send(_request("PUT", path, status))


class Routers:
    """A client of all the routers. A call that fails at one router goes on to the others.

    The last byte of a session's id picks the router that is tried first. That shares the sessions
    out, and brings all the calls about one session to the router that has its opening in memory. A
    router that has failed is passed over until it answers a trial.
    """

    def __init__(self, transport: Transport, uris: Sequence[str], timeout_s: float) -> None:
        self._transport = transport
        self._listed = tuple(uris)
        self._uris = list(uris)
        """The routers in the order in which they are tried, with the latest to fail at the end."""
        self._failed: dict[str, None] = {}
        self._calls = dict.fromkeys(uris, 0)
        self._timeout_s = timeout_s

    def is_crowded(self, session: bytes) -> bool:
        """Return whether a session's router has far more of our calls in progress than another."""
        calls = self._calls[self._listed[session[-1] % len(self._listed)]]
        return calls >= min(self._calls.values()) + _CROWDED_CALLS

    # A trial of a failed router names no real session, and succeeds only if it can read etcd.

    async def try_failed_by_reading(self) -> None:
        await self._try_failed(_about(NO_SESSION, "GET", "/request"))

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
        key = request.group or request.session
        return codec.decode(Location, await self._send(_request("POST", "sessions", request), key))

    async def locate(self, session: bytes) -> Location:
        return codec.decode(Location, await self._ask(session, "GET"))

    async def recall(self, session: bytes) -> SessionRequest:
        return codec.decode(SessionRequest, await self._ask(session, "GET", "/request"))

    async def attachment(self, session: bytes) -> bytes:
        return codec.decode(Attachment, await self._ask(session, "GET", "/attachment")).attachment

    async def output(self, session: bytes, start: int) -> Output:
        return codec.decode(Output, await self._ask(session, "GET", "/output", from_=start))

    async def prompt_logprobs(self, session: bytes, start: int) -> Output:
        body = await self._ask(session, "GET", "/prompt-logprobs", from_=start)
        return codec.decode(Output, body)

    async def rounds(self, session: bytes, start: int) -> Rounds:
        return codec.decode(Rounds, await self._ask(session, "GET", "/rounds", from_=start))

    async def stored(self, session: bytes) -> StoredSession:
        return StoredSession.from_bytes(session, await self._ask(session, "GET", "/stored"))

    async def delete(self, session: bytes) -> None:
        await self._ask(session, "DELETE", "/stored")

    async def suspend(self, session: bytes, counted: int | None = None) -> None:
        await self._ask(session, "POST", "/suspend", counted=counted)

    async def resume(self, session: bytes) -> Location:
        return codec.decode(Location, await self._ask(session, "POST", "/resume"))

    async def cancel(self, session: bytes) -> None:
        await self._ask(session, "DELETE")

    async def change_policy(self, session: bytes, sampling: Sampling) -> SessionState:
        request = _about(session, "POST", "/policy", sampling)
        return codec.decode(SessionState, await self._send(request, session))

    async def _ask(self, session: bytes, method: str, tail: str = "", **query: object) -> bytes:
        return await self._send(_about(session, method, tail, None, **query), session)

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
