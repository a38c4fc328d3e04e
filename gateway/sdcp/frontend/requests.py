"""The request bodies of the OpenAI API, as far as we implement them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from sdcp.errors import first_fault
from sdcp.frontend.api_errors import ApiError, excerpt
from sdcp.frontend.json_body import parse_object
from sdcp.protocol.messages import MAX_ALTERNATIVES, ContractSampling, Options, Sampling

MAX_MESSAGES = 32768
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256

# These fields only label a request, so any value is ignored.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Prompt = str | list[int]


class Body(BaseModel):
    """A JSON object in a request. A field that we do not implement is refused, never ignored."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    no_op_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The exceptions: for each such field, the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, data: Any) -> Any:
        # Because this runs for each message, a long validation also hands over the GIL regularly.
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if not (value is None or name in _LABELS or value in cls.no_op_values.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = parse_object(body)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            for fault in error.errors(include_input=False, include_url=False):
                if fault["type"] == "extra_forbidden":
                    place = excerpt(".".join(map(str, fault["loc"])))
                    message = f"{place} is not supported."
                    raise ApiError(400, message, place, "unsupported_parameter") from error
            place, reason = first_fault(error)
            raise ApiError(400, f"{place}: {reason}", place) from error


class StreamOptions(Body):
    no_op_values = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class SdcpOptions(Body):
    speculate: bool = True
    background: bool = False
    token_ids: bool = False
    origins: bool = False


class SamplingFields(Body):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None

    def applied_to(self, sampling: Sampling) -> Sampling:
        """A copy of `sampling` in which the fields that the client set replace its own."""
        given = {
            "temperature_milli": self.temperature and round(1000 * self.temperature),
            "top_p_milli": self.top_p and round(1000 * self.top_p),
            "top_k": self.top_k and max(self.top_k, 0),
        }
        members = {name: int(value) for name, value in given.items() if value is not None}
        return Sampling(**sampling.model_dump() | members)


class Generation(SamplingFields):
    """The fields that chat and completion requests share."""

    no_op_values = {
        "best_of": (1,),
        "echo": (False,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "logit_bias": ({},),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "suffix": ("",),
    }

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default=[], max_length=MAX_STOP_STRINGS, fail_fast=True
    )
    ignore_eos: bool = False
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sdcp: SdcpOptions = SdcpOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many_strings(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [text for text in stop if text != ""] if isinstance(stop, list) else stop

    def sampling(self, sample: int) -> ContractSampling:
        """Each of a prompt's n samples has a seed of its own."""
        seed = None if self.seed is None else (self.seed + sample) % 2**64
        return ContractSampling(**self.applied_to(Sampling(seed=seed)).model_dump())


class ChatMessage(Body):
    no_op_values = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        role = self.role.replace("developer", "system")
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatRequest(Generation):
    default_token_limit: ClassVar[int | None] = None

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _count_before_validating(cls, messages: Any) -> Any:
        if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
            raise ValueError(f"there are {len(messages)}, and the limit is {MAX_MESSAGES}")
        return messages

    def choices(self) -> int:
        return self.n

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        alternatives = self.top_logprobs if self.logprobs else None
        return Options(logprobs=alternatives, background=self.sdcp.background)


class CompletionRequest(Generation):
    default_token_limit: ClassVar[int | None] = 16  # OpenAI's default for this route

    prompt: list[Prompt]
    logprobs: Alternatives | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_means_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_or_many_prompts(cls, prompt: Any) -> Any:
        prompts = [prompt] if _is_prompt(prompt) else prompt
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise ValueError("must be text, a list of token ids, or a list of either")
        return prompts

    def choices(self) -> int:
        return self.n * len(self.prompt)

    def token_limit(self) -> int | None:
        return self.max_tokens

    def options(self) -> Options:
        return Options(logprobs=self.logprobs, background=self.sdcp.background)


def _is_prompt(value: Any) -> bool:
    is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
    return is_tokens or isinstance(value, str)
