"""The checks of a request that its type annotations cannot express. Each raises BadRequest."""

import numpy as np

from sdcp_models.backends.runner import LoadedModel, SessionRunner
from sdcp_models.engine.drafting import draft_limit, usable_hint
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import (
    SAMPLING,
    DecodeRequest,
    ExtendRequest,
    PassRequest,
    SparseRows,
    VerifyRequest,
)


def checked_length(request: PassRequest, model: LoadedModel) -> int:
    """Check the request, and return the most tokens that its session will hold while it runs."""
    committed = request.keep + len(request.tokens)
    if isinstance(request, ExtendRequest):
        check_tokens(request.tokens, committed, model)
        return committed
    if isinstance(request, DecodeRequest):
        length = committed + request.max_tokens - 1
        check_tokens(request.tokens, length, model)
    elif isinstance(request, VerifyRequest):
        length = committed + len(request.draft)
        check_tokens(request.tokens + request.draft, length, model)
        if request.rule == SAMPLING and request.q:
            _check_q(request.draft, request.q)
        if request.branches:
            if not model.runs_branches:
                raise BadRequest("This engine takes no branches.")
            check_tokens([token for _, token in request.branches], length, model)
    elif isinstance(model.runner, SessionRunner):
        raise BadRequest("This engine cannot run a drafter.")
    else:
        length = committed + draft_limit(request, model) - 1
        check_tokens(request.tokens + usable_hint(request, model), length, model)
    prompt_tokens = request.prompt_tokens
    if request.processors is not None and (prompt_tokens is None or prompt_tokens > committed):
        raise BadRequest("processors needs prompt_tokens, of at most the session's length.")
    return length


def check_tokens(tokens: list[int], length: int, model: LoadedModel) -> None:
    """Check that the tokens are in the vocabulary, and that `length` tokens fit in the context."""
    if max(tokens) >= model.vocab:
        raise BadRequest(f"Token {max(tokens)} is outside the vocabulary of {model.vocab}.")
    if length > model.context:
        raise BadRequest(f"{length} tokens exceed the context of {model.context}.")


def _check_q(draft: list[int], q: SparseRows) -> None:
    """Under rule 2, each drafted token must be one that its q row could have yielded."""
    m = len(draft)
    row = np.repeat(np.arange(m), q.lengths)
    invalid = np.bincount(row, ~np.isfinite(q.probs) | (q.probs < 0), m)
    possible = np.bincount(row, (q.ids == np.array(draft)[row]) & (q.probs > 0), m)
    if len(bad := np.flatnonzero((invalid > 0) | (possible == 0))):
        raise BadRequest(
            f"The q row of draft token {draft[bad[0]]} is not a distribution that can yield it."
        )
