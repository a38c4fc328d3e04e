"""The pieces into which a parser cuts a reply, in the order in which the model wrote them."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Literal, NamedTuple, Protocol

Kind = Literal["reasoning", "text", "call", "arguments", "call_end"]


class ToolCall(NamedTuple):
    number: int
    id: str  # Each dialect puts its own prefix before the id.
    name: str


class Piece(NamedTuple):
    """A call is one `call`, any number of `arguments`, and a `call_end` unless it was cut off."""

    kind: Kind
    text: str = ""
    call: ToolCall | None = None


def text_of(pieces: Iterable[Piece], kind: Kind) -> str:
    return "".join([piece.text for piece in pieces if piece.kind == kind])


class Pieces:
    """The pieces that a parser has found and not yet returned."""

    def __init__(self, session: bytes) -> None:
        self.calls = 0
        self.open_call: ToolCall | None = None
        self.is_reasoning = False
        self._session = session
        self._found: list[tuple[Kind, list[str], ToolCall | None]] = []

    def add(self, kind: Kind, text: str) -> None:
        if self._found and self._found[-1][0] == kind:
            self._found[-1][1].append(text)
        elif text:
            self._found.append((kind, [text], self.open_call))

    def start_call(self, name: str) -> None:
        # Every front end must give a call the same id, so that a stream can be resumed.
        digest = sha256(b"call\0" + self._session + self.calls.to_bytes(4)).hexdigest()
        self.open_call = ToolCall(self.calls, digest[:24], name)
        self.calls += 1
        self._found.append(("call", [], self.open_call))

    def end_call(self) -> None:
        self._found.append(("call_end", [], self.open_call))
        self.open_call = None

    def add_call(self, name: str, arguments: str) -> None:
        self.start_call(name)
        self.add("arguments", arguments)
        self.end_call()

    def take(self) -> list[Piece]:
        found, self._found = self._found, []
        return [Piece(kind, "".join(texts), call) for kind, texts, call in found]


class Parser(Protocol):
    pieces: Pieces

    def push(self, text: str) -> None:
        """Read more of the reply."""

    def end(self, is_cut: bool) -> None:
        """Read to the end. `is_cut` says that a limit or a stop string interrupted the model."""
