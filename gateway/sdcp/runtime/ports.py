"""The interfaces through which roles do all I/O. Adapters and the simulation implement them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from sdcp.protocol.wire import problems
from sdcp.protocol.wire.identifiers import Peer
from sdcp_models.interface import messages


class NoAnswer(problems.Unavailable):
    """A peer, the store or the model did not answer. The call may still have taken effect."""


# HTTP


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str  # The path is relative to the peer's base URI.
    query: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    content_type: str = ""
    accept: str = ""


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    body: bytes = b""
    content_type: str = ""

    @classmethod
    def of_problem(cls, problem: problems.Problem) -> Self:
        return cls(problem.status, problem.to_json(), problems.MEDIA_TYPE)


Handler = Callable[[Peer, Request], Awaitable[Response]]


class Transport(Protocol):
    async def send(self, base_uri: str, request: Request, timeout_s: float) -> Response: ...


class Monitored(Protocol):
    def fit(self) -> bool:
        """Return whether the gateway can take new work."""

    def set_gauges(self) -> None: ...


class Gateway(Monitored, Protocol):
    """A router, drafter, verifier or cache, as the HTTP server that hosts it sees it."""

    def start(self) -> None: ...

    async def handle(self, peer: Peer, request: Request) -> Response: ...

    async def drain(self) -> None:
        """Hand the work in progress to other instances."""


# The store: the part of etcd's data model that we use


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    value: bytes | None  # A watch gives None for a key that was deleted.
    revision: int


@dataclass(frozen=True, slots=True)
class Holds:
    """A transaction's guard: the key has this value or, with None, does not exist."""

    key: str
    value: bytes | None


@dataclass(frozen=True, slots=True)
class Put:
    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class Delete:
    key: str
    prefix: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    succeeded: bool
    revision: int
    found: Mapping[str, Entry]  # A failed transaction returns the guarded keys that exist.


STORE_FULL = "etcd is full, and takes no writes until its operator frees space"
STORE_SHARED = (
    "Routers do not compact etcd, since it holds another program's keys, or their user may not "
    "look for any. It fills up unless it is started with --auto-compaction-retention=5m. If it is "
    "sdcp's alone, you can instead let that user read every key and compact."
)


class Store(Protocol):
    """A client of etcd. Reads are linearizable, and an unknown outcome raises NoAnswer."""

    @property
    def is_full(self) -> bool:
        """Return whether the last answered write found no space. Deletions work even then."""

    async def revision(self) -> int: ...

    async def get(self, key: str) -> Entry | None: ...

    async def scan(self, prefix: str) -> tuple[list[Entry], int]:
        """Return the entries under a prefix in key order, and the revision of that snapshot."""

    async def last(self, prefix: str) -> Entry | None: ...

    async def transact(
        self, guards: Sequence[Holds], writes: Sequence[Put | Delete]
    ) -> Outcome: ...

    def watch(self, prefix: str, after_revision: int) -> AsyncIterator[Entry]:
        """Yield each change under a prefix, and raise NoAnswer when the watch is lost."""

    async def may_hold_keys_outside(self, prefix: str) -> bool:
        """Return whether any key lies outside a prefix, or True if we are not allowed to look."""

    async def compact(self, revision: int) -> None:
        """Drop the history before a revision, unless another client already has."""


# The object store: level 3 of the cache, and the stored answers


@dataclass(frozen=True, slots=True)
class Listed:
    name: str
    size: int
    age_s: float  # The age counts from when the object was written.


class ObjectStore(Protocol):
    """A bucket or a folder of named objects. Every method raises NoAnswer when it fails."""

    def listing(self) -> AsyncIterator[Listed]:
        """Yield every object in the store, in any order."""

    async def get(self, name: str) -> bytes | None: ...

    async def put(self, name: str, body: bytes) -> None: ...

    async def delete(self, name: str) -> None: ...


# The model


class Model(Protocol):
    async def run(self, requests: Sequence[messages.Request]) -> list[messages.Reply]:
        """Run the requests as one batch, and raise NoAnswer if the batch as a whole fails."""
