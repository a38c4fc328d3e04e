"""What any front end needs, besides the tokens, to render an answer as the first one did."""

from hashlib import sha256

from sdcp.protocol.identity import SESSION_ID_BYTES, to_base64url
from sdcp.protocol.messages import Bytes16, Hash32, Positive, Uint
from sdcp.protocol.records import Stored


def id_prefix(chat: bool) -> str:
    return "chatcmpl-" if chat else "cmpl-"


class AnswerMetadata(Stored):
    """It is stored in the `memo` of the answer's first session, which routers keep for us."""

    first_session: Bytes16
    owner: Hash32
    chat: bool
    model: str
    created: Uint
    prompts: Positive
    n: Positive
    stop: list[str]
    include_usage: bool
    continuous_usage: bool
    token_ids: bool
    origins: bool

    @property
    def id(self) -> str:
        return id_prefix(self.chat) + to_base64url(self.first_session)

    def sessions(self) -> list[bytes]:
        """The id of each choice's session. They derive from the first, so they need no storing."""
        texts = (self.first_session + i.to_bytes(4) for i in range(1, self.prompts * self.n))
        return [self.first_session, *(sha256(text).digest()[:SESSION_ID_BYTES] for text in texts)]
