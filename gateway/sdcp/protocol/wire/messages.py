"""The messages of sections 4.1 and 5.2. Members after an "Extension" comment are ours."""

from enum import IntEnum
from typing import Annotated, Any, Final

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, model_validator

M_LIMIT: Final = 64
MAX_ALTERNATIVES: Final = 20
MAX_BIASES: Final = 1024
MAX_DRAFTER_NAME: Final = 256
MAX_GRAMMAR_CHARACTERS: Final = 256 << 10


class Action(IntEnum):
    """The action that a verdict calls for. The same codes name a session's state."""

    CONTINUE = 0
    REDUCE = 1
    SWITCH = 2
    SELF_DECODE = 3
    FINISH = 4
    FAIL = 5


class Rule(IntEnum):
    GREEDY = 1
    SAMPLING = 2
    SHARED_NOISE = 65280  # This rule is our extension, numbered in the private range.


class Origin(IntEnum):
    """Extension: the source of a committed token."""

    ACCEPTED = 0
    CORRECTED = 1  # The target chose the token in place of a rejected one.
    ADDED = 2  # The target chose the token after accepting a whole draft.
    SELF_DECODED = 3


class StatusRole(IntEnum):
    DRAFTER = 1
    VERIFIER = 2


LADDER: Final = (Action.REDUCE, Action.SWITCH, Action.SELF_DECODE, Action.FAIL)
CLOSED: Final = (Action.FINISH, Action.FAIL)
_ACTIONS: Final = {int(action): action for action in Action}


def _action(code: int) -> Action:
    return _ACTIONS.get(code, Action.FAIL)  # Section 5.2 reads an unknown action as "fail".


def _rung(code: int) -> int:
    if code not in LADDER:
        raise ValueError("must be reduce, switch, self_decode or fail")
    return code


Uint = Annotated[int, Field(ge=0, lt=2**64), PlainSerializer(int)]
Positive = Annotated[int, Field(ge=1, lt=2**64)]
Percent = Annotated[int, Field(ge=0, le=100)]
Permille = Annotated[int, Field(ge=0, le=1000)]
Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**64)]], Field(fail_fast=True)]
Hash32 = Annotated[bytes, Field(min_length=32, max_length=32)]
Bytes16 = Annotated[bytes, Field(min_length=16, max_length=16)]
Uri = Annotated[str, Field(max_length=2048)]
Features = Annotated[list[Annotated[str, Field(max_length=64)]], Field(max_length=64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
ActionCode = Annotated[Uint, AfterValidator(_action)]
Rung = Annotated[Uint, AfterValidator(_rung)]


class Message(BaseModel):
    """A frozen value that is valid once built. Unknown keys are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_null(cls, data: Any, info: Any) -> Any:
        # The CDDL has no null. Reading one as "absent" would change a contract's digest.
        if info.context and isinstance(data, dict) and None in data.values():
            for name in cls.model_fields:
                if data.get(name, True) is None:
                    raise ValueError(f"{name} must not be null")
        return data


class Sampling(Message):
    temperature_milli: Uint | None = None
    top_k: Uint | None = None
    top_p_milli: Permille | None = None
    seed: Uint | None = None


class ContractSampling(Sampling):
    model_config = ConfigDict(extra="forbid")


class Contract(Message):
    model_config = ConfigDict(extra="forbid")

    target: Hash32
    tokenizer: Hash32
    drafters: Annotated[list[Hash32], Field(min_length=1, fail_fast=True)] | None = None
    rule: Uint
    sampling: ContractSampling | None = None
    m_max: Annotated[int, Field(ge=1, le=M_LIMIT)]
    max_new: Uint
    stop: Tokens
    low_rounds: Positive
    low_ratio: Percent | None = None
    fallback: Annotated[list[Rung], Field(min_length=1, fail_fast=True)]
    self_load: Percent | None = None
    self_max: Uint | None = None
    scope: Bytes16 | None = None


class Resume(Message):
    round: Uint
    committed: Uint
    digest: Hash32
    committed_tokens: Uri
    target_kv: Uri | None = None


class Processors(Message):
    """Extension: logits processors, which apply to the target before the acceptance rule."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    repetition_window: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    logit_bias: Annotated[dict[Uint, Bias], Field(max_length=MAX_BIASES)] | None = None
    min_tokens: Uint | None = None
    grammar: Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)] | None = None
    # After this many tokens without the token `reasoning_end`, those of `reasoning_close` come.
    reasoning_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    reasoning_end: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    reasoning_close: (
        Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=256)] | None
    ) = None


class Options(Message):
    """Extension: a session's settings that its contract, whose members are fixed, cannot hold."""

    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    """The number of alternative tokens to report with each token's log probability."""
    background: bool = False  # The session runs on while nobody reads its output.
    processors: Processors | None = None
    prediction: Tokens | None = None  # The caller expects this output, so it serves as a draft.
    quotable: Tokens | None = None
    """Text from which the output is likely to copy, as from its prompt. It may be empty."""
    prompt_logprobs: bool | None = None
    author: Bytes16 | None = None  # One author's sessions may be drafted from each other's text.
    in_memory: bool | None = None  # The session's KV pages must not reach a disk or a bucket.
    drafters: list[Hash32] | None = None  # Only the draft models with these digests may be used.
    tenant: Bytes16 | None = None  # One tenant's sessions share their turns at a model.


class SessionOpen(Message):
    session: Bytes16
    epoch: Uint
    contract: Contract
    prompt: Tokens | Uri
    prompt_kv: Uri | None = None
    commit_log: Uri
    resume: Resume | None = None
    # Extension
    options: Options = Options()


class Cost(Message):
    """Extension: the time of a verifier's forward passes, by which a drafter plans its rounds."""

    pass_us: Uint  # Every forward pass takes at least this long.
    row_us: Uint  # Each token adds this much once a pass is compute-bound.
    sessions: Uint  # This many sessions share each pass.
    head_us: Uint | None = None  # A token takes this long with the target's own draft head.


class SessionState(Message):
    session: Bytes16
    epoch: Uint
    round: Uint
    committed: Uint
    digest: Hash32
    state: ActionCode | None = None
    # Extension
    m_cap: Positive | None = None
    sampling: Sampling | None = None
    busy: bool | None = None
    kv: Uri | None = None
    cost: Cost | None = None
    standby: bool | None = None
    alpha_milli: Permille | None = None
    unread: bool | None = None  # Nobody has asked for the session's output lately.


class Assignment(Message):
    session: Bytes16
    epoch: Uint
    contract: Contract
    verifier: Uri
    drafter: Uri
    prompt: Tokens | Uri
    round: Uint
    sampling: Sampling | None = None
    committed: Uint
    digest: Hash32
    committed_tokens: Uri | None = None
    m_init: Uint
    # Extension
    assign_seq: Uint | None = None
    cost: Cost | None = None
    standby: bool | None = None
    alpha_milli: Permille | None = None
    options: Options | None = None
    trees: bool | None = None  # The verifier takes proposals with branches.
    vocabulary: Hash32 | None = None  # The target has this vocabulary, under another tokenizer.


class Status(Message):
    instance: Uri
    role: Annotated[Uint, Field(ge=1, le=2)]
    load: Percent
    queue: Uint
    accept_milli: Permille | None = None
    cache_mbps: Uint | None = None
    ttl_ms: Uint
    # Extension
    model: Hash32 | None = None
    tokenizer: Hash32 | None = None
    vocabulary: Hash32 | None = None  # This digest covers what the model's token ids mean.
    name: Annotated[str, Field(max_length=MAX_DRAFTER_NAME)] | None = None
    context: Uint | None = None
    boot_id: Bytes16 | None = None
    capacity: Positive | None = None
    features: Features | None = None
    identity: Hash32 | None = None  # This digest covers `model`, `configuration` and `arithmetic`.
    configuration: Hash32 | None = None  # This digest covers the settings that change logits.
    arithmetic: Features | None = None  # These words name the engine, device and number types.


class Branch(Message):
    """Extension: another token for one place of a proposal. Places count from 0."""

    place: Uint
    token: Uint


class Proposal(Message):
    session: Bytes16
    epoch: Uint
    round: Uint
    drafter: Uri
    base: Uint
    base_digest: Hash32
    tokens: Annotated[Tokens, Field(min_length=1)]
    q_rows: Uri | None = None
    draft_kv: Uri | None = None
    status: Status
    # Extension
    branches: Annotated[list[Branch], Field(max_length=M_LIMIT, fail_fast=True)] | None = None


class Verdict(Message):
    session: Bytes16
    epoch: Uint
    round: Uint
    accepted: Uint
    emitted: Tokens
    committed: Uint
    digest: Hash32
    action: ActionCode
    m_cap: Uint
    low: Uint
    load: Percent
    # Extension
    sampling: Sampling | None = None
    cost: Cost | None = None


class Tally(Message):
    """Extension: a session's counts of rounds and of proposed and accepted tokens so far."""

    rounds: Uint
    proposed: Uint
    accepted: Uint
    cached: Uint = 0  # This many prompt tokens came from the prefix cache.


class Logprobs(Message):
    """Extension: the target's log probabilities at one place, the committed token's first."""

    ids: Tokens
    values: list[float]


class Output(Message):
    session: Bytes16
    epoch: Uint
    start: Uint = Field(alias="from")
    tokens: Tokens
    final: bool
    finish: ActionCode | None = None
    # Extension
    committed: Uint | None = None
    digest: Hash32 | None = None
    tally: Tally | None = None
    reason: str | None = None
    code: str | None = None  # A failure that is the client's fault has an API error code.
    origins: bytes | None = None
    logprobs: list[Logprobs] | None = None
    busy: bool | None = None  # Tokens are on their way, so the reader need not ask a router.


class Event(Message):
    session: Bytes16
    epoch: Uint
    kind: ActionCode
    committed: Uint
    digest: Hash32
    # Extension
    reason: Annotated[str, Field(max_length=32)] | None = None


class Policy(Message):
    session: Bytes16
    from_round: Uint
    sampling: Sampling
