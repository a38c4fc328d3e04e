"""The facts that the checks know about the implementation under test, and their calls to it.

Messages are plain maps, so that a check can send what our own types would refuse.
"""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, TypeVar

import cbor2

from sdcp.conformance.suite import Failed, Skipped, given, require, same
from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.codec import M
from sdcp.protocol.wire.digests import pack_tokens
from sdcp.protocol.wire.identifiers import Role, to_base64url
from sdcp.protocol.wire.messages import Assignment, Message, Output, SessionState, Status, Verdict
from sdcp.runtime.ports import Handler, Request, Response, Transport

T = TypeVar("T")
Map = dict[str, Any]

PROMPT = [3, 5, 7, 11]
UNKNOWN_KEY: Map = {"x-conformance": [1, {"nested": b"\0"}]}

EXTENSIONS: dict[type[Message], set[str]] = {
    Assignment: {"assign_seq", "cost", "standby", "alpha_milli"},
    Output: {"committed", "digest", "tally", "reason", "origins", "logprobs"},
    SessionState: {"m_cap", "sampling", "busy", "kv", "cost", "standby", "alpha_milli"},
    Status: {"model", "tokenizer", "context", "boot_id", "capacity", "features"},
    Verdict: {"sampling", "cost"},
}
"""The keys that we add to the spec's messages. Another implementation may use them otherwise."""


def read(kind: type[M], content_type: str, body: bytes) -> M:
    same("the media type", content_type.partition(";")[0], codec.MEDIA_TYPE)
    try:
        return codec.validate(kind, _without_extensions(kind, codec.parse(body)))
    except problems.Problem as problem:
        raise Failed(f"not a valid {kind.__name__}: {problem}") from problem


def _without_extensions(kind: type[Message], item: object) -> object:
    if not isinstance(item, dict):
        return item
    return {
        key: _without_extensions(Status, value) if key == "status" else value
        for key, value in item.items()
        if key not in EXTENSIONS.get(kind, ())
    }


@dataclass(frozen=True, slots=True)
class Reply:
    response: Response

    def __str__(self) -> str:
        detail = self.response.body[:200] if self.response.status >= 400 else b""
        return f"{self.response.status} {detail.decode(errors='replace')!r}".removesuffix(" ''")

    def status(self, expected: int) -> None:
        require(self.response.status == expected, f"expected {expected}, and got {self}")

    def message(self, kind: type[M]) -> M:
        require(self.response.status in (200, 201), f"expected a {kind.__name__}, and got {self}")
        return read(kind, self.response.content_type, self.response.body)

    def refusal(self) -> str:
        """Require a 4xx reply in Problem Details, and return its type."""
        require(400 <= self.response.status < 500, f"expected a refusal, and got {self}")
        same("the media type", self.response.content_type.partition(";")[0], problems.MEDIA_TYPE)
        try:
            return str(json.loads(self.response.body).get("type"))
        except (ValueError, AttributeError):
            raise Failed(f"not Problem Details: {self}") from None

    def problem(self, kind: type[problems.Problem]) -> None:
        require(self.has(kind), f"expected {kind.status} {kind.suffix}, and got {self}")

    def has(self, kind: type[problems.Problem]) -> bool:
        return self.response.status == kind.status and self.refusal().endswith(str(kind.suffix))


@dataclass(frozen=True, slots=True)
class Party:
    """A role that the suite plays."""

    uri: str
    transport: Transport
    timeout_s: float

    async def send(
        self, method: str, url: str, path: str, body: Map | bytes | None = None, **query: str
    ) -> Reply:
        """Send a request. A dict body is encoded as CBOR with its keys in their given order."""
        content_type = "application/octet-stream" if isinstance(body, bytes) else codec.MEDIA_TYPE
        encoded = cbor2.dumps(body) if isinstance(body, dict) else body or b""
        request = Request(method, path, query, encoded, content_type if encoded else "")
        try:
            return Reply(await self.transport.send(url, request, self.timeout_s))
        except problems.Problem as problem:
            raise Failed(str(problem)) from problem

    def status(self, role: int, ttl_ms: int = 1000, load: int = 0) -> Map:
        return {"instance": self.uri, "role": role, "load": load, "queue": 0, "ttl_ms": ttl_ms}

    async def report(self, router: str, status: Map) -> Reply:
        path = f"instances/{to_base64url(self.uri.encode())}/status"
        return await self.send("PUT", router, path, status)


@dataclass(slots=True)
class Rig:
    url: str
    transport_of: Callable[[Role, str], Transport]
    listen: Callable[[Role, Handler], AbstractAsyncContextManager[str]]
    """A context that serves a handler in the given role, and yields the server's base URI."""
    timeout_s: float = 30
    target: bytes | None = None
    tokenizer: bytes | None = None
    vocab: int | None = None
    commit_log: str | None = None
    objects: str | None = None
    router: str | None = None
    start_session: Callable[[], Awaitable[None]] | None = None
    greedy_text: list[int] = field(default_factory=list)
    """The target's greedy answer to PROMPT, once a check has found it out."""
    _published: list[tuple[Party, str]] = field(default_factory=list)

    def party(self, role: Role, uri: str = "") -> Party:
        uri = uri or f"https://{role}.conformance.invalid"
        return Party(uri, self.transport_of(role, uri), self.timeout_s)

    def contract(self, terms: Map) -> Map:
        target, tokenizer = given(self.target, "--target"), given(self.tokenizer, "--tokenizer")
        limits = {"m_max": 8, "max_new": 24, "stop": [], "low_rounds": 99, "fallback": [5]}
        return {"rule": 1, "target": target, "tokenizer": tokenizer, **limits, **terms}

    async def publish(self, writer: Party, body: bytes) -> str:
        objects, name = given(self.objects, "--objects"), f"conformance-{os.urandom(8).hex()}"
        reply = await writer.send("PUT", objects, name, body)
        if reply.response.status >= 300:
            raise Skipped(f"{objects} did not take an object: {reply}")
        self._published.append((writer, name))
        return f"{objects}/{name}"

    async def release_objects(self) -> None:
        while self._published:
            writer, name = self._published.pop()
            with suppress(Failed):
                await writer.send("DELETE", self.objects or "", name)

    async def soon(self, awaited: Awaitable[T], otherwise: str) -> T:
        try:
            return await asyncio.wait_for(awaited, self.timeout_s)
        except TimeoutError:
            raise Failed(f"{otherwise} within {self.timeout_s:g} s") from None


def other_than(token: int) -> int:
    return 2 if token == 1 else 1


def first_digest(contract: Map) -> bytes:
    """Compute d[0] of PROMPT from a contract's raw map (sections 4.1 and 4.2)."""
    terms = sha256(b"SDCP-CONTRACT-1\0" + cbor2.dumps(contract, canonical=True)).digest()
    return sha256(b"SDCP-PREFIX-1\0" + terms + pack_tokens([len(PROMPT), *PROMPT])).digest()
