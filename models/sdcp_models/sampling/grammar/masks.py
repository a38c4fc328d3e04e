"""One session's grammar masks, which the engine asks for before a pass and reads after it."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from sdcp_models.errors import BadRequest, first_line
from sdcp_models.sampling.grammar.parser import Grammar, Mask, Parser, Walk
from sdcp_models.sampling.grammar.threads import CREDIT_S, MaskThreads, Worker


class SessionMasks:
    def __init__(self, grammar: Grammar, stop: list[int], vocab: int, threads: MaskThreads) -> None:
        self._parser = parser = Parser(grammar, stop, vocab)
        is_costly = grammar.compile_s.result() > CREDIT_S
        self._worker = Worker(threads, lambda: is_costly and parser.must_compile, grammar.turn)
        weakref.finalize(self, self._worker.stop)
        self.output: list[int] = []
        """The committed tokens after the prompt."""
        self._stop = stop
        self._vocab = vocab
        self._walk = Walk([], (), [], 0)
        self._done: Future[None] | None = None

    @property
    def is_slow(self) -> bool:
        return self._worker.is_slow

    def ask(self, drafted: list[int], lines: Sequence[list[int]], most_forced: int = 0) -> None:
        """Start computing grammar masks after `drafted`, for each run of guesses in `lines` and up
        to `most_forced` forced tokens. A repeated request reuses the work under way.
        """
        walk = Walk(self.output, tuple(drafted), list(map(tuple, lines)), most_forced)
        if self._done is None or walk != self._walk:
            self._walk, self._done = walk, self._worker.start(self._parser.steps(walk))

    def are_ready(self) -> bool:
        """Return whether the masks that were asked for exist, waiting only for a quick grammar."""
        if not (self._done and self._worker.wait_for(self._done)):
            return False
        if error := self._done.exception():
            raise BadRequest(f"The grammar cannot be followed: {first_line(error)}.")
        return True

    @property
    def forced(self) -> list[int]:
        """The tokens that the grammar forces after the position given to the last `ask`."""
        return self._walk.forced

    @property
    def error(self) -> str:
        """The llguidance limit that the grammar exceeded at the first mask asked for, if any."""
        return self._walk.masks[self._walk.start].error

    def rows(self, drafted: Sequence[int], guesses: Sequence[int]) -> NDArray[np.uint8]:
        """Return a bit for each token that may follow `drafted`, and then each guess. The rows that
        follow a forbidden guess are never used, and allow nothing.
        """
        width, path = self._vocab // 8 + 1, tuple(drafted)
        rows = np.zeros((len(guesses) + 1, width), np.uint8)
        for place, guess in enumerate([*guesses, None]):
            mask = self._walk.masks.get(path, Mask())
            rows[place] = np.frombuffer(mask.allowed.to_bytes(width, "little"), np.uint8)
            if guess is None or not mask.allows(guess):
                break
            if guess in self._stop:
                # No later token is committed, but an empty row would count the guess as rejected.
                rows[place + 1 :, guess // 8] = 1 << guess % 8
                break
            path = (*path, guess)
        return rows
