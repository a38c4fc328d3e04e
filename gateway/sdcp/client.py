"""A client for the resources of the spec's table 1. docs/conformance.md is its manual.

The names in `__all__` are public, and nothing else in this package is.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from os import PathLike
from pathlib import Path

from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.server.embedded import holder_of, serving
from sdcp.adapters.tls.files import TlsFiles
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import (
    Action,
    Assignment,
    Contract,
    ContractSampling,
    Event,
    Output,
    Policy,
    Proposal,
    Resume,
    Sampling,
    SessionOpen,
    SessionState,
    Status,
    Verdict,
)
from sdcp.protocol.wire.problems import BadContract, Problem, StaleBase
from sdcp.rpc.peers import DrafterClient, RouterClient, Routers, VerifierClient
from sdcp.rpc.resources import Call, Resource, Resources

__all__ = [
    "Action",
    "Assignment",
    "BadContract",
    "Client",
    "Contract",
    "ContractSampling",
    "Event",
    "Output",
    "Policy",
    "Problem",
    "Proposal",
    "Resume",
    "Sampling",
    "SessionOpen",
    "SessionState",
    "StaleBase",
    "Status",
    "Verdict",
    "extend_digest",
    "prompt_digest",
]

File = str | PathLike[str]


class Client:
    """One party to the protocol, known by its certificate. Every call may raise Problem."""

    def __init__(self, ca: File, cert: File, key: File, timeout_s: float = 30) -> None:
        self._tls = TlsFiles(ca=Path(ca), cert=Path(cert), key=Path(key))
        self._transport = Http2Transport(self._tls)
        self._timeout_s = timeout_s
        self.uri = holder_of(self._tls.cert.read_bytes()).uri
        """This party's base URI, from its certificate."""

    # Calls that a router makes

    async def open(self, verifier: str, message: SessionOpen) -> SessionState:
        """Open a session, or resume it in a new epoch (sections 6.1 and 6.9)."""
        return await self._verifier(verifier).open(message)

    async def name_drafter(self, assignment: Assignment) -> SessionState:
        """Send an assignment to its verifier, which must come before `assign` (section 6.1)."""
        return await self._verifier(assignment.verifier).assign(assignment)

    async def assign(self, assignment: Assignment) -> None:
        """Send an assignment to its drafter (section 6.1)."""
        await DrafterClient(self._transport, assignment.drafter, self._timeout_s).assign(assignment)

    async def change_policy(self, verifier: str, policy: Policy) -> SessionState:
        """Change the sampling profile from a later round on (section 6.6)."""
        return await self._verifier(verifier).change_policy(policy)

    # Calls that a drafter or a verifier makes

    async def report(self, router: str, status: Status) -> None:
        """Send a status to a router, and again within its `ttl_ms` (section 6.1)."""
        await RouterClient(self._transport, router, self._timeout_s).report(status)

    async def notify(self, router: str, event: Event) -> None:
        """Tell a router that a session needs it (section 6.5.2)."""
        await Routers(self._transport, [router], self._timeout_s).notify(event)

    async def propose(self, verifier: str, proposal: Proposal) -> Verdict:
        """Get a proposal's verdict. After a transient problem, send it again (section 6.9)."""
        return await self._verifier(verifier).propose(proposal, 0)

    async def output(self, verifier: str, session: bytes, start: int = 1) -> Output:
        """Read the committed tokens from index `start` on, counting from 1 (section 6.7)."""
        return await self._verifier(verifier).output(session, start, 0)

    def receiving_assignments(
        self, accept: Callable[[Assignment], Awaitable[None]], listen: str = ""
    ) -> AbstractAsyncContextManager[None]:
        """Serve `POST assignments` to routers, at `listen` (HOST:PORT) or else at `uri`.

        `accept` should start the work and return, or raise BadContract.
        """

        async def receive(call: Call) -> None:
            await accept(call.body(Assignment))

        resources = Resources([Resource("POST", "assignments", [Role.ROUTER], receive)])
        return serving(resources.handle, self._tls, self.uri, listen)

    def _verifier(self, uri: str) -> VerifierClient:
        return VerifierClient(self._transport, uri, self._timeout_s)
