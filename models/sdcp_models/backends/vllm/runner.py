"""Forward passes on vLLM, which keeps the KV itself and finds it again by its text.

So a page here holds only its tokens. The engine's block tables then give each span's whole text,
and its pool still tells the scheduler how many sessions fit.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.backends.runner import Span
from sdcp_models.backends.vllm.process import VllmProcess
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import GREEDY, PassRequest, VerifyRequest
from sdcp_models.kv.pages import PAGE_TOKENS

_WHOLE = -1
_SPARE_LOGITS = 8
"""The extra top logits that vLLM is asked for, so that ties and padding ids seldom hide one."""


def logits_that_matter(request: PassRequest | None) -> int | None:
    """Return how many of a row's top logits decide the reply, or None if any logit may."""
    if not isinstance(request, VerifyRequest) or request.processors or request.logprobs is not None:
        return None
    if request.rule == GREEDY or (request.sampling and request.sampling.temperature == 0):
        return 1
    return (request.sampling and request.sampling.top_k) or None


class VllmRunner:
    def __init__(self, process: VllmProcess, pages_total: int, vocab: int, max_rows: int) -> None:
        self.max_rows = max_rows
        self.process = process
        self.tokens_computed = 0
        """The number of tokens that vLLM has computed in all passes so far."""
        self._vocab = vocab
        self._tokens = np.zeros((pages_total, PAGE_TOKENS), np.int32)

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        """Run the spans on vLLM. Where only top logits matter, the rest are minus infinity."""
        assert drawn is None, "this runner does not run ahead"
        texts = [self._text(span) for span in spans]
        needs = [logits_that_matter(span.request) for span in spans]
        answers = self._ask(spans, texts, list(map(self._width, needs)))
        rows = []
        for span, text, need, (ids, logits) in zip(spans, texts, needs, answers, strict=True):
            if self._width(need) != _WHOLE and not self._shows_best(ids, logits, need or 0):
                ((ids, logits),) = self._ask([span], [text], [_WHOLE])
            # Ids past the vocabulary all land in one more column, which the engine cuts off.
            dense = np.full((span.logit_rows, self._vocab + 1), -np.inf, np.float32)
            np.put_along_axis(dense, ids.clip(max=self._vocab), logits, 1)
            rows.append(dense)
        return torch.from_numpy(np.concatenate(rows))

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        return [np.zeros(0, np.uint8) for _ in pages]

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        raise BadRequest("This engine takes no pages.")

    def check(self) -> None:
        self.process.call("check")

    def _text(self, span: Span) -> bytes:
        """Write the span's tokens to its pages, and return the text up to their end."""
        end = span.start + len(span.tokens)
        pages = np.array(span.used_pages)
        index, offset = np.divmod(np.arange(span.start, end), PAGE_TOKENS)
        self._tokens[pages[index], offset] = span.tokens
        return bytes(self._tokens[pages].ravel()[:end].tobytes())

    def _width(self, need: int | None) -> int:
        is_small = need is not None and need + _SPARE_LOGITS < self._vocab
        return (need or 0) + _SPARE_LOGITS if is_small else _WHOLE

    def _shows_best(self, ids: NDArray[Any], logits: NDArray[Any], need: int) -> bool:
        """Return whether each row of top logits surely holds the best `need` real tokens."""
        beats = (logits > logits.min(1, keepdims=True, initial=np.inf)) & (ids < self._vocab)
        return bool((beats.sum(1) >= need).all())

    def _ask(
        self, spans: Sequence[Span], texts: Sequence[bytes], widths: Sequence[int]
    ) -> list[tuple[NDArray[np.int32], NDArray[np.float32]]]:
        questions = [
            (text, len(span.tokens), _salt(span.request), span.logit_rows, width)
            for span, text, width in zip(spans, texts, widths, strict=True)
        ]
        answers, computed = self.process.call("forward", *questions)
        self.tokens_computed += computed
        shapes = [(span.logit_rows, -1 if span.logit_rows else 0) for span in spans]
        return [
            (np.frombuffer(ids, np.int32).reshape(shape), np.frombuffer(raw, "f4").reshape(shape))
            for (ids, raw), shape in zip(answers, shapes, strict=True)
        ]


def _salt(request: PassRequest | None) -> str:
    """Give each cache scope its own `cache_salt`, since vLLM shares blocks within a salt."""
    owner = request and ((request.scope,) if request.scope is not None else (None, request.session))
    return sha256(ascii(owner).encode()).hexdigest()
