"""The messages of the resources that we add to the spec's."""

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
"""The code of the refusal of a contract whose target and tokenizer no verifier has."""

Memo = Annotated[bytes, Field(max_length=64 << 10)]


class SessionRequest(Message):
    """The caller picks the id, so that a retry at any router creates nothing twice."""

    session: Bytes16
    contract: Contract
    prompt: Tokens
    speculate: bool = True
    options: Options = Options()
    memo: Memo | None = None  # the caller's own, stored with the session and never read by us
    group: Bytes16 | None = None  # its sessions are all retained for as long as any is
    attachment: Annotated[bytes, Field(max_length=MAX_ATTACHMENT_BYTES)] | None = None
    """Like the memo, but routers keep it out of memory and read it only when asked."""
    stored: bool | None = None
    """Whether the session moves to the object store when it has ended. If this is absent, it does
    if it has an attachment or runs in the background.
    """
    identity: Hash32 | None = None
    """Only verifiers that report it get the session. Without it, the first verifier's is taken."""


class Attachment(Message):
    attachment: bytes


class Location(Message):
    session: Bytes16
    epoch: Uint
    verifier: Uri
    drafter: Uri | None = None
    finish: ActionCode | None = None
    at_rest: bool | None = None  # no verifier holds it, and routers give its output
    counted: Uint | None = None  # the tokens charged for, if no front end is counting the rest


class Locations(Message):
    sessions: list[Location]


class Instances(Message):
    instances: list[Status]
    catalogue: Uint | None = None  # its revision


class Lookup(Message):
    """Pages, in the order of their text."""

    names: list[str]
    reading: bool  # or else about to publish those that are missing


class Found(Message):
    levels: bytes  # for each name, 2, 3, or 0 if it is at neither


class Level(Message):
    """Hits and misses count the pages of prompts."""

    level: Uint
    used_bytes: Uint
    budget_bytes: Uint
    hits: Uint
    misses: Uint


class Usage(Message):
    """What a gateway holds at this moment."""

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
