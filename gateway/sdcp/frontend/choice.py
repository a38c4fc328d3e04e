"""Turns one session's tokens into the text of one choice.

A choice is a fixed series of steps: one for each token, and then one for its finish reason. What a
step yields depends on the tokens alone, never on how they were grouped into rounds or responses.
That is what makes a stream resumable: any front end can replay the steps that the client already
has without sending them, and then send exactly the rest.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from enum import StrEnum

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.detokenizer import Detokenizer, TokenBytes
from sdcp.frontend.pacing import Turns
from sdcp.frontend.reader import SessionReader
from sdcp.frontend.stopwatch import Stopwatch
from sdcp.protocol.messages import Logprobs, Origin, Output, Tally
from sdcp.protocol.records import CANCELLED

MAX_DELTA_TOKENS = 32  # This is more than a round commits, so only a backlog is ever split.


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
    logprobs: list[tuple[int, Logprobs]]
    """Those of the tokens whose text this step completes, each with its offset in the text.

    They are held back with the text, since they would otherwise reveal part of a stop string.
    """


@dataclass(frozen=True, slots=True)
class Delta:
    """Consecutive steps of one choice. In a stream, each delta is one chunk."""

    index: int
    start: int  # how many of the choice's steps came before
    steps: list[Step] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.steps) + (self.finish_reason is not None)


class Choice:
    """Each call of `deltas` or `whole` starts from the first token, so calls must not overlap."""

    def __init__(
        self,
        index: int,
        reader: SessionReader,
        token_bytes: TokenBytes,
        stop: Sequence[str],
        turns: Turns,
    ) -> None:
        self.index = index
        self.reader = reader
        self.status = Status.IN_PROGRESS
        self.failure = ""
        self.length = 0
        self.tally = Tally(rounds=0, proposed=0, accepted=0)
        self.stopwatch: Stopwatch | None = None  # only at the front end that took the request
        self._token_bytes = token_bytes
        self._stop = stop
        self._turns = turns

    async def deltas(self, skip: int = 0, follow: bool = True) -> AsyncGenerator[Delta]:
        """The steps after the first `skip`. With `follow`, this waits for tokens still to come.

        If the session fails or is cancelled, the deltas end without a finish reason and `status`
        says why.
        """
        self._restart()
        async with aclosing(self._short_outputs(follow)) as outputs:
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

    async def _short_outputs(self, follow: bool) -> AsyncGenerator[Output]:
        """The session's output, in parts that are short enough to render without a break."""
        await self._turns.wait()  # The reader starts by hashing the whole prompt.
        async with aclosing(self.reader.outputs(follow)) as outputs:
            async for output in outputs:
                while len(output.tokens) > MAX_DELTA_TOKENS:
                    head = _part(output, slice(MAX_DELTA_TOKENS))
                    yield head.model_copy(update={"final": False})
                    output = _part(output, slice(MAX_DELTA_TOKENS, None))
                    await self._turns.wait()
                yield output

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
                self.reader.abandon()  # The verifier knows no stop strings, and would go on.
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


def _part(output: Output, which: slice) -> Output:
    columns = {"tokens": output.tokens, "origins": output.origins, "logprobs": output.logprobs}
    return output.model_copy(update={name: v[which] for name, v in columns.items() if v})
