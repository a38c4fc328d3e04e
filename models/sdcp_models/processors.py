"""Logits processors: a request's bias, penalties, min-p, `min_tokens` and grammar.

They change a row of logits before any acceptance rule or sampler sees it, so every rule treats the
processed row as the target's distribution. What they do to a row depends only on the request's
settings and on the tokens before that row, drafted ones included. That keeps speculation exact, and
lets an engine that has never seen a session work out the same rows from its tokens.

A `Processor` holds what one session has counted and matched so far. It is only a cache: each
request brings it in line with the committed tokens, and drafts never stay in it.

The order is vLLM's: the grammar, `min_tokens` and the bias, then the repetition, frequency and
presence penalties, and then min-p. Top-k and top-p come later, in `sampling`.
"""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from llguidance import LLMatcher
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.errors import BadRequest
from sdcp_models.interface.grammar import GrammarCompiler, one_line
from sdcp_models.interface.messages import (
    BAN,
    GRAMMAR_TOO_COMPLEX,
    NO_TOKEN_LEFT,
    ProcessorParams,
    Refusal,
    SamplingParams,
)
from sdcp_models.transfers import upload

_COMPILE_WAIT_S = 0.005
"""Most grammars compile in this time, which saves their sessions a second request."""
_KEPT_UNUSED = 64


@dataclass(eq=False)
class Prepared:
    params: ProcessorParams
    matcher: Future[LLMatcher] | None = None


class Preparations:
    """The settings that gateways have sent, by name. Grammars compile beside the forward passes."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compiler = compiler
        self._threads = ThreadPoolExecutor(2)
        # An entry lives while it compiles, a processor uses it, or it is among the newest.
        self._by_name: WeakValueDictionary[str, Prepared] = WeakValueDictionary()
        self._newest: deque[Prepared] = deque(maxlen=_KEPT_UNUSED)

    def prepare(self, name: str, params: ProcessorParams) -> bool:
        """Return whether requests may use the name now. If not, the caller asks again."""
        if name not in self._by_name:
            prepared = Prepared(params)
            if params.grammar is None:
                self._newest.append(prepared)
            elif self._compiler is None:
                raise BadRequest("This model's tokenizer cannot be used with a grammar.")
            else:
                prepared.matcher = self._threads.submit(self._compile, self._compiler, prepared)
                wait([prepared.matcher], _COMPILE_WAIT_S)
            self._by_name[name] = prepared
        return self.find(name) is not None

    def _compile(self, compiler: GrammarCompiler, prepared: Prepared) -> LLMatcher:
        """The entry joins the newest only now. Otherwise a burst of grammars could push each other
        out before any had compiled, and be compiled again for ever.
        """
        try:
            return compiler.compile(prepared.params.grammar or "")
        finally:
            self._newest.append(prepared)

    def find(self, name: str) -> Prepared | None:
        prepared = self._by_name.get(name)
        if prepared and prepared.matcher:
            if not prepared.matcher.done():
                return None
            if error := prepared.matcher.exception():
                raise BadRequest(f"The grammar cannot be compiled: {error}.")
        return prepared


class _Grammar:
    """A matcher that can be moved to the end of any run of tokens."""

    def __init__(self, start: LLMatcher, compiler: GrammarCompiler, stop: list[int]) -> None:
        self._start = start
        self._end_token = compiler.end_token
        self._stop = stop
        self._stop_as_text = [token for token in stop if not compiler.is_special(token)]
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []

    @property
    def error(self) -> str:
        """Empty unless the last rows passed one of llguidance's limits on work."""
        return one_line(self._matcher.get_error())

    def move_to(self, tokens: list[int]) -> bool:
        """Return False if the grammar forbids these tokens."""
        if self._matcher.is_error():  # A matcher never leaves that state.
            self._matcher, self._consumed = self._start.deep_copy(), []
        common = min(len(tokens), len(self._consumed))
        while tokens[:common] != self._consumed[:common]:
            common = max(0, common - 16)
        self._matcher.rollback(len(self._consumed) - common)
        taken = self._matcher.try_consume_tokens(tokens[common:])
        self._consumed = tokens[: common + taken]
        return len(self._consumed) == len(tokens)

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def allowed(self, guesses: Sequence[int], vocab: int) -> NDArray[np.bool_]:
        """The tokens that may come next, and after each guess. The rows that follow a forbidden
        guess are never used, and allow nothing.
        """
        matcher, rows = self._matcher, np.zeros((len(guesses) + 1, vocab), bool)
        for place, (row, guess) in enumerate(zip(rows, [*guesses, None], strict=True)):
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            if matcher.is_error():
                break
            row[:] = bits[:vocab]
            # A stop token in the middle of a match would end the answer with the match unfinished.
            row[self._stop_as_text] = False
            row[self._stop] |= bool(bits[self._end_token])
            if guess is None or not row[guess]:
                break
            if guess in self._stop:
                # No later token is committed, but an empty row would count the guess as rejected.
                rows[place + 1 :, guess] = True
                break
            if not matcher.consume_token(guess):
                break
            self._consumed.append(guess)
        return rows


class Processor:
    def __init__(
        self, prepared: Prepared, prompt: list[int], vocab: int, compiler: GrammarCompiler | None
    ) -> None:
        self.prepared = prepared
        self.prompt = prompt
        self._params = params = prepared.params
        self._vocab = vocab
        self._output: list[int] = []
        self._counts = np.zeros(vocab, np.int32)
        self._in_prompt = np.zeros(vocab, bool)
        self._in_prompt[prompt] = params.repetition_penalty != 1
        # A drafter's vocabulary may be shorter than the target's.
        self._stop = [token for token in params.stop if token < vocab]
        bias = {token: value for token, value in params.bias if token < vocab}
        self._bias_ids = list(bias)
        self._bias = [-math.inf if value <= BAN else value for value in bias.values()]
        self._grammar = None
        if prepared.matcher and compiler:
            self._grammar = _Grammar(prepared.matcher.result(), compiler, self._stop)

    def follow(self, output: list[int]) -> None:
        """Take these as the committed tokens after the prompt."""
        known = len(self._output)
        if output[:known] != self._output:
            self._counts[:] = known = 0
        np.add.at(self._counts, output[known:], 1)
        self._output = output

    def forced(self, drafted: list[int]) -> list[int]:
        """The tokens that the grammar leaves no choice about, after these drafted ones."""
        if self._grammar and self._grammar.move_to(self._output + drafted):
            return [token for token in self._grammar.forced() if token < self._vocab]
        return []

    def why_no_token(self) -> Refusal:
        if self._grammar and self._grammar.error:
            message = f"The grammar is too complex to follow: {self._grammar.error}."
            return Refusal(message, GRAMMAR_TOO_COMPLEX)
        causes = "the grammar, logit_bias, min_tokens and the stop tokens"
        return Refusal(f"No token can come next: {causes} together forbid them all.", NO_TOKEN_LEFT)

    def apply(
        self, logits: Tensor, drafted: list[int], guesses: list[int], params: SamplingParams | None
    ) -> list[bool]:
        """Change the rows in place, and return for each whether the grammar left it no choice.

        Row i follows the output, `drafted` and `guesses[:i]`.
        """
        own, device, forced = self._params, logits.device, [False] * len(logits)
        if self._grammar:
            allowed = np.zeros(logits.shape, bool)
            if self._grammar.move_to(self._output + drafted):
                allowed = self._grammar.allowed(guesses, self._vocab)
            logits.masked_fill_(upload(~allowed, torch.bool, device), -math.inf)
            forced = [np.count_nonzero(row) == 1 for row in allowed]
        if (too_short := own.min_tokens - len(self._output) - len(drafted)) > 0:
            stop = upload(self._stop, torch.long, device)
            logits[: min(too_short, len(logits))].index_fill_(1, stop, -math.inf)
        if self._bias_ids:
            bias = upload(self._bias, torch.float32, device).expand(len(logits), -1)
            logits.index_add_(1, upload(self._bias_ids, torch.long, device), bias)
        if own.frequency_penalty or own.presence_penalty or own.repetition_penalty != 1:
            self._penalise(logits, drafted, guesses)
        if own.min_p and params:
            least = logits.amax(1, keepdim=True) + params.temperature * math.log(own.min_p)
            logits.masked_fill_(logits < least, -math.inf)
        return forced

    def _penalise(self, logits: Tensor, drafted: list[int], guesses: list[int]) -> None:
        own, device = self._params, logits.device
        seen = self._in_prompt | (self._counts > 0)
        seen[drafted + guesses] = True
        ids = np.flatnonzero(seen)
        counts = np.zeros((len(logits), len(ids)), np.float32)
        counts[0] = self._counts[ids]
        np.add.at(counts[0], ids.searchsorted(drafted), 1)
        counts[np.arange(1, len(logits)), ids.searchsorted(guesses)] = 1
        counts = counts.cumsum(0)
        scale = np.where((counts > 0) | self._in_prompt[ids], own.repetition_penalty, 1)
        cost = own.frequency_penalty * counts + own.presence_penalty * (counts > 0)
        columns = upload(ids, torch.long, device)
        scales, costs = upload(np.stack([scale, cost]), torch.float32, device)
        values = logits.index_select(1, columns)
        values = torch.where(values > 0, values / scales, values * scales)
        logits.index_copy_(1, columns, values - costs)
