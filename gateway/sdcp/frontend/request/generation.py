"""The neutral request, into which every dialect translates its body.

A refusal names the field at fault by the name that it has in vLLM's API. A dialect that spells it
differently says so in `Dialect.field_names`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sdcp.frontend.request.constraints import StructuredOutputs
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.sampling import SamplingParams

Prompt = str | list[int]
Echo = Literal["before", "alone"]
"""The place of an echoed prompt: before the generated text, or instead of it."""
Notes = dict[str, bool | int | str]


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    model: str | None = None
    prompt: Conversation | Sequence[Prompt]
    """A conversation for the chat template, or raw prompts, each of which gets `n` choices."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """The dialect's default for `max_tokens`, which outranks the model's."""
    n: int = 1
    logprobs: int | None = None
    """The number of alternatives to list for each token, or None for no logprobs at all."""
    echo: Echo | None = None
    constraints: Mapping[str, StructuredOutputs] = field(default_factory=dict)
    """The structured output that is asked for, keyed by the field that asks."""
    prediction: str = ""
    cache_salt: str = ""
    end_user: Sequence[Any] = ()
    """The labels by which the client tells its own users apart."""
    store: bool | None = None
    in_memory: bool = False
    """Whether the prompt's KV must stay off disks and out of the object store."""
    stream: bool = False
    speculate: bool = True
    background: bool = False
    drafter: str | None = None

    # The dialect's own data, which nothing else interprets.
    notes: Notes = field(default_factory=dict)
    """A few values that are stored with the answer, so that any front end renders it alike."""
    attachment: Callable[[], bytes] | None = None
    """A function that encodes bulky data to store with the answer, called after validation."""
    checks: Sequence[Callable[[], object]] = ()
    """Extra checks that may raise ApiError. Their faults are reported with the planner's."""

    @property
    def choices(self) -> int:
        return self.n * (1 if isinstance(self.prompt, Conversation) else len(self.prompt))
