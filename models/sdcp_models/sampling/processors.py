"""Logits processors: a request's bias, penalties, min-p, token limits and grammar.

They change a row of logits before any acceptance rule or sampler sees it, so every rule treats the
processed row as the target's distribution. What they do to a row depends only on the request's
settings and on the tokens before that row, drafted ones included. That keeps speculation exact, and
lets an engine that has never seen a session work out the same rows from its tokens.

A `Processor` holds what one session has counted and matched so far. It is only a cache: each
request brings it in line with the committed tokens, and drafts never stay in it. A
grammar's masks are computed outside the pass: the engine asks for them, and runs the request only
once they are ready.

The order is vLLM's: the grammar, `min_tokens` and the bias, then the repetition, frequency and
presence penalties, the budget for reasoning, and then min-p. Top-k and top-p come later, in
`profiles`.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from sdcp_models.errors import BadRequest
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.interface.messages import (
    BAN,
    GRAMMAR_TOO_COMPLEX,
    NO_TOKEN_LEFT,
    ProcessorParams,
    Refusal,
)
from sdcp_models.sampling.edits import Edits, Penalties
from sdcp_models.sampling.grammar.masks import SessionMasks
from sdcp_models.sampling.grammar.parser import Grammar
from sdcp_models.sampling.grammar.threads import MaskThreads

_COMPILE_WAIT_S = 0.005
"""The seconds that a prepare request waits for its grammar, in which most grammars compile."""
_KEPT_UNUSED = 64


@dataclass(eq=False)
class Prepared:
    """A set of processor settings that sessions share."""

    params: ProcessorParams
    grammar: Grammar | None = None


class Preparations:
    """The settings that gateways have sent, by name. Grammars compile beside the forward passes."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compiler = compiler
        self._threads = ThreadPoolExecutor(2)
        # An entry lives while it compiles, a processor uses it, or it is among the newest.
        self._by_name: WeakValueDictionary[str, Prepared] = WeakValueDictionary()
        self._newest: deque[Prepared] = deque(maxlen=_KEPT_UNUSED)

    def prepare(self, name: str, params: ProcessorParams) -> bool:
        """Register processor settings under a name, and return whether they are ready to use."""
        if name not in self._by_name:
            prepared = Prepared(params)
            if params.grammar is None:
                self._newest.append(prepared)
            elif self._compiler is None:
                raise BadRequest("This model's tokenizer cannot be used with a grammar.")
            else:
                prepared.grammar = grammar = Grammar(params.grammar, self._compiler)
                grammar.compile_s = self._threads.submit(self._compile, grammar, prepared)
                wait([grammar.compile_s], _COMPILE_WAIT_S)
            self._by_name[name] = prepared
        return self.find(name) is not None

    def _compile(self, grammar: Grammar, prepared: Prepared) -> float:
        """Compile the grammar, and only then count it among the newest. Otherwise a burst of
        grammars could push each other out before any had compiled, and be compiled again for ever.
        """
        started = time.thread_time()
        try:
            grammar.unused.append(grammar.compiler.compile(grammar.source))
            return time.thread_time() - started
        finally:
            self._newest.append(prepared)

    def find(self, name: str) -> Prepared | None:
        prepared = self._by_name.get(name)
        if prepared and prepared.grammar:
            if not prepared.grammar.compile_s.done():
                return None
            if error := prepared.grammar.compile_s.exception():
                raise BadRequest(f"The grammar cannot be compiled: {error}.")
        return prepared


class Processor:
    def __init__(
        self, prepared: Prepared, prompt: list[int], vocab: int, threads: MaskThreads
    ) -> None:
        self.prepared = prepared
        self.prompt = prompt
        self._params = params = prepared.params
        self._output: list[int] = []
        self._counts = np.zeros(vocab, np.int32)
        self._in_prompt = np.zeros(vocab, bool)
        self._in_prompt[prompt] = params.repetition_penalty != 1
        # A drafter's vocabulary may be shorter than the target's.
        self._stop = [token for token in params.stop if token < vocab]
        self._bias = {t: -math.inf if bias <= BAN else bias for t, bias in params.bias if t < vocab}
        grammar = prepared.grammar
        self.masks = SessionMasks(grammar, self._stop, vocab, threads) if grammar else None

    def follow(self, output: list[int]) -> None:
        """Bring the token counts in line with `output`, the committed tokens after the prompt."""
        known = len(self._output)
        if output[:known] != self._output:
            self._counts[:] = known = 0
        np.add.at(self._counts, output[known:], 1)
        self._output = output
        if self.masks:
            self.masks.output = output

    def add(self, tokens: list[int]) -> None:
        self.follow(self._output + tokens)

    def edits(self, drafted: list[int], guesses: list[int]) -> Edits:
        """Return the edits for the rows of a pass, whose grammar masks must be ready.

        Row i follows the output, `drafted` and `guesses[:i]`.
        """
        own = self._params
        penalises = own.frequency_penalty or own.presence_penalty or own.repetition_penalty != 1
        return Edits(
            if_empty=self._why_no_token(),
            allowed=self.masks.rows(drafted, guesses) if self.masks else None,
            stop=self._stop,
            rows_without_stop=own.min_tokens - len(self._output) - len(drafted),
            bias=self._bias,
            penalties=self._penalties(drafted, guesses) if penalises else None,
            closing=dict(self._closing_tokens(drafted, guesses)),
            min_p=own.min_p,
        )

    def _why_no_token(self) -> Refusal:
        if self.masks and self.masks.error:
            message = f"The grammar is too complex to follow: it passed {self.masks.error}."
            return Refusal(message, GRAMMAR_TOO_COMPLEX)
        causes = "the grammar, logit_bias, min_tokens and the stop tokens"
        return Refusal(f"No token can come next: {causes} together forbid them all.", NO_TOKEN_LEFT)

    def _closing_tokens(self, drafted: list[int], guesses: list[int]) -> Iterator[tuple[int, int]]:
        """Yield each row past the budget, with the next token of the markup that ends reasoning."""
        own, closing = self._params, self._params.reasoning_close
        if not closing or max(*closing, own.reasoning_end) >= len(self._counts):
            return
        recent = self._output[-len(closing) :]
        if self._counts[own.reasoning_end] > recent.count(own.reasoning_end):
            return
        for row in range(len(guesses) + 1):
            tail = recent + drafted + guesses[:row]
            excess = len(self._output) + len(drafted) + row - own.reasoning_tokens
            lengths = range(min(excess, len(closing) - 1), -1, -1)
            written = next((n for n in lengths if tail[len(tail) - n :] == closing[:n]), None)
            if written is not None and own.reasoning_end not in tail[: len(tail) - written]:
                yield row, closing[written]

    def _penalties(self, drafted: list[int], guesses: list[int]) -> Penalties:
        own, rows = self._params, len(guesses) + 1
        seen = self._in_prompt | (self._counts > 0)
        seen[drafted + guesses] = True
        ids = np.flatnonzero(seen)
        counts = np.zeros((rows, len(ids)), np.float32)
        counts[0] = self._counts[ids]
        np.add.at(counts[0], ids.searchsorted(drafted), 1)
        counts[np.arange(1, rows), ids.searchsorted(guesses)] = 1
        counts = counts.cumsum(0)
        if window := own.repetition_window:
            text = self.prompt[-window:] + self._output[-window:] + drafted
            texts = (text + guesses[:row] for row in range(rows))
            repeats = np.stack([np.isin(ids, before[-window:]) for before in texts])
        else:
            repeats = (counts > 0) | self._in_prompt[ids]
        scale = np.where(repeats, own.repetition_penalty, 1)
        cost = own.frequency_penalty * counts + own.presence_penalty * (counts > 0)
        return Penalties(ids, np.stack([scale, cost], 1, dtype=np.float32))
