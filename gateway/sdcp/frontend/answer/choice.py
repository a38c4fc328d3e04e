"""Turns one session's tokens into the text, reasoning and tool calls of one choice.

A choice is a fixed series of steps: one for each token, and then one for its finish reason. What a
step yields depends on the tokens alone, never on how they were grouped into rounds or responses.
That is what makes a stream resumable: any front end can replay the steps that the client already
has without sending them, and then send exactly the rest.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from enum import StrEnum

from sdcp.frontend.answer.detokenizer import Detokenizer
from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.answer.steps import MAX_DELTA_TOKENS, Delta, Step
from sdcp.frontend.answer.stopwatch import Stopwatch
from sdcp.frontend.errors import ApiError
from sdcp.frontend.model_formats.pieces import Parser, Piece, text_of
from sdcp.frontend.pacing import Turns
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.stored.records import CANCELLED
from sdcp.protocol.wire.messages import Logprobs, Origin, Output, Tally
from sdcp.speculation.prediction import Prediction


class Status(StrEnum):
    """A choice's status. An answer has the first status in this list that any choice has."""

    IN_PROGRESS = "in_progress"
    FAILED = "failed"
    CANCELLED = "cancelled"
    COMPLETED = "completed"


class Choice:
    """One choice of an answer. `deltas` and `whole` each replay it, so calls must not overlap."""

    def __init__(
        self,
        index: int,
        reader: SessionReader,
        metadata: AnswerMetadata,
        vocabulary: Vocabulary,
        turns: Turns,
    ) -> None:
        self.index = index
        self.reader = reader
        self.status = Status.IN_PROGRESS
        self.failure = ""
        self.client_error: str | None = None
        """The error's code, if the failure is the client's fault."""
        self.length = 0
        self.reasoning_tokens = 0
        self.prediction: Prediction | None = None
        self.tally = Tally(rounds=0, proposed=0, accepted=0)
        self.stopwatch: Stopwatch | None = None  # Only the request that starts a choice times it.
        self._metadata = metadata
        self._vocabulary = vocabulary
        self._turns = turns

    async def deltas(self, skip: int = 0, follow: bool = True) -> AsyncGenerator[Delta]:
        """Yield the steps after the first `skip`. With `follow`, wait for tokens still to come.

        If the session fails or is cancelled, the deltas end without a finish reason and `status`
        says why.
        """
        await self._turns.wait()  # The reader starts by hashing the whole prompt.
        self._restart()
        end = 0
        async with aclosing(self._runs_of_steps(follow)) as runs:
            async for steps in runs:
                start, end = end, end + len(steps)
                self._record_progress()
                if self.status != Status.IN_PROGRESS and skip > end + 1:
                    raise ApiError(400, "Last-Event-ID lies beyond the answer.", "Last-Event-ID")
                if unsent := steps[max(0, skip - start) :]:
                    yield Delta(self.index, max(start, skip), unsent)
                if self._ending:
                    if skip <= end:
                        yield Delta(self.index, end, [], self.finish_reason, self._text.stopped_at)
                    return

    async def whole(self, follow: bool) -> Delta:
        steps = [step async for delta in self.deltas(0, follow) for step in delta.steps]
        return Delta(self.index, 0, steps, self.finish_reason, self._text.stopped_at)

    @property
    def finish_reason(self) -> str | None:
        has_calls = self._parser and self._parser.pieces.calls and not self._parser.pieces.open_call
        return "tool_calls" if has_calls and self._ending == "stop" else self._ending

    def check_completed(self) -> None:
        if self.status == Status.CANCELLED:
            # Not 409 or 5xx, which OpenAI's clients would answer by asking again.
            message = "The answer was cancelled, or was suspended and not resumed in time."
            raise ApiError(410, message, code="answer_cancelled")
        if self.client_error:
            raise ApiError(400, self.failure, code=self.client_error)
        if self.status != Status.COMPLETED:
            raise ApiError(500, f"The answer was not finished: {self.failure}")

    def abandon(self) -> None:
        self.reader.abandon()
        if self.stopwatch:
            self.stopwatch.stop("abort")

    async def suspend(self) -> None:
        if self.stopwatch:
            self.stopwatch.stop("abort")
        await self.reader.suspend()

    async def _runs_of_steps(self, follow: bool) -> AsyncGenerator[list[Step]]:
        """Yield the steps in runs that are short enough to render without pausing the loop."""
        if self._metadata.echo:
            async with aclosing(self._echo_prompt()) as runs:
                async for steps in runs:
                    yield steps
                    await self._turns.wait()
        async with aclosing(self.reader.outputs(follow)) as outputs:
            async for output in outputs:
                while len(output.tokens) > MAX_DELTA_TOKENS:
                    head = _part(output, slice(MAX_DELTA_TOKENS))
                    yield self._take(head.model_copy(update={"final": False}))
                    output = _part(output, slice(MAX_DELTA_TOKENS, None))
                    await self._turns.wait()
                yield self._take(output)

    async def _echo_prompt(self) -> AsyncGenerator[list[Step]]:
        vocabulary, request = self._vocabulary, self.reader.request
        prompt, is_scored = request.prompt, request.options.prompt_logprobs
        text = Detokenizer(vocabulary.token_bytes(vocabulary.special, starts_a_text=True), ())
        # A start token that the tokenizer added was not in the caller's text.
        start = vocabulary.start_tokens
        added = len(start) if prompt[: len(start)] == start else 0
        logprobs = [Logprobs(ids=prompt[:1], values=[])]  # Nothing predicts the first token.
        steps = []
        for index, token in enumerate(prompt):
            while is_scored and index == len(logprobs):
                output = await self.reader.prompt_logprobs(index)
                if output.reason:
                    raise ApiError(500, f"The prompt was not scored: {output.reason}")
                logprobs += output.logprobs or []
            piece = text.push(token) if index >= added else ""
            places = [(self._text_offset, logprobs[index])] if is_scored else []
            steps.append(Step(token, None, piece, places, [Piece("text", piece)]))
            self._text_offset += len(piece)
            if len(steps) == MAX_DELTA_TOKENS or index == len(prompt) - 1:
                yield steps
                steps = []

    def _record_progress(self) -> None:
        self.reader.count_through(self.length)
        if self.stopwatch:
            self.stopwatch.reach(self.length)
            if self.status != Status.IN_PROGRESS:
                unfinished = "error" if self.status == Status.FAILED else "abort"
                self.stopwatch.stop(self._ending or unfinished)

    def _restart(self) -> None:
        metadata, vocabulary, request = self._metadata, self._vocabulary, self.reader.request
        self.status, self.length, self.reasoning_tokens = Status.IN_PROGRESS, 0, 0
        min_tokens = request.options.processors and request.options.processors.min_tokens
        shown = metadata.shown(vocabulary.special)
        token_bytes = vocabulary.token_bytes(shown, metadata.starts_a_text)
        self._text = Detokenizer(token_bytes, metadata.stop, min_tokens or 0)
        self._text_offset = 0
        self._parser = metadata.parser(request.session)
        if request.options.prediction:
            self.prediction = Prediction(request.options.prediction)
        self._logprobs: list[Logprobs] = []
        self._ending: str | None = None

    def _take(self, output: Output) -> list[Step]:
        self.tally = output.tally or self.tally
        self._logprobs += output.logprobs or []
        origins = output.origins or bytes(len(output.tokens))
        steps = []
        for token, origin in zip(output.tokens, origins, strict=True):
            if self._metadata.echo != "alone":
                steps.append(self._step(token, Origin(origin)))
            else:
                self._ending = "length"
            if self._ending:
                self.status = Status.COMPLETED
                self.reader.abandon()  # The verifier knows no stop strings, and would go on.
                return steps
        if output.final:
            self.status = Status.CANCELLED if output.reason == CANCELLED else Status.FAILED
            self.failure = output.reason or "the verifier gave no reason"
            self.client_error = output.code
        return steps

    def _step(self, token: int, origin: Origin) -> Step:
        contract, stream = self.reader.request.contract, self._text
        self.length += 1
        if self.prediction:
            self.prediction.extend([token])
        is_stop, is_last = token in contract.stop, self.length == contract.max_new
        before = stream.tokens_released()
        text = "" if is_stop else stream.push(token)
        if is_stop or is_last:
            text += stream.flush()
        if is_stop or is_last or stream.stopped_at:
            self._ending = "stop" if is_stop or stream.stopped_at else "length"
        released = enumerate(self._logprobs[before : stream.tokens_released()], before)
        places = [(stream.offsets[i], place) for i, place in released]
        if is_stop and self._metadata.echo:
            # Evaluation tools find the prompt's entries by counting back from the last one.
            places += [(stream.length, place) for place in self._logprobs[self.length - 1 :][:1]]
        places = [(self._text_offset + offset, place) for offset, place in places]
        if not self._parser:
            return Step(token, origin, text, places, [Piece("text", text)] if text else ())
        pieces = self._parse(self._parser, text, is_cut=not is_stop)
        return Step(token, origin, text_of(pieces, "text"), places, pieces)

    def _parse(self, parser: Parser, text: str, is_cut: bool) -> list[Piece]:
        was_reasoning = parser.pieces.is_reasoning
        parser.push(text)
        if self._ending:
            parser.end(is_cut)
        pieces = parser.pieces.take()
        kinds = [piece.kind for piece in pieces]
        self.reasoning_tokens += "reasoning" in kinds or (was_reasoning and "text" not in kinds)
        return pieces


def _part(output: Output, which: slice) -> Output:
    columns = {"tokens": output.tokens, "origins": output.origins, "logprobs": output.logprobs}
    return output.model_copy(update={name: v[which] for name, v in columns.items() if v})
