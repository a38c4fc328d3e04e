"""Turns a request's prompts into tokens, and refuses those that leave no room for an answer."""

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.requests import ChatRequest, CompletionRequest, Prompt
from sdcp.frontend.vocabulary import Vocabulary


def tokenize(
    request: ChatRequest | CompletionRequest, vocabulary: Vocabulary, context: int
) -> list[list[int]]:
    if isinstance(request, CompletionRequest):
        return [_tokens(prompt, vocabulary, context, "prompt") for prompt in request.prompt]
    if len(request.messages) >= context:  # Even an empty message takes a token.
        raise _too_long(f"at least {len(request.messages)}", context, "messages")
    text = vocabulary.render_chat([message.for_template() for message in request.messages])
    return [_tokens(text, vocabulary, context, "messages")]


def _tokens(prompt: Prompt, vocabulary: Vocabulary, context: int, field: str) -> list[int]:
    if not prompt:
        raise ApiError(400, "The prompt is empty.", field)
    if isinstance(prompt, str):
        if (at_least := vocabulary.tokens_at_least(prompt, context)) >= context:
            raise _too_long(f"at least {at_least}", context, field)
        # A chat template has already written whatever start token the model wants.
        tokens = vocabulary.encode(prompt, add_special_tokens=field == "prompt")
    else:
        tokens = prompt
    if len(tokens) >= context:
        raise _too_long(str(len(tokens)), context, field)
    if isinstance(prompt, list) and (min(tokens) < 0 or max(tokens) >= vocabulary.size):
        raise ApiError(400, f"Token ids run from 0 to {vocabulary.size - 1}.", field)
    return tokens


def _too_long(tokens: str, context: int, field: str) -> ApiError:
    message = (
        f"The prompt has {tokens} tokens, and the context holds {context}, the answer included."
    )
    return ApiError(400, message, field, "context_length_exceeded")
