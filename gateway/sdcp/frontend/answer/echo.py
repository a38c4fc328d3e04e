"""The steps of an echoed prompt, which come before those of the generated tokens."""

from collections.abc import AsyncGenerator

from sdcp.frontend.answer.detokenizer import Detokenizer
from sdcp.frontend.answer.steps import MAX_DELTA_TOKENS, Step
from sdcp.frontend.errors import ApiError
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.wire.messages import Logprobs


async def prompt_steps(vocabulary: Vocabulary, reader: SessionReader) -> AsyncGenerator[list[Step]]:
    prompt, is_scored = reader.request.prompt, reader.request.options.prompt_logprobs
    text = Detokenizer(vocabulary.token_bytes(vocabulary.special, starts_a_text=True), ())
    # A start token that the tokenizer added was not in the caller's text.
    start = vocabulary.start_tokens
    added = len(start) if prompt[: len(start)] == start else 0
    logprobs = [Logprobs(ids=prompt[:1], values=[])]  # Nothing predicts the first token.
    offset, steps = 0, []
    for index, token in enumerate(prompt):
        while is_scored and index == len(logprobs):
            output = await reader.prompt_logprobs(index)
            if output.reason:
                raise ApiError(500, f"The prompt was not scored: {output.reason}")
            logprobs += output.logprobs or []
        piece = text.push(token) if index >= added else ""
        steps.append(Step(token, None, piece, [(offset, logprobs[index])] if is_scored else []))
        offset += len(piece)
        if len(steps) == MAX_DELTA_TOKENS or index == len(prompt) - 1:
            yield steps
            steps = []
