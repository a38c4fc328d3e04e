"""The bodies of a request for a message, and of one that only counts its tokens."""

import json
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sdcp.frontend.dialects.messages.content import Message, System, system_turns, turns_of
from sdcp.frontend.dialects.openai.fields import SpeculationOptions
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json, Positive, at_most
from sdcp.frontend.request.constraints import Schema, StructuredOutputs
from sdcp.frontend.request.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    Function,
    Thinking,
    ToolChoice,
    ToolName,
    check_names,
)
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.request.sampling import SamplingParams, StopStrings

OMITS_THINKING = "omits_thinking"
"""The note that a message's thinking blocks have their text only in their signature."""


class Tool(Body):
    # Arguments always stream as they are written, and the model sees a deferred tool at once.
    ignored = ("type", "cache_control", "eager_input_streaming", "defer_loading")
    no_op_values = {"allowed_callers": (["direct"],)}

    name: ToolName
    description: str = ""
    input_schema: Schema
    input_examples: list[Schema] = Field(default=[], fail_fast=True)
    strict: bool = False

    def translate(self) -> Function:
        examples = (
            f"\nExample input: {json.dumps(own, ensure_ascii=False)}" for own in self.input_examples
        )
        return Function.model_construct(
            name=self.name,
            description=self.description + "".join(examples),
            parameters=self.input_schema,
            strict=self.strict,
        )


def _only_the_clients_own(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "custom"):
        raise ValueError(f"a tool of type {excerpt(str(kind))} is not supported")
    return tool


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_a_tool_if_it_says_so(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('name and the type "tool" go together')
        return self

    def translate(self) -> ToolChoice:
        if self.name is not None:
            return ToolChoice(mode="required", names=[self.name], is_one_function=True)
        return ToolChoice.model_validate({"mode": "required" if self.type == "any" else self.type})


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"

    @model_validator(mode="after")
    def _has_a_budget_only_if_enabled(self) -> Self:
        if self.budget_tokens and self.type != "enabled":
            raise ValueError('budget_tokens needs the type "enabled"')
        return self


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputOptions(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class PromptRequest(Body):
    ignored: ClassVar = ("cache_control", "service_tier", "inference_geo", "speed")
    no_op_values = {
        "mcp_servers": ([],),
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
    }

    model: str | None = None
    system: System = Field(default=[])
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    tools: Annotated[
        list[Annotated[Tool, BeforeValidator(_only_the_clients_own)]],
        Field(fail_fast=True),
        at_most(MAX_TOOLS),
    ] = Field(default=[])
    tool_choice: Choice = Choice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: Schema = Field(default={})
    metadata: Metadata = Metadata()

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        check_names([tool.translate() for tool in tools])
        return tools

    def conversation(self) -> Conversation:
        turns = system_turns(self.system)
        for role, run in groupby(self.messages, lambda message: message.role):
            turns += turns_of(role, [block for message in run for block in message.content])
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if last and last.calls:
            message = "The last message has tool_use blocks, whose tool_result blocks must follow."
            raise ApiError(400, message, "messages")
        if last and not last.content:
            turns.pop()  # There is no text to go on from.
        return Conversation(
            turns,
            [tool.translate() for tool in self.tools],
            self.tool_choice.translate(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=bool(last and last.content),
            chat_template_kwargs=self.chat_template_kwargs,
            thinking=self._thinking(),
        )

    def _thinking(self) -> Thinking:
        effort = self.output_config.effort
        if not self.thinking:  # Clients then take the first block of a reply for its text.
            return Thinking("off if it can", effort)
        if self.thinking.type == "disabled":
            return Thinking.of_effort("none")
        if self.thinking.type == "adaptive":
            return Thinking("on if it can", effort)
        return Thinking("on", effort, self.thinking.budget_tokens)


class MessageRequest(PromptRequest, SamplingParams):
    max_tokens: Positive
    stop: StopStrings = Field(default=[], alias="stop_sequences")
    stream: bool = False
    cache_salt: str = ""
    sdcp: SpeculationOptions = SpeculationOptions()

    def translate(self) -> GenerationRequest:
        constraints: Json = {}
        if asked := self.output_config.format:
            schema = StructuredOutputs.model_validate({"json": asked.json_schema})
            constraints["output_config.format"] = schema
        omits = self.thinking and self.thinking.display == "omitted"
        return GenerationRequest(
            model=self.model,
            prompt=self.conversation(),
            sampling=self,
            max_tokens=self.max_tokens,
            constraints=constraints,
            cache_salt=self.cache_salt,
            end_user=[self.metadata.user_id, None, None],  # This is the place of OpenAI's `user`.
            stream=self.stream,
            speculate=self.sdcp.speculate,
            drafter=self.sdcp.drafter,
            notes={OMITS_THINKING: True} if omits else {},
        )
