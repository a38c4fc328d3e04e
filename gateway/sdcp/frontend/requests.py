"""The request bodies of the OpenAI API, as far as we implement them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from sdcp.errors import first_fault
from sdcp.frontend.api_errors import ApiError
from sdcp.protocol.messages import ContractSampling

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256

# Fields that we do not implement, with the values under which that changes nothing.
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "suffix": ("",),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(_Body):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class SdcpOptions(_Body):
    speculate: bool = True
    token_ids: bool = False


class Generation(_Body):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default=[], max_length=MAX_STOP_STRINGS
    )
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sdcp: SdcpOptions = SdcpOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        for name in [name for name in fields if name not in cls.model_fields]:
            value = fields.pop(name)
            harmless = _HARMLESS_VALUES.get(name, ())
            if value is not None and name not in _LABELS and value not in harmless:
                raise ApiError(400, f"{name} is not supported.", name, "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            place, reason = first_fault(error)
            raise ApiError(400, f"{place}: {reason}", place) from error

    def token_limit(self) -> int | None:
        return self.max_tokens

    def sampling(self) -> ContractSampling:
        return ContractSampling(
            temperature_milli=round(1000 * self.temperature),
            top_k=max(self.top_k, 0),
            top_p_milli=round(1000 * self.top_p),
            seed=None if self.seed is None else self.seed % 2**64,
        )


class ChatMessage(_Body):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        return {"role": self.role.replace("developer", "system"), "content": self.content}


class ChatRequest(Generation):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(Generation):
    prompt: str | list[int]

    def token_limit(self) -> int | None:
        return self.max_tokens or 16  # OpenAI's default for this route
