"""One session's tokens, as the deltas of one choice.

A choice is a fixed series of steps: one for each token, and then its ending. What a step yields
depends on the tokens alone, never on how they were cut into rounds or responses. So any front end
can replay the first steps in silence, and send exactly the rest.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from enum import StrEnum

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.detokenizer import Detokenizer, TokenBytes
from sdcp.frontend.reader import SessionReader
from sdcp.frontend.stopwatch import Stopwatch
from sdcp.protocol.messages import Logprobs, Origin, Output, Tally
from sdcp.protocol.records import CANCELLED


class Status(StrEnum):
    """An answer has the first of these that any of its choices has."""

    IN_PROGRESS = "in_progress"
    FAILED = "failed"
    CANCELLED = "cancelled"
    COMPLETED = "completed"


@dataclass(frozen=True, slots=True)
class Step:
    token: int
    origin: Origin
    text: str
    # With their offsets in the text. They wait for it, or they would give a stop string away.
    logprobs: list[tuple[int, Logprobs]]


@dataclass(frozen=True, slots=True)
class Delta:
    index: int
    start: int  # how many of the choice's steps came before
    steps: list[Step] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.steps) + (self.finish_reason is not None)


class Choice:
    """One reading at a time."""

    def __init__(
        self, index: int, reader: SessionReader, token_bytes: TokenBytes, stop: Sequence[str]
    ) -> None:
        self.index = index
        self.reader = reader
        self.status = Status.IN_PROGRESS
        self.failure = ""
        self.length = 0
        self.tally = Tally(rounds=0, proposed=0, accepted=0)
        self.stopwatch: Stopwatch | None = None  # only where it was asked for
        self._token_bytes = token_bytes
        self._stop = stop

    async def deltas(self, skip: int = 0, follow: bool = True) -> AsyncGenerator[Delta]:
        """The steps after the first `skip`. They stop short if `status` is not completed."""
        self._restart()
        async with aclosing(self.reader.outputs(follow)) as outputs:
            async for output in outputs:
                start, steps = self.length, self._take(output)
                self._time()
                if self.status != Status.IN_PROGRESS and skip > self.length + 1:
                    raise ApiError(400, "Last-Event-ID lies beyond the answer.", "Last-Event-ID")
                if unsent := steps[max(0, skip - start) :]:
                    yield Delta(self.index, max(start, skip), unsent)
                if self._finish_reason:
                    if skip <= self.length:
                        yield Delta(self.index, self.length, [], self._finish_reason)
                    return

    async def whole(self, follow: bool) -> Delta:
        steps = [step async for delta in self.deltas(0, follow) for step in delta.steps]
        return Delta(self.index, 0, steps, self._finish_reason)

    def abandon(self) -> None:
        self.reader.abandon()
        if self.stopwatch:
            self.stopwatch.stop("abort")

    def _time(self) -> None:
        if self.stopwatch:
            self.stopwatch.reach(self.length)
            if self.status != Status.IN_PROGRESS:
                unfinished = "error" if self.status == Status.FAILED else "abort"
                self.stopwatch.stop(self._finish_reason or unfinished)

    def _restart(self) -> None:
        self.status, self.length = Status.IN_PROGRESS, 0
        self._text = Detokenizer(self._token_bytes, self._stop)
        self._logprobs: list[Logprobs] = []
        self._finish_reason: str | None = None

    def _take(self, output: Output) -> list[Step]:
        self.tally = output.tally or self.tally
        self._logprobs += output.logprobs or []
        origins = output.origins or bytes(len(output.tokens))
        steps = []
        for token, origin in zip(output.tokens, origins, strict=True):
            steps.append(self._step(token, Origin(origin)))
            if self._finish_reason:
                self.status = Status.COMPLETED
                self.reader.abandon()  # the verifier knows nothing of stop strings
                return steps
        if output.final:
            self.status = Status.CANCELLED if output.reason == CANCELLED else Status.FAILED
            self.failure = output.reason or "the verifier gave no reason"
        return steps

    def _step(self, token: int, origin: Origin) -> Step:
        contract, stream = self.reader.request.contract, self._text
        self.length += 1
        is_stop, is_last = token in contract.stop, self.length == contract.max_new
        before = stream.tokens_released()
        text = "" if is_stop else stream.push(token)
        if is_stop or is_last:
            text += stream.flush()
        if is_stop or is_last or stream.stopped:
            self._finish_reason = "stop" if is_stop or stream.stopped else "length"
        released = enumerate(self._logprobs[before : stream.tokens_released()], before)
        return Step(token, origin, text, [(stream.offsets[i], place) for i, place in released])
