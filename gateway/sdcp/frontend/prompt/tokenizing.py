"""Turns a request's prompts into tokens, and refuses those that leave no room for an answer."""

from collections.abc import Collection, Sequence

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.prompt.template import ChatTemplate
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.generation import Prompt


class TooLong(ApiError):
    def __init__(self, tokens: str, context: int, field: str) -> None:
        # Clients recognise this error by its first words, and then shorten their history.
        what = "prediction" if field == "prediction" else "prompt"
        message = (
            f"This model's maximum context length is {context} tokens, the answer included. "
            f"However, the {what} has {tokens} tokens."
        )
        super().__init__(400, message, field, "context_length_exceeded")


def tokenize(
    prompt: Conversation | Sequence[Prompt], vocabulary: Vocabulary, context: int
) -> list[list[int]]:
    if isinstance(prompt, Conversation):
        field, prompts = "messages", [chat_tokens(prompt, vocabulary, context)]
    else:
        field, prompts = "prompt", [_raw_tokens(raw, vocabulary, context) for raw in prompt]
    if not all(prompts):
        raise ApiError(400, "The prompt is empty.", field)
    return prompts


def _raw_tokens(prompt: Prompt, vocabulary: Vocabulary, context: int) -> list[int]:
    if not prompt:
        raise ApiError(400, "The prompt is empty.", "prompt")
    if isinstance(prompt, str):
        return text_tokens(prompt, vocabulary, context, "prompt", add_special_tokens=True)
    if len(prompt) >= context:
        raise TooLong(str(len(prompt)), context, "prompt")
    check_token_ids(prompt, vocabulary, "prompt")
    return prompt


def chat_tokens(chat: Conversation, vocabulary: Vocabulary, context: int) -> list[int]:
    if (template := vocabulary.chat_template) is None:
        raise ApiError(400, "This model has no chat template: use /v1/completions.", "model")
    # Each call takes a token, and so does even an empty message.
    if (least := sum(len(turn.calls) or 1 for turn in chat.turns)) >= context:
        raise TooLong(f"at least {least}", context, "messages")
    variables = _effort_variables(chat.reasoning_effort, template) | chat.chat_template_kwargs
    text = template.render(
        chat.for_template(), chat.shown_tools(), variables, **chat.prompt_ending()
    )
    # A chat template has already written whatever start token the model wants.
    return text_tokens(text, vocabulary, context, "messages", add_special_tokens=False)


def text_tokens(
    text: str, vocabulary: Vocabulary, context: int, field: str, add_special_tokens: bool
) -> list[int]:
    is_chat = field == "messages"
    if (at_least := vocabulary.tokens_at_least(text, context, is_chat)) >= context:
        raise TooLong(f"at least {at_least}", context, field)
    tokens = vocabulary.encode(text, add_special_tokens, is_chat)
    if len(tokens) >= context:
        raise TooLong(str(len(tokens)), context, field)
    if (highest := max(tokens, default=0)) >= vocabulary.size:
        spelling = excerpt(vocabulary.bytes_of(highest).decode(errors="replace"))
        raise ApiError(400, f"The model has no embedding for the token {spelling}.", field)
    return tokens


def check_token_ids(tokens: Collection[int], vocabulary: Vocabulary, field: str) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocabulary.size):
        raise ApiError(400, f"Token ids run from 0 to {vocabulary.size - 1} in {field}.", field)


def _effort_variables(effort: str | None, template: ChatTemplate) -> Json:
    if effort is None:
        return {}
    if template.uses("reasoning_effort"):
        return {"reasoning_effort": effort}
    if effort == "none" and (template.uses("enable_thinking") or not template.reasoning_after("")):
        return {"enable_thinking": False}
    message = "reasoning_effort is not supported by this model's chat template."
    raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
