"""The stored facts that any front end needs, besides the tokens, to render an answer alike."""

from collections.abc import Collection
from hashlib import sha256
from typing import Any, Literal

from pydantic import model_validator

from sdcp.frontend.model_formats.checkpoint_parser import CheckpointParser
from sdcp.frontend.model_formats.parser import ReplyFormat, ReplyParser
from sdcp.frontend.model_formats.pieces import Parser
from sdcp.frontend.model_formats.stored_parser import NamedFormat, StoredParser
from sdcp.frontend.request.generation import Echo, Notes
from sdcp.protocol.wire.identifiers import SESSION_ID_BYTES, parse_session_id, to_base64url
from sdcp.protocol.wire.messages import Bytes16, Hash32, Message, Positive, Uint
from sdcp.protocol.wire.problems import NotFound

_FLAGS_OF_VERSION_1 = ("include_usage", "continuous_usage", "token_ids", "origins")
_ID_CHARACTERS = len(to_base64url(bytes(SESSION_ID_BYTES)))


class AnswerMetadata(Message):
    """The `memo` of an answer's first session, which routers store for the front ends."""

    v: Literal[4] = 4
    id_prefix: str
    first_session: Bytes16
    owner: Hash32
    model: str
    created: Uint
    prompts: Positive
    n: Positive
    stop: list[str]
    starts_a_text: bool  # The output does not continue the prompt's last word or message.
    notes: Notes  # Only the answer's dialect reads its notes.
    reply: ReplyFormat | None = None
    named_reply: NamedFormat | None = None  # This is the `reply` of versions 1 to 3.
    special_tokens: bool | None = None  # Special tokens are shown in the text.
    echo: Echo | None = None
    unstored: bool | None = None  # The request said `store: false`.

    @model_validator(mode="before")
    @classmethod
    def _read_versions_1_to_3(cls, memo: Any) -> Any:
        if not (isinstance(memo, dict) and (version := memo.get("v")) in (1, 2, 3)):
            return memo
        memo = {"named_reply" if key == "reply" else key: own for key, own in memo.items()}
        memo["v"] = 4
        if version == 3:
            return memo
        is_chat = bool(memo.get("chat"))
        return memo | {
            "id_prefix": "resp_" if memo.get("response") else "chatcmpl-" if is_chat else "cmpl-",
            "starts_a_text": is_chat and not memo.get("continues"),
            "notes": {name: True for name in _FLAGS_OF_VERSION_1 if memo.get(name)},
        }

    @property
    def id(self) -> str:
        return self.id_prefix + to_base64url(self.first_session)

    @property
    def may_reason(self) -> bool:
        if reply := self.reply:
            return bool(reply.format.reasoning or reply.response_template)
        return bool(self.named_reply and self.named_reply.reasoning)

    def parser(self, session: bytes) -> Parser | None:
        if reply := self.reply:
            return (CheckpointParser if reply.response_template else ReplyParser)(reply, session)
        return StoredParser(self.named_reply, session) if self.named_reply else None

    def shown(self, special: Collection[str]) -> Collection[str]:
        """Return the special tokens whose text the client or the parser needs."""
        if self.special_tokens or (self.reply and self.reply.response_template):
            return special
        form = self.reply.format if self.reply else self.named_reply
        markup = form.markup() if form else ""
        return [text for text in special if text in markup] if markup else ()

    def sessions(self) -> list[bytes]:
        """Return the id of each choice's session. All derive from the first, so none is stored."""
        texts = (self.first_session + i.to_bytes(4) for i in range(1, self.prompts * self.n))
        return [self.first_session, *(sha256(text).digest()[:SESSION_ID_BYTES] for text in texts)]


def first_session_of(answer_id: str) -> bytes:
    try:
        return parse_session_id(answer_id[-_ID_CHARACTERS:])
    except ValueError:
        raise NotFound("not an answer's id") from None
