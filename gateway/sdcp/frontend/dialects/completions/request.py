"""The body of a request for a completion."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, field_validator

from sdcp.frontend.dialects.openai.fields import Alternatives, ChoiceFields
from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.generation import GenerationRequest, Prompt


class CompletionRequest(ChoiceFields):
    no_op_values = {
        **ChoiceFields.no_op_values,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
    }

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

    def translate(self) -> GenerationRequest:
        only_echoes = self.max_tokens == 0
        return replace(
            self.request_for(self.prompt),
            n=self.n,
            # A session commits at least one token, even if it is not to be shown.
            max_tokens=1 if only_echoes else self.max_tokens,
            default_max_tokens=16,  # OpenAI's default for this route
            logprobs=self.logprobs,
            echo=("alone" if only_echoes else "before") if self.echo else None,
            checks=[self._check_max_tokens],
        )

    def _check_max_tokens(self) -> None:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be at least 1, unless echo is true.", "max_tokens")


def _is_prompt(value: Any) -> bool:
    is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
    return is_tokens or isinstance(value, str)
