"""What any front end needs, besides the tokens, to render an answer as the first one did."""

from enum import StrEnum
from hashlib import sha256
from typing import Any, Literal, Self

from sdcp.frontend.formats.parser import ReplyFormat
from sdcp.protocol.wire.identity import SESSION_ID_BYTES, to_base64url
from sdcp.protocol.wire.messages import Bytes16, Hash32, Message, Positive, Uint


class Kind(StrEnum):
    """The API that an answer belongs to. The value is what its ids start with."""

    CHAT = "chatcmpl-"
    COMPLETION = "cmpl-"
    RESPONSE = "resp_"


def kind_of(answer_id: str) -> Kind:
    return next((kind for kind in Kind if answer_id.startswith(kind)), Kind.COMPLETION)


class AnswerMetadata(Message):
    """It is stored in the `memo` of the answer's first session, which routers keep for us."""

    v: Literal[1, 2] = 1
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
    # The rest came with version 2.
    response: bool | None = None
    reply: ReplyFormat | None = None
    continues: bool | None = None  # the reply goes on from the last message
    special_tokens: bool | None = None  # they are shown
    echo: Literal["before", "alone"] | None = None  # the prompt is shown
    unstored: bool | None = None  # the request said `store: false`

    def with_members(self, **members: Any) -> Self:
        """Add those that have a value. A memo without any stays at version 1."""
        given = {name: value for name, value in members.items() if value}
        return self.model_copy(update=given | {"v": 2}) if given else self

    @property
    def kind(self) -> Kind:
        return Kind.RESPONSE if self.response else Kind.CHAT if self.chat else Kind.COMPLETION

    @property
    def id(self) -> str:
        return self.kind + to_base64url(self.first_session)

    def sessions(self) -> list[bytes]:
        """The id of each choice's session. They derive from the first, so they need no storing."""
        texts = (self.first_session + i.to_bytes(4) for i in range(1, self.prompts * self.n))
        return [self.first_session, *(sha256(text).digest()[:SESSION_ID_BYTES] for text in texts)]
