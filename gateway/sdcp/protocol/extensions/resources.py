"""Our own messages for creating and finding sessions, cache lookups, and gateways' usage."""

from typing import Annotated

from pydantic import Field

from sdcp.protocol.wire.messages import (
    ActionCode,
    Bytes16,
    Contract,
    Hash32,
    Message,
    Options,
    Percent,
    Status,
    Tokens,
    Uint,
    Uri,
)

MAX_ATTACHMENT_BYTES = 768 << 10
UNKNOWN_MODEL = "unknown_model"
"""A router refuses a contract with this code if no verifier has its target and tokenizer."""

MAX_MEMO_BYTES = 64 << 10

Memo = Annotated[bytes, Field(max_length=MAX_MEMO_BYTES)]


class SessionRequest(Message):
    """A request to create a session. The caller picks the id, so that retries are idempotent."""

    session: Bytes16
    contract: Contract
    prompt: Tokens
    speculate: bool = True
    options: Options = Options()
    memo: Memo | None = None  # These bytes are stored for the caller, and never interpreted.
    group: Bytes16 | None = None  # A group's sessions are all retained for as long as any is.
    attachment: Annotated[bytes, Field(max_length=MAX_ATTACHMENT_BYTES)] | None = None
    """Bytes stored for the caller, which routers keep out of memory and read only when asked."""
    stored: bool | None = None
    """Whether the ended session moves to the object store. By default it does so if it has an
    attachment or runs in the background.
    """
    identity: Hash32 | None = None
    """The model identity that the session's verifiers must have; by default, the first one's."""


class Attachment(Message):
    attachment: bytes


class Location(Message):
    session: Bytes16
    epoch: Uint
    verifier: Uri
    drafter: Uri | None = None
    finish: ActionCode | None = None
    at_rest: bool | None = None  # No verifier holds the session, and routers give its output.
    counted: Uint | None = None  # This many tokens were charged for before the last reader left.


class Locations(Message):
    sessions: list[Location]


class Instances(Message):
    instances: list[Status]
    catalogue: Uint  # A front end reads the catalogue again when this revision changes.


class Lookup(Message):
    """A question to a cache about which KV pages it has, named in the order of their text."""

    names: list[str]
    reading: bool  # If this is false, the caller is about to publish the missing pages.


class Found(Message):
    levels: bytes  # Each byte is a page's cache level, 2 or 3, or 0 if the page is missing.


class Level(Message):
    """The use of one cache level. Hits and misses count prompts' KV pages."""

    level: Uint
    used_bytes: Uint
    budget_bytes: Uint
    hits: Uint
    misses: Uint


class Usage(Message):
    """A gateway's present load and memory use, as `sdcp status` shows them."""

    load: Percent = 0
    sessions: Uint = 0
    model: Hash32 | None = None
    tokenizer: Hash32 | None = None
    vocab: Uint | None = None
    device: str | None = None
    kv_pages: Uint | None = None
    objects: Uint | None = None
    levels: list[Level] = Field(default=[])
    cache_faults: Uint | None = None
    cache_mbps: Uint | None = None
    unpublished_pages: Uint | None = None
