"""The neutral events of an answer: a step for each token, and deltas, which are runs of steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sdcp.frontend.model_formats.pieces import Piece
from sdcp.protocol.wire.messages import Logprobs, Origin

MAX_DELTA_TOKENS = 32  # Rendering this many tokens is short enough to need no break.


@dataclass(frozen=True, slots=True)
class Step:
    token: int
    origin: Origin | None
    """The source of the token, such as an accepted draft, or None in an echoed prompt."""
    text: str
    logprobs: list[tuple[int, Logprobs]]
    """The logprobs of the tokens whose text this step completes, each with its offset in the text.

    They are held back with the text, since they would otherwise reveal part of a stop string.
    """
    pieces: Sequence[Piece] = ()
    """The step's reasoning, text and parts of calls, in order. `text` repeats its text alone."""


@dataclass(frozen=True, slots=True)
class Delta:
    """Consecutive steps of one choice. In a stream, each delta is one chunk."""

    index: int
    start: int  # how many of the choice's steps came before
    steps: list[Step] = field(default_factory=list)
    finish_reason: str | None = None  # In a choice's last delta: stop, length or tool_calls.
    stop_string: str | None = None  # the stop string that ended the choice, if any did

    @property
    def end(self) -> int:
        return self.start + len(self.steps) + (self.finish_reason is not None)

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for step in self.steps for piece in step.pieces]
