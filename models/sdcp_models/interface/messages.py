"""The requests that a gateway sends to an engine, and the engine's replies.

An engine holds weights and KV, and runs one batch of requests at a time. Every request that
touches a session's KV is positional: it says how many of the session's tokens to keep, gives the
hash of those, and lists the tokens to add. So repeating a request is harmless, rolling back a
rejected draft needs no request of its own, and an engine that has lost the KV notices, and replies
with a `Miss`. The caller supplies every random value, so a reply depends on its request alone.

The annotations state what is valid. `wire` checks them where a batch enters the engine.
docs/models.md describes each field.
"""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Final, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, SkipValidation

# These are the acceptance rules: the two of section 6.4 of the spec, and ours.
GREEDY: Final = 1
SAMPLING: Final = 2
SHARED_NOISE: Final = 65280
ACCEPT_ALL: Final = 0
"""A rule outside the protocol that accepts every drafted token, to get a given text's logprobs."""
AcceptanceRule = Literal[0, 1, 2, 65280]

BAN: Final = -100
"""The logit bias at which a token is forbidden outright."""
MAX_BRANCHES: Final = 64
RUNNERS_UP: Final = 3
"""The number of alternative tokens that a draft model reports beside each first choice."""

# The codes of a `Refusal`.
NO_TOKEN_LEFT: Final = "no_token_left"
GRAMMAR_TOO_COMPLEX: Final = "grammar_too_complex"

Count = Annotated[int, Field(ge=0, strict=True)]
Draw = Annotated[float, Field(ge=0, lt=1)]
NoiseKey = Annotated[int, Field(ge=0, lt=2**64, strict=True)]
PageBytes = bytes | memoryview

_VALIDATION = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """Temperature, top-k and top-p, applied in that order. The defaults change nothing."""

    __pydantic_config__: ClassVar = _VALIDATION

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0


@dataclass(frozen=True, slots=True)
class ProcessorParams:
    """What changes a session's logits before they are sampled. The defaults change nothing."""

    __pydantic_config__: ClassVar = _VALIDATION | ConfigDict(extra="forbid")

    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    repetition_window: Annotated[int, Field(gt=0)] | None = None
    """How many of the last tokens the repetition penalty covers, if not the whole text."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    bias: list[tuple[Count, float]] = field(default_factory=list)
    min_tokens: Count = 0
    grammar: str | None = None
    """The grammar that the output must match, in llguidance's own format."""
    stop: list[Count] = field(default_factory=list)
    """The stop tokens. `min_tokens` forbids them, and a grammar allows them once it is complete."""
    reasoning_tokens: Count = 0
    """The length from which an output without the token `reasoning_end` gets `reasoning_close`."""
    reasoning_end: Count = 0
    reasoning_close: list[Count] = field(default_factory=list)
    """All the tokens of the markup that closes reasoning, or none if there is no limit."""


@dataclass(frozen=True, slots=True)
class SparseRows:
    """The drafter's distributions q: the non-zero entries of each row, one row after another."""

    lengths: list[int]
    ids: NDArray[np.int32]
    probs: NDArray[np.float32]

    @classmethod
    def one_hot(cls, tokens: list[int]) -> Self:
        """Return q rows that give each token a probability of 1, for an unsampled draft."""
        return cls([1] * len(tokens), np.array(tokens, np.int32), np.ones(len(tokens), np.float32))

    def part(self, start: int, stop: int) -> Self:
        entries = slice(sum(self.lengths[:start]), sum(self.lengths[:stop]))
        return type(self)(self.lengths[start:stop], self.ids[entries], self.probs[entries])


# Requests


@dataclass(slots=True)
class InfoRequest:
    op: ClassVar = "info"


@dataclass(slots=True)
class ReleaseRequest:
    op: ClassVar = "release"

    session: str


@dataclass(slots=True)
class ReleaseAllRequest:
    """Release every session whose name starts with `starting_with`."""

    op: ClassVar = "release_all"

    starting_with: str


@dataclass(slots=True)
class SaveRequest:
    """Read one KV page out of the pool. `page` is its prefix hash in hexadecimal."""

    op: ClassVar = "save"

    page: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


@dataclass(slots=True)
class PrepareRequest:
    """Give a set of processor settings a name, so that they need not travel with every round."""

    op: ClassVar = "prepare"

    name: str
    params: ProcessorParams


@dataclass(slots=True)
class Positional:
    """Keep the session's first `keep` tokens, whose hash is `prefix`, and add `tokens`."""

    __pydantic_config__: ClassVar = _VALIDATION

    session: str
    keep: Count
    prefix: str
    tokens: Annotated[list[Count], Field(min_length=1)]
    scope: str | None = None
    """The session's cache scope. Only sessions of one scope share the pages of a common prefix."""


@dataclass(slots=True)
class AdoptRequest(Positional):
    """Add as many of the tokens as need no forward pass: first those on the pages in `kv`, and
    then those on pages that the pool already has.
    """

    op: ClassVar = "adopt"

    kv: SkipValidation[PageBytes] = b""


@dataclass(slots=True)
class ExtendRequest(Positional):
    """Compute the tokens' KV and no logits. This is one chunk of a prefill."""

    op: ClassVar = "extend"


@dataclass(slots=True, kw_only=True)
class Processed(Positional):
    processors: str | None = None
    """The name that a prepare request gave to the session's logits processors."""
    prompt_tokens: Count | None = None
    """How many of the session's tokens are its prompt, which logits processors need to know."""


@dataclass(slots=True, kw_only=True)
class VerifyRequest(Processed):
    """Score `draft` after the tokens, and apply the acceptance rule. With an empty draft this is
    a plain decode step.
    """

    op: ClassVar = "verify"

    draft: list[Count]
    rule: AcceptanceRule
    sampling: SamplingParams | None = None
    accept_draws: list[Draw] = field(default_factory=list)
    token_draws: list[Draw] = field(default_factory=list)
    noise_keys: list[NoiseKey] = field(default_factory=list)
    q: SkipValidation[SparseRows | None] = None
    logprobs: Count | None = None
    branches: list[tuple[Count, Count]] = field(default_factory=list)
    """The branches of a draft tree: each a place in the draft, and another token for that place."""

    def __post_init__(self) -> None:
        m, q_rows = len(self.draft), len(self.q.lengths) if self.q else 0
        lengths = len(self.accept_draws), len(self.token_draws), q_rows
        if self.rule == SAMPLING and lengths != (m, m + 1, m):
            raise ValueError("rule 2 needs M accept_draws, M + 1 token_draws and M q_lengths")
        if self.rule == SHARED_NOISE and len(self.noise_keys) != m + 1:
            raise ValueError("rule 65280 needs M + 1 noise_keys")
        if self.branches and self.rule not in (GREEDY, SHARED_NOISE):
            raise ValueError("branches need rule 1 or 65280")
        if len(self.branches) > MAX_BRANCHES or any(place >= m for place, _ in self.branches):
            raise ValueError(f"there are at most {MAX_BRANCHES} branches, each at a place below M")


@dataclass(slots=True, kw_only=True)
class DecodeRequest(Processed):
    """Run up to `rounds` rounds with no outside draft, until `max_tokens` or a token in `stop`.

    Each round verifies up to `m` tokens from the model's own draft head, if it has one. Round r
    takes the r-th M `accept_draws` and M + 1 `token_draws`. Each token has one of `noise_keys`.
    """

    op: ClassVar = "decode"

    rule: Literal[1, 2, 65280]
    rounds: Annotated[int, Field(ge=1, strict=True)]
    max_tokens: Annotated[int, Field(ge=1, strict=True)]
    m: Count = 0
    stop: list[Count] = field(default_factory=list)
    sampling: SamplingParams | None = None
    accept_draws: list[Draw] = field(default_factory=list)
    token_draws: list[Draw] = field(default_factory=list)
    noise_keys: list[NoiseKey] = field(default_factory=list)
    logprobs: Count | None = None

    def __post_init__(self) -> None:
        lengths = len(self.accept_draws), len(self.token_draws)
        if self.rule == SAMPLING and lengths != (self.rounds * self.m, self.rounds * (self.m + 1)):
            raise ValueError("rule 2 needs M accept_draws and M + 1 token_draws for each round")
        if self.rule == SHARED_NOISE and len(self.noise_keys) != self.max_tokens:
            raise ValueError("rule 65280 needs max_tokens noise_keys")


@dataclass(slots=True, kw_only=True)
class DraftRequest(Processed):
    """Generate up to `m` tokens: greedily without `sampling`, and otherwise from `noise_keys` if
    there are any, or else from `draws`.
    """

    op: ClassVar = "draft"

    m: Annotated[int, Field(ge=1, strict=True)]
    sampling: SamplingParams | None = None
    draws: list[Draw] = field(default_factory=list)
    noise_keys: list[NoiseKey] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    confidence_floors: list[float] = field(default_factory=list)
    hint: list[Count] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.sampling is not None and len(self.noise_keys or self.draws) < self.m:
            raise ValueError("sampling needs m draws or m noise_keys")

    @property
    def rule(self) -> AcceptanceRule:
        """The acceptance rule that suits the way in which the tokens are picked."""
        if self.sampling is None:
            return GREEDY
        return SHARED_NOISE if self.noise_keys else SAMPLING


PassRequest = ExtendRequest | VerifyRequest | DecodeRequest | DraftRequest
"""The requests that take part in a forward pass."""

Request = (
    InfoRequest
    | ReleaseRequest
    | ReleaseAllRequest
    | SaveRequest
    | PrepareRequest
    | AdoptRequest
    | PassRequest
)


# Replies. In each, `reused` counts the request's tokens whose pages the pool already had.


@dataclass(slots=True)
class Miss:
    """The session does not hold the prefix. Send its tokens again, with `keep` 0."""


@dataclass(slots=True)
class Unprepared:
    """The request's logits processors are unknown, or their grammar is still compiling or computing
    its masks. Prepare them again, and then repeat the request.
    """


@dataclass(slots=True)
class Refusal:
    """The request is bad, and would be refused again. The rest of its batch is unharmed."""

    error: str
    code: str | None = None
    """The code for the API's 400, which is set only if the fault is in the end user's request."""


@dataclass(slots=True)
class Done:
    """The reply to an extend, a release or a prepare."""

    reused: int = 0


@dataclass(slots=True)
class InfoReply:
    """What an engine serves and can do. Two replies are equal if the sessions and pages of one
    engine suit the other.
    """

    model: bytes
    tokenizer: bytes
    vocab: int
    context: int = field(compare=False)
    """The longest sequence that fits. Like the pool's size, it can differ at each start."""
    page_tokens: int
    page_bytes: int
    kv_format: str
    pool_tokens: int = field(compare=False)
    pages_used: int = field(compare=False)
    pages_spare: int = field(compare=False)
    """Pages that no session holds, and that the pool keeps in case their prefix comes again."""
    features: tuple[str, ...] = field(compare=False)
    batch_tokens: int = field(compare=False)
    """The most tokens that the engine runs in one forward pass."""
    pages_total: int = field(default=0, compare=False)
    sessions: int = field(default=0, compare=False)
    device: str = "cpu"
    runs_ahead: bool = False
    """Whether the engine queues all a draft's passes at once, so stopping early saves nothing."""
    array_formats: tuple[int, ...] = field(default=(), compare=False)
    """The versions of the array encoding that the engine reads. Every engine reads JSON."""
    head_tokens: int = field(default=0, compare=False)
    """The longest draft of the model's own head, or 0 if it has none."""
    head_s: float = field(default=0, compare=False)
    """The time that the head adds to a pass for each token that it drafts."""
    max_sessions: int = field(default=0, compare=False)
    """The most sessions that can hold KV at once, or 0 if only the pool limits them."""
    session_tokens: int = field(default=0, compare=False)
    """What a session takes of the pool besides its text, such as its recurrent state."""
    window_tokens: int = field(default=0, compare=False)
    window_share: float = field(default=0, compare=False)
    """The share of a token's KV that is freed once `window_tokens` tokens have followed it."""
    vocabulary: str = field(default="", compare=False)
    """A hexadecimal digest of what each token id means, however the tokenizer's file was saved."""
    name: str = field(default="", compare=False)
    """The name by which users choose this draft model."""
    configuration: str = ""
    """A hexadecimal digest of the checkpoint's settings that change its logits."""
    arithmetic: str = ""
    """Words for the engine, the device and the number types that the model really runs on."""


@dataclass(slots=True)
class SaveReply:
    kv: PageBytes
    """The page's contents, which are empty if the pool does not have the page."""


@dataclass(slots=True)
class AdoptReply:
    held: int
    """How many tokens the session now has in the KV."""
    reused: int = 0


@dataclass(slots=True)
class VerifyReply:
    accepted: int
    token: int
    """The target's own token, which follows the accepted ones."""
    logprob_ids: list[int] = field(default_factory=list)
    logprob_values: list[float] = field(default_factory=list)
    reused: int = 0
    branch: int | None = None
    """The index of the request's branch that is the last accepted token, if one is."""

    def accepted_of(self, request: VerifyRequest) -> list[int]:
        if self.branch is None:
            return request.draft[: self.accepted]
        place, token = request.branches[self.branch]
        return [*request.draft[:place], token]

    def logprobs(self) -> list[tuple[list[int], list[float]]]:
        """Return the ids and log probabilities of each emitted token and its alternatives."""
        return _by_token(self.logprob_ids, self.logprob_values, self.accepted + 1)


@dataclass(slots=True)
class DecodeReply:
    tokens: list[int] = field(default_factory=list)
    """Each round's accepted tokens, and then the target's own."""
    drafted: list[int] = field(default_factory=list)
    """For each round, the number of tokens that the head proposed."""
    emitted: list[int] = field(default_factory=list)
    """For each round, the number of `tokens` that are its own."""
    logprob_ids: list[int] = field(default_factory=list)
    logprob_values: list[float] = field(default_factory=list)
    reused: int = 0

    def logprobs(self) -> list[tuple[list[int], list[float]]]:
        return _by_token(self.logprob_ids, self.logprob_values, len(self.tokens))


def _by_token(
    ids: list[int], values: list[float], tokens: int
) -> list[tuple[list[int], list[float]]]:
    width = len(ids) // tokens
    starts = range(0, len(ids), width or 1)
    return [(ids[start : start + width], values[start : start + width]) for start in starts]


@dataclass(slots=True)
class DraftReply:
    tokens: list[int]
    confidences: list[float] = field(default_factory=list)
    q: SparseRows | None = None
    reused: int = 0
    forced: list[int] = field(default_factory=list)
    """The places in `tokens` where the grammar left no choice."""
    runners_up: list[int] = field(default_factory=list)
    """The next best RUNNERS_UP tokens at each place, end to end. A draft with q has none."""
    runner_up_confidences: list[float] = field(default_factory=list)


Reply = (
    Miss
    | Unprepared
    | Refusal
    | Done
    | InfoReply
    | SaveReply
    | AdoptReply
    | VerifyReply
    | DecodeReply
    | DraftReply
)
