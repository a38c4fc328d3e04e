"""The messages of the resources that we add to the draft's."""

from sdcp.protocol.messages import (
    ActionCode,
    Bytes16,
    Contract,
    Hash32,
    Message,
    Percent,
    Status,
    Tokens,
    Uint,
    Uri,
)


class SessionRequest(Message):
    """The caller picks the id, so that a retry at any router creates nothing twice."""

    session: Bytes16
    contract: Contract
    prompt: Tokens
    speculate: bool = True


class Location(Message):
    session: Bytes16
    epoch: Uint
    verifier: Uri
    drafter: Uri | None = None
    finish: ActionCode | None = None


class Locations(Message):
    sessions: list[Location]


class Instances(Message):
    instances: list[Status]


class Usage(Message):
    """What a gateway holds at this moment."""

    load: Percent = 0
    sessions: Uint = 0
    model: Hash32 | None = None
    tokenizer: Hash32 | None = None
    kv_pages: Uint | None = None
    objects: Uint | None = None
