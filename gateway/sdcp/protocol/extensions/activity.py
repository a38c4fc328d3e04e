"""A verifier's statistics for the dashboard. They are not stored, and hold no tokens."""

from enum import StrEnum
from typing import Annotated, Any, Final, Self

from pydantic import Field

from sdcp.protocol.wire.messages import ActionCode, Bytes16, Message, Uint, Uri

MAX_ROUNDS: Final = 256


class Alone(StrEnum):
    """The reason why the target decodes without a drafter."""

    FIRST_TOKEN = "first_token"
    NOT_REQUESTED = "not_requested"
    SATURATED = "saturated"
    DOES_NOT_PAY = "does_not_pay"
    NO_DRAFTER = "no_drafter"
    DRAFTERS_FAILED = "drafters_failed"
    REJECTED = "rejected"  # The contract's fallback list called for it.
    UNKNOWN = "unknown"


# A reason travels as text, so that one which the reader does not know is no error.
_Reason = Annotated[str, Field(max_length=32)]


class Totals(Message):
    tokens: Uint = 0
    proposed: Uint = 0
    accepted: Uint = 0
    takeovers: Uint = 0
    """The number of unfinished sessions that a failover opened at this verifier."""
    # The rest count only rounds that followed another of the same drafter, because the time of
    # any other round includes a wait for an assignment.
    timed_rounds: Uint = 0
    timed_tokens: Uint = 0
    timed_us: Uint = 0
    plain_us: Uint = 0
    """The estimated time that the target would have taken for the timed tokens without drafts."""
    guessed_rounds: Uint = 0
    """The number of rounds whose `plain_us` was overestimated from far larger passes."""


class Activity(Message):
    """A verifier's counts since its process started."""

    boot_id: Bytes16
    sessions: Uint
    totals: Totals
    alone: Annotated[dict[_Reason, Uint], Field(max_length=32)]
    """The number of self-decoded tokens for each reason."""


class RoundSummary(Message):
    epoch: Uint
    drafter: Uri | None = None
    m: Uint
    accepted: Uint
    emitted: Uint
    action: ActionCode
    # The log lacks the duration and the reason, so only the committing verifier knows them.
    us: Uint | None = None
    alone: _Reason | None = None

    @classmethod
    def of(cls, fields: tuple[Any, ...]) -> Self:
        return cls(**dict(zip(cls.model_fields, fields, strict=True)))


class Rounds(Message):
    epoch: Uint
    state: ActionCode
    round: Uint
    """The number of the session's last committed round."""
    rounds: Annotated[list[RoundSummary], Field(max_length=MAX_ROUNDS)]
    reason: str | None = None
