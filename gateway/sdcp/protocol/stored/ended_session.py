"""An ended session as one object of the object store. docs/storage.md gives the format."""

from hashlib import sha256
from typing import Self

from sdcp.protocol.extensions.resources import Attachment, Location, Memo, SessionRequest
from sdcp.protocol.stored.packing import Packed, unpack
from sdcp.protocol.stored.records import Fence, Opening, Record, Stored
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.messages import ActionCode, Bytes16, Logprobs
from sdcp.protocol.wire.problems import Malformed, NotFound

_CHECKSUM_BYTES = 32


class StoredSession(Stored):
    session: Bytes16
    fence: Fence
    finish: ActionCode
    speculate: bool
    opening: Opening
    log: Packed
    memo: Memo | None = None
    group: Bytes16 | None = None
    attachment: bytes | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """The prompt's logprobs, which no commit log has, and whose model may be gone when read."""

    def to_bytes(self) -> bytes:
        """Encode the session with a checksum that needs no key, so that it outlasts etcd's data."""
        content = codec.encode(self)
        return content + sha256(content).digest()

    @classmethod
    def from_bytes(cls, session: bytes, body: bytes) -> Self:
        content, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
        if sha256(content).digest() != checksum:
            raise Malformed("it does not match its checksum")
        if (stored := codec.decode(cls, content)).session != session:
            raise Malformed("it holds another session")
        return stored

    def records(self) -> list[Record]:
        return unpack(self.session, self.opening, [self.log])

    def location(self) -> Location:
        return Location(
            session=self.session,
            epoch=self.fence.epoch,
            verifier=self.fence.owner,
            finish=self.finish,
            at_rest=True,
        )

    def request(self) -> SessionRequest:
        return SessionRequest(
            session=self.session,
            contract=self.opening.contract,
            prompt=self.opening.prompt,
            speculate=self.speculate,
            options=self.opening.options,
            memo=self.memo,
            group=self.group,
            stored=True,
            identity=self.fence.identity,
        )

    def attached(self) -> Attachment:
        if self.attachment is None:
            raise NotFound("the session has no attachment")
        return Attachment(attachment=self.attachment)
