"""Logits processors: a request's bias, penalties, min-p, `min_tokens` and grammar.

They change a row of logits before any acceptance rule or sampler sees it, so every rule treats the
processed row as the target's distribution. What they do to a row depends only on the request's
settings and on the tokens before that row, drafted ones included. That keeps speculation exact, and
lets an engine that has never seen a session work out the same rows from its tokens.

A `Processor` holds what one session has counted and matched so far. It is only a cache: each
request brings it in line with the committed tokens, and drafts never stay in it. A
grammar's masks are computed outside the pass: the engine asks for them, and runs the request only
once they are ready.

The order is vLLM's: the grammar, `min_tokens` and the bias, then the repetition, frequency and
presence penalties, and then min-p. Top-k and top-p come later, in `profiles`.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from sdcp_models.device_copies import upload
from sdcp_models.errors import BadRequest
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.interface.messages import (
    BAN,
    GRAMMAR_TOO_COMPLEX,
    NO_TOKEN_LEFT,
    ProcessorParams,
    Refusal,
    SamplingParams,
)
from sdcp_models.sampling.grammar.masks import SessionMasks
from sdcp_models.sampling.grammar.parser import Parser, Walk
from sdcp_models.sampling.grammar.threads import CREDIT_S, MaskThreads

_COMPILE_WAIT_S = 0.005
"""Most grammars compile in this time, which saves their sessions a second request."""
_KEPT_UNUSED = 64


@dataclass(eq=False)
class Prepared:
    """A set of processor settings that sessions share, with the state of its grammar."""

    params: ProcessorParams
    compile_s: Future[float] | None = None
    """The CPU time of the grammar's first compilation, which shows that the grammar is sound."""
    unused: list[LLMatcher] = field(default_factory=list)
    """The matcher from the grammar's first compilation, until a session takes it."""
    turn: threading.Lock = field(default_factory=threading.Lock)
    """The lock under which sessions take turns to compile the grammar, if that is slow."""

    def new_matcher(self, compiler: GrammarCompiler) -> LLMatcher:
        return compiler.compile(self.params.grammar or "")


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
                prepared.compile_s = self._threads.submit(self._compile, self._compiler, prepared)
                wait([prepared.compile_s], _COMPILE_WAIT_S)
            self._by_name[name] = prepared
        return self.find(name) is not None

    def _compile(self, compiler: GrammarCompiler, prepared: Prepared) -> float:
        """Compile the grammar, and only then count it among the newest. Otherwise a burst of
        grammars could push each other out before any had compiled, and be compiled again for ever.
        """
        started = time.thread_time()
        try:
            prepared.unused.append(prepared.new_matcher(compiler))
            return time.thread_time() - started
        finally:
            self._newest.append(prepared)

    def find(self, name: str) -> Prepared | None:
        prepared = self._by_name.get(name)
        if prepared and prepared.compile_s:
            if not prepared.compile_s.done():
                return None
            if error := prepared.compile_s.exception():
                raise BadRequest(f"The grammar cannot be compiled: {error}.")
        return prepared


class Processor:
    def __init__(
        self,
        prepared: Prepared,
        prompt: list[int],
        vocab: int,
        compiler: GrammarCompiler | None,
        threads: MaskThreads,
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
        if prepared.compile_s and compiler:
            matcher = prepared.unused.pop() if prepared.unused else None
            new_matcher = partial(prepared.new_matcher, compiler)
            parser = Parser(matcher, new_matcher, compiler, self._stop, vocab)
            compiles_slowly = prepared.compile_s.result() > CREDIT_S
            self._grammar = SessionMasks(
                parser, threads, compiles_slowly, prepared.turn, self._stop, vocab
            )

    def follow(self, output: list[int]) -> None:
        """Bring the token counts in line with `output`, the committed tokens after the prompt."""
        known = len(self._output)
        if output[:known] != self._output:
            self._counts[:] = known = 0
        np.add.at(self._counts, output[known:], 1)
        self._output = output

    def ask(self, drafted: list[int], lines: Sequence[list[int]], most_forced: int = 0) -> None:
        """Start on the masks for a pass that follows `drafted` with any of these runs of guesses,
        or with up to `most_forced` forced tokens.
        """
        if self._grammar:
            walk = Walk(self._output, tuple(drafted), list(map(tuple, lines)), most_forced)
            self._grammar.ask(walk)

    def is_ready(self) -> bool:
        """Return whether the masks that were asked for exist, waiting only for a quick grammar."""
        return self._grammar is None or self._grammar.are_ready()

    @property
    def is_slow(self) -> bool:
        return self._grammar is not None and self._grammar.is_slow

    @property
    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about, from where it was last asked."""
        return self._grammar.forced if self._grammar else []

    def why_no_token(self) -> Refusal:
        if self._grammar and self._grammar.error:
            message = f"The grammar is too complex to follow: it passed {self._grammar.error}."
            return Refusal(message, GRAMMAR_TOO_COMPLEX)
        causes = "the grammar, logit_bias, min_tokens and the stop tokens"
        return Refusal(f"No token can come next: {causes} together forbid them all.", NO_TOKEN_LEFT)

    def apply(
        self, logits: Tensor, drafted: list[int], guesses: list[int], params: SamplingParams | None
    ) -> list[bool]:
        """Change the rows in place, and return for each whether the grammar left it no choice.

        Row i follows the output, `drafted` and `guesses[:i]`. Its mask must be ready.
        """
        own, device, forced = self._params, logits.device, [False] * len(logits)
        if self._grammar:
            allowed = self._grammar.rows(drafted, guesses)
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
        if window := own.repetition_window:
            text = self.prompt[-window:] + self._output[-window:] + drafted
            texts = (text + guesses[:row] for row in range(len(logits)))
            repeats = np.stack([np.isin(ids, before[-window:]) for before in texts])
        else:
            repeats = (counts > 0) | self._in_prompt[ids]
        scale = np.where(repeats, own.repetition_penalty, 1)
        cost = own.frequency_penalty * counts + own.presence_penalty * (counts > 0)
        columns = upload(ids, torch.long, device)
        scales, costs = upload(np.stack([scale, cost]), torch.float32, device)
        values = logits.index_select(1, columns)
        values = torch.where(values > 0, values / scales, values * scales)
        logits.index_copy_(1, columns, values - costs)
