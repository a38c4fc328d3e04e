"""The request bodies of chat and completions."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Body, Json, Text, at_most, whole_as_int
from sdcp.frontend.request.constraints import Schema, StructuredFields
from sdcp.frontend.request.conversation import MAX_MESSAGES, ChatMessage
from sdcp.frontend.request.tools import ToolFields
from sdcp.protocol.wire.messages import (
    MAX_ALTERNATIVES,
    MAX_BIASES,
    MAX_DRAFTER_NAME,
    Bias,
    ContractSampling,
    Penalty,
    Processors,
    Sampling,
)

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256

LABELS = ("user", "safety_identifier", "prompt_cache_key", "service_tier")

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Positive = Annotated[int, Field(ge=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.001, le=1000)]
Messages = Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
TokenId = Annotated[int, BeforeValidator(whole_as_int)]
Prompt = str | list[int]
# These are OpenAI's limits.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


def _one_or_many_strings(stop: Any) -> Any:
    stop = [stop] if isinstance(stop, str) else stop
    return [text for text in stop if text != ""] if isinstance(stop, list) else stop


StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(_one_or_many_strings),
]


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class SdcpOptions(Body):
    speculate: bool = True
    background: bool = False
    token_ids: bool = False
    origins: bool = False
    drafter: Annotated[str, Field(min_length=1, max_length=MAX_DRAFTER_NAME)] | None = None


class PredictedOutput(Body):
    type: Literal["content"] = "content"
    content: Text


class SamplingFields(Body):
    ignored: ClassVar[Collection[str]] = LABELS

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    metadata: Metadata = Field(default={})

    def applied_to(self, sampling: Sampling) -> Sampling:
        """A copy of `sampling` in which the fields that the client set replace its own."""
        given = {
            "temperature_milli": self.temperature and round(1000 * self.temperature),
            "top_p_milli": self.top_p and round(1000 * self.top_p),
            "top_k": self.top_k and max(self.top_k, 0),
        }
        members = {name: int(value) for name, value in given.items() if value is not None}
        return Sampling(**sampling.model_dump() | members)


class Decoding(SamplingFields, StructuredFields):
    """The fields that every kind of request shares."""

    ignored: ClassVar[Collection[str]] = (
        "service_tier",
        "cache_prompt",
        "prompt_cache_options",
        "guided_decoding_backend",
    )

    model: str | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: RepetitionPenalty = 1
    repeat_penalty: RepetitionPenalty = 1  # llama.cpp's name for it
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**31)] = -1  # as in llama.cpp
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Bias] = Field(
        default={}, max_length=MAX_BIASES
    )
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    stop: StopStrings = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prediction: PredictedOutput | None = None
    cache_salt: str = ""
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    store: bool | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] = "24h"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sdcp: SdcpOptions = SdcpOptions()

    @field_validator("seed")
    @classmethod
    def _minus_one_is_no_seed(cls, seed: int) -> int | None:
        """vLLM and llama.cpp read it so, and many clients send it by default."""
        return None if seed == -1 else seed

    def end_user(self) -> list[Any]:
        return [self.user, self.safety_identifier, self.prompt_cache_key]

    def user_labels(self) -> list[Any] | None:
        """The fields that say whose request this is, or None if it has none of them."""
        labels = [self.cache_salt, *self.end_user()]
        return labels if any(labels) else None

    def stays_in_memory(self) -> bool:
        return self.store is False or self.prompt_cache_retention != "24h"

    def sampling(self, sample: int) -> ContractSampling:
        """Each of a prompt's n samples has a seed of its own."""
        seed = None if self.seed is None else (self.seed + sample) % 2**64
        return ContractSampling(**self.applied_to(Sampling(seed=seed)).model_dump())

    def processors(self, grammar: str | None) -> Processors | None:
        """None if the logits stay as they are. A verifier of any release can serve that."""
        if len(repetition := {self.repetition_penalty, self.repeat_penalty} - {1}) > 1:
            raise ApiError(400, "repetition_penalty and repeat_penalty differ.", "repeat_penalty")
        penalty = min(repetition, default=None) if self.repeat_last_n else None
        processors = Processors(
            frequency_penalty=self.frequency_penalty or None,
            presence_penalty=self.presence_penalty or None,
            repetition_penalty=penalty,
            repetition_window=self.repeat_last_n if penalty and self.repeat_last_n > 0 else None,
            min_p=self.min_p or None,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            min_tokens=self.min_tokens or None,
            grammar=grammar,
        )
        return None if processors == Processors() else processors


class Generation(Decoding):
    """The fields that chat and completion requests share."""

    no_op_values = {
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "suffix": ("",),
        "include_stop_str_in_output": (False,),
    }

    n: Positive = 1


class TemplateFields(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Schema = Field(default={})
    reasoning_effort: str | None = None


class Conversation(ToolFields, TemplateFields):
    """The fields that make a chat's prompt."""

    messages: Messages

    def turns(self) -> list[Json]:
        continued = self.messages[-1] if self.continue_final_message and self.messages else None
        kept = [
            message for message in self.messages if message is continued or not message.is_empty
        ]
        if not kept:
            raise ApiError(400, "No message has any content.", "messages")
        return [message.for_template() for message in kept]

    def prompt_ending(self) -> dict[str, bool]:
        """Whether the prompt ends by opening a new turn, or inside the last one."""
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(400, message, "continue_final_message")
        opens = not continues if opens is None else opens
        return {"continue_final_message": continues, "add_generation_prompt": opens}


class ChatRequest(Generation, Conversation):
    no_op_values = {**Generation.no_op_values, "echo": (False,), "verbosity": ("medium",)}
    default_token_limit: ClassVar[int | None] = None

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _function_call_forbids_no_tool(cls, data: Any) -> Any:
        match data:
            case {"function_call": "none", "tools": [_, *_]} if data.get("tool_choice") != "none":
                message = 'function_call is not supported with tools. Set tool_choice to "none".'
                raise ApiError(400, message, "function_call", "unsupported_parameter")
        return data

    def choices(self) -> int:
        return self.n

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(Generation):
    no_op_values = {
        **Generation.no_op_values,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
    }
    default_token_limit: ClassVar[int | None] = 16  # OpenAI's default for this route

    prompt: list[Prompt]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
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
        if self.max_tokens != 0:
            return self.max_tokens
        if not self.echo:
            raise ApiError(400, "max_tokens must be at least 1, unless echo is true.", "max_tokens")
        return 1  # A session commits at least one token. This one is not shown.

    def alternatives(self) -> int | None:
        return self.logprobs


def _is_prompt(value: Any) -> bool:
    is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
    return is_tokens or isinstance(value, str)
