"""The fields that the bodies of OpenAI's APIs share, with vLLM's additions and ours."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Body, Json, Positive, Text
from sdcp.frontend.request.constraints import (
    Choices,
    Schema,
    SchemaOrItsText,
    Source,
    StructuredOutputs,
)
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.generation import GenerationRequest, Prompt
from sdcp.frontend.request.sampling import SamplingParams, SamplingPolicy
from sdcp.protocol.wire.messages import MAX_ALTERNATIVES, MAX_DRAFTER_NAME

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
# The limits on metadata are OpenAI's.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class NamedSchema(Body):
    """A JSON schema for the answer. It is enforced whatever `strict` says, and is not prompted."""

    name: str = "response"
    description: str | None = None
    strict: bool = True
    json_schema: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self


class StructuredFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrItsText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    guided_whitespace_pattern: Source | None = None

    def constraints(self) -> dict[str, StructuredOutputs]:
        """Return the request's constraints in their neutral form, keyed by their fields."""
        asked: dict[str, Json] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.response_format and self.response_format.type != "text":
            named = self.response_format.json_schema or NamedSchema.model_validate({})
            asked["response_format"] = {"json": named.json_schema}
        if self.structured_outputs:
            given = self.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
            asked["structured_outputs"] = given
            if given.get("disable_any_whitespace") and self.guided_whitespace_pattern is not None:
                message = "Give only one of disable_any_whitespace and guided_whitespace_pattern."
                raise ApiError(400, message, "guided_whitespace_pattern")
        whitespace = {"whitespace_pattern": self.guided_whitespace_pattern}
        return {
            field: StructuredOutputs.model_validate(whitespace | members)
            for field, members in asked.items()
        }


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class SpeculationOptions(Body):
    speculate: bool = True
    drafter: Annotated[str, Field(min_length=1, max_length=MAX_DRAFTER_NAME)] | None = None


class SdcpOptions(SpeculationOptions):
    background: bool = False
    token_ids: bool = False
    origins: bool = False


class PredictedOutput(Body):
    type: Literal["content"] = "content"
    content: Text


class SamplingChange(SamplingPolicy):
    """The body that changes the sampling of a running answer."""

    ignored = ("user", "safety_identifier", "prompt_cache_key", "service_tier")

    metadata: Metadata = Field(default={})


class CommonFields(SamplingParams, StructuredFields):
    ignored: ClassVar[Collection[str]] = (
        "service_tier",
        "cache_prompt",
        "prompt_cache_options",
        "guided_decoding_backend",
    )

    metadata: Metadata = Field(default={})
    model: str | None = None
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

    def request_for(self, prompt: Conversation | Sequence[Prompt]) -> GenerationRequest:
        """Translate the shared fields. Each dialect adds its own fields to the result."""
        notes = {
            "include_usage": self.stream_options.include_usage,
            "continuous_usage": self.stream_options.continuous_usage_stats,
            "token_ids": self.sdcp.token_ids,
            "origins": self.sdcp.origins,
        }
        return GenerationRequest(
            model=self.model,
            prompt=prompt,
            sampling=self,
            constraints=self.constraints(),
            prediction=self.prediction.content if self.prediction else "",
            cache_salt=self.cache_salt,
            end_user=[self.user, self.safety_identifier, self.prompt_cache_key],
            store=self.store,
            in_memory=self.prompt_cache_retention != "24h",
            stream=self.stream,
            speculate=self.sdcp.speculate,
            background=self.sdcp.background,
            drafter=self.sdcp.drafter,
            notes={name: True for name, is_set in notes.items() if is_set},
        )


class ChoiceFields(CommonFields):
    """The fields of the APIs whose replies are lists of choices: chat and completions."""

    no_op_values = {
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "suffix": ("",),
        "include_stop_str_in_output": (False,),
    }

    n: Positive = 1

    @abstractmethod
    def translate(self) -> GenerationRequest: ...
