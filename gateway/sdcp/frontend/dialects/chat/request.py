"""The body of a request for a chat completion."""

from dataclasses import replace
from typing import Any

from pydantic import model_validator

from sdcp.frontend.dialects.openai.conversation import ConversationFields
from sdcp.frontend.dialects.openai.fields import Alternatives, ChoiceFields
from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Positive
from sdcp.frontend.request.generation import GenerationRequest


class ChatRequest(ChoiceFields, ConversationFields):
    no_op_values = {**ChoiceFields.no_op_values, "echo": (False,), "verbosity": ("medium",)}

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

    def translate(self) -> GenerationRequest:
        return replace(
            self.request_for(self.conversation()),
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            checks=[self._check_logprobs],
        )

    def _check_logprobs(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
