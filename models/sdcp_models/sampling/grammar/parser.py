"""One session's llguidance matcher, and the masks that it gives along a draft.

Each session compiles a matcher of its own. Copies of a matcher would share their lexer, and with
it its caches, its lock and its errors, so that one session could fail or stall another.

The work is written as generators that yield after each call into llguidance. Those are the points
at which `threads` can make it rest, or drop it.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLMatcher

from sdcp_models.interface.grammar import GrammarCompiler, limit_passed

MAX_MASK_S = 0.5
"""The CPU time that one mask may take. A JSON schema's masks take well under a millisecond."""

Path = tuple[int, ...]
"""A run of drafted or guessed tokens that follows the committed output."""


@dataclass
class Grammar:
    """A grammar's text, and what its sessions share."""

    source: str
    compiler: GrammarCompiler
    compile_s: Future[float] = field(init=False)
    """The CPU time of the first compilation, which shows that the grammar is sound."""
    unused: list[LLMatcher] = field(default_factory=list)
    """The matcher from the first compilation, until a session takes it."""
    turn: threading.Lock = field(default_factory=threading.Lock)
    """The lock under which sessions compile a slow grammar one at a time."""


class Mask(NamedTuple):
    allowed: int = 0
    """A bit for each token that may come next."""
    error: str = ""
    """The llguidance limit that the grammar exceeded, if that is why no token is allowed."""

    def allows(self, token: int) -> bool:
        return bool(self.allowed >> token & 1)

    @property
    def only_token(self) -> int | None:
        return self.allowed.bit_length() - 1 if self.allowed.bit_count() == 1 else None


@dataclass(slots=True)
class Walk:
    """The grammar masks that one forward pass needs."""

    output: list[int]
    start: Path
    lines: list[Path]
    """The runs of guesses after `start`. Each needs a mask before and after every guess."""
    most_forced: int
    """How far to follow the tokens after `start` that the grammar leaves no choice about."""
    masks: dict[Path, Mask] = field(default_factory=dict, compare=False)
    """The mask after each path, except one that goes through a forbidden token or a stop token."""
    forced: list[int] = field(default_factory=list, compare=False)


class Parser:
    def __init__(self, grammar: Grammar, stop: list[int], vocab: int) -> None:
        self._grammar, compiler = grammar, grammar.compiler
        self._stop = frozenset(stop)
        self._stop_bits = sum(1 << token for token in self._stop)
        # A stop token in the middle of a match would end the answer with the match unfinished.
        stop_as_text = sum(1 << token for token in self._stop if not compiler.is_special(token))
        self._usable_bits = ((1 << vocab) - 1) ^ stop_as_text
        self._matcher = grammar.unused.pop() if grammar.unused else None
        self._consumed: list[int] = []
        # A limit that a draft ran into holds when its tokens are committed, as in plain decoding.
        self._failures: list[tuple[list[int], Mask]] = []

    @property
    def must_compile(self) -> bool:
        return self._matcher is None

    def steps(self, walk: Walk) -> Iterator[None]:
        """Fill in the walk's masks and forced tokens."""
        path = walk.start
        yield from self._visit(walk, path)
        while len(walk.forced) < walk.most_forced:
            if (token := walk.masks[path].only_token) is None or token in self._stop:
                break
            walk.forced.append(token)
            yield from self._visit(walk, path := (*path, token))
        for line in walk.lines:
            path = walk.start
            for token in line:
                if token in self._stop or not walk.masks[path].allows(token):
                    break
                yield from self._visit(walk, path := (*path, token))

    def _visit(self, walk: Walk, path: Path) -> Iterator[None]:
        if path in walk.masks:
            return
        tokens = [*walk.output, *path]
        if failure := next((mask for failed, mask in self._failures if failed == tokens), None):
            walk.masks[path] = failure
            return
        if self._matcher and not self._roll_back(self._matcher, tokens):
            self._matcher = None
        if (matcher := self._matcher) is None:
            matcher, self._consumed = self._grammar.compiler.compile(self._grammar.source), []
            self._matcher = matcher
            yield
        yield from self._consume(matcher, tokens)
        mask = self._mask(matcher) if len(self._consumed) == len(tokens) else Mask()
        if matcher.is_error():  # A matcher never leaves that state.
            mask, self._matcher = Mask(error=limit_passed(matcher.get_error())), None
        if mask.error:
            ahead = [known for known in self._failures if len(known[0]) >= len(walk.output)]
            self._failures = [*ahead, (tokens, mask)]
        walk.masks[path] = mask
        yield

    def _roll_back(self, matcher: LLMatcher, tokens: list[int]) -> bool:
        """Roll the matcher back to a prefix of `tokens`, or return False if a new one is needed.

        llguidance 1.9 caches its last mask by the lexer's state and the number of lexemes, and
        keeps it across a rollback. A string in one tool's arguments could then get the mask of a
        string in the rejected draft's tool. Computing a mask before the two texts part replaces
        that entry, but only at a place where the grammar forces no text.
        """
        common = min(len(tokens), len(self._consumed))
        while tokens[:common] != self._consumed[:common]:
            common = max(0, common - 16)
        while (
            common < min(len(tokens), len(self._consumed))
            and tokens[common] == self._consumed[common]
        ):
            common += 1
        if common == len(self._consumed):
            return True
        matcher.rollback(len(self._consumed) - common)
        while matcher.compute_ff_bytes():
            if not common:
                return False
            matcher.rollback(1)
            common -= 1
        del self._consumed[common:]
        matcher.compute_bitmask()
        return True

    def _consume(self, matcher: LLMatcher, tokens: list[int]) -> Iterator[None]:
        """Move the matcher on through as many of `tokens` as the grammar allows."""
        # Consuming holds the GIL, so the tokens go one at a time.
        for token in tokens[len(self._consumed) :]:
            if not matcher.try_consume_tokens([token]):
                return
            self._consumed.append(token)
            if matcher.is_error():
                return
            yield

    def _mask(self, matcher: LLMatcher) -> Mask:
        started = time.thread_time()
        bits = int.from_bytes(matcher.compute_bitmask(), "little")
        if time.thread_time() - started > MAX_MASK_S:
            return Mask(error=f"the limit of {MAX_MASK_S:g} seconds of CPU time for one token")
        is_whole_match = bits >> self._grammar.compiler.end_token & 1
        return Mask(bits & self._usable_bits | (self._stop_bits if is_whole_match else 0))
