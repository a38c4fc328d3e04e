"""The values of the commit log (section 6.8). Every value carries its format version, `v`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from sdcp.protocol.wire import codec
from sdcp.protocol.wire.messages import (
    Contract,
    Hash32,
    Logprobs,
    Message,
    Options,
    Origin,
    Sampling,
    Tokens,
    Uint,
    Uri,
    Verdict,
)
from sdcp.protocol.wire.problems import Malformed


class Stored(Message):
    v: Literal[1] = 1


class Fence(Stored):
    """A session's current epoch, and the one verifier that may append to its log."""

    epoch: Uint
    owner: Uri
    identity: Hash32 | None = None
    """The identity of the model that began the answer. No other model may continue it."""


class Secret(Stored):
    """The key with which a cluster's verifiers name and sign their KV pages."""

    secret: Hash32


class Opening(Message):
    """The first record of a commit log, which holds what the session was asked to do."""

    v: Annotated[Literal[1, 2, 3], AfterValidator(lambda _: 3)] = 3
    """The format version. Stored versions 1 and 2 only lack optional members, so they are read as
    3. A stored opening then equals one that is built from the same request.
    """
    kind: Literal["opening"] = "opening"
    contract: Contract
    prompt: Tokens
    options: Options = Options()


class Round(Stored):
    """A commit record. It holds all that a successor needs to go on from this round."""

    kind: Literal["round"] = "round"
    verdict: Verdict
    drafter: Uri | None = None  # A self-decoded round has none, even if a head drafted.
    # These are the number of proposed tokens, and the escalation counters of section 6.5.2.
    m: Uint
    c: Uint
    g: Uint
    j: Uint
    logprobs: list[Logprobs] | None = None  # Each emitted token has one entry.
    cached: Uint | None = None  # Round 1 counts the prompt tokens found in the prefix cache.

    def summary(self, us: int | None = None, alone: str | None = None) -> tuple[Any, ...]:
        """Return the fields of a `RoundSummary` in order, since a tuple is far smaller to keep."""
        sizes = self.m, self.verdict.accepted, len(self.verdict.emitted)
        return self.verdict.epoch, self.drafter, *sizes, self.verdict.action, us, alone

    def origins(self) -> list[Origin]:
        accepted = self.verdict.accepted
        own = Origin.CORRECTED if accepted < self.m else Origin.ADDED
        origins = [Origin.ACCEPTED] * accepted + [own if self.m else Origin.SELF_DECODED]
        return origins[: len(self.verdict.emitted)]


class PolicyChange(Stored):
    kind: Literal["policy"] = "policy"
    epoch: Uint
    from_round: Uint
    sampling: Sampling


class Failure(Stored):
    """The record of a session that was cancelled, abandoned, or refused by the model."""

    kind: Literal["failure"] = "failure"
    epoch: Uint
    reason: str
    code: str | None = None
    """The API's error code, if the model refused the session for a fault of its client."""

    def client_error(self) -> str | None:
        """Return the API's error code, which a stored record without one implies by its reason."""
        is_unmarked = self.code is None and self.reason.startswith("No token can come next")
        return "no_token_left" if is_unmarked else self.code


CANCELLED = "cancelled"

Record = Round | PolicyChange | Failure

_KINDS: dict[Any, type[Record]] = {"round": Round, "policy": PolicyChange, "failure": Failure}


def validate_record(item: Any) -> Record:
    if not isinstance(item, dict) or item.get("kind") not in _KINDS:
        raise Malformed("not a commit log record")
    return codec.validate(_KINDS[item["kind"]], item)


def epoch_of(record: Record) -> int:
    return record.verdict.epoch if isinstance(record, Round) else record.epoch
