"""Turns a request's prompts into tokens, and refuses those that leave no room for an answer."""

from collections.abc import Collection, Sequence

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.generation import Prompt

TOKENS_ALWAYS_COUNTED = 1 << 17
"""The tokens that a route which only counts them takes, even if the model's context is shorter."""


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
) -> tuple[list[list[int]], ReplyFormat]:
    """Return each prompt's tokens, and the markup that a reply to them may have."""
    if isinstance(prompt, Conversation):
        tokens, reply = _chat(prompt, vocabulary, context)
        field, prompts = "messages", [tokens]
    else:
        field, prompts = "prompt", [_raw_tokens(raw, vocabulary, context) for raw in prompt]
        reply = ReplyFormat()
    if not all(prompts):
        raise ApiError(400, "The prompt is empty.", field)
    return prompts, reply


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
    return _chat(chat, vocabulary, context)[0]


def _chat(
    chat: Conversation, vocabulary: Vocabulary, context: int
) -> tuple[list[int], ReplyFormat]:
    if (template := vocabulary.chat_template) is None:
        raise ApiError(400, "This model has no chat template: use /v1/completions.", "model")
    # Each call takes a token, and so does even an empty message.
    if (least := sum(len(turn.calls) or 1 for turn in chat.turns)) >= context:
        raise TooLong(f"at least {least}", context, "messages")
    text, reply = template.render(chat)
    # A chat template has already written whatever start token the model wants.
    return text_tokens(text, vocabulary, context, "messages", add_special_tokens=False), reply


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
