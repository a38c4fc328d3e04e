"""The progress of all of a verifier's running sessions, in one message that is cheap to read."""

import struct
from collections.abc import Iterable
from typing import NamedTuple, Self

from pydantic import field_validator

from sdcp.protocol.wire.messages import Message

_ENTRY = struct.Struct(">16sQQ???")


class Progress(NamedTuple):
    session: bytes
    epoch: int
    round: int
    busy: bool
    has_drafter: bool
    """Whether the verifier awaits proposals, or a drafter stands by while it decodes alone."""
    has_kv: bool


class Summary(Message):
    """The packed `Progress` of each of a verifier's sessions, except those that await a router."""

    sessions: bytes

    @field_validator("sessions")
    @classmethod
    def _has_whole_entries(cls, sessions: bytes) -> bytes:
        if len(sessions) % _ENTRY.size:
            raise ValueError(f"each entry must have {_ENTRY.size} bytes")
        return sessions

    @classmethod
    def of(cls, sessions: Iterable[Progress]) -> Self:
        return cls(sessions=b"".join(_ENTRY.pack(*progress) for progress in sessions))

    def by_session(self) -> dict[bytes, Progress]:
        return {entry[0]: Progress(*entry) for entry in _ENTRY.iter_unpack(self.sessions)}
