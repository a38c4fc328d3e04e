"""Decides what becomes of an answer when the request that was reading it ends.

An unfinished answer is suspended if its client knows its id, and so could come back for the rest.
Otherwise it is cancelled. A background answer runs on, and the front end reads on with it.

An answer to a request with `store: false` is deleted as soon as its client cannot want more of it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.answer.position import Position
from sdcp.frontend.errors import ApiError
from sdcp.frontend.service.request_record import RequestRecord
from sdcp.frontend.tenants.access import Caller
from sdcp.runtime.node import Node


class Stopping(ApiError):
    def __init__(self, answer: Answer) -> None:
        """Tell the client how to resume, or to start over if its answer was still queued."""
        advice, answer_id = "Send the request again.", None
        if answer.is_created:
            answer_id = answer.metadata.id
            advice = (
                f"The answer {answer_id} is kept. Send the request again with the Last-Event-ID of "
                f"your last event, or with {Position.start_of(answer)} if you have had none."
            )
        super().__init__(503, f"This front end is stopping. {advice}", code="front_end_stopping")
        self._answer_id = answer_id

    def headers(self) -> dict[str, str]:
        return super().headers() | ({"X-Request-Id": self._answer_id} if self._answer_id else {})


class OpenAnswers:
    def __init__(self, node: Node) -> None:
        self.is_interrupted = False
        self._node = node
        self._of_requests: dict[RequestRecord, Answer] = {}
        self._read_on: dict[Answer, asyncio.Task[Any]] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    def add(self, record: RequestRecord, answer: Answer) -> None:
        self._of_requests[record] = answer
        record.count_output_of(answer)
        if self.is_interrupted:
            answer.interrupt(Stopping(answer))

    async def follow(self, record: RequestRecord, answer: Answer) -> None:
        """Track an answer that this request did not start, but will read to its end."""
        if any(choice.reader.is_suspended for choice in answer.choices):
            await record.admit_to_resume()  # A refusal can then be the reply's status.
        self.add(record, answer)

    def end(self, record: RequestRecord) -> None:
        if (answer := self._of_requests.pop(record, None)) is None:
            return
        statuses = {choice.status for choice in answer.choices}
        # The error of an interrupted request has the id too.
        knows_id = answer is not record.answer or record.has_sent_id or self.is_interrupted
        is_unfinished = Status.IN_PROGRESS in statuses and Status.FAILED not in statuses
        may_resume = knows_id and answer.is_created and (is_unfinished or record.has_more_to_stream)
        if answer.metadata.unstored and not may_resume:
            answer.abandon()
            self._tell_routers(answer.delete())
        elif not answer.is_created:
            answer.abandon()
        elif Status.IN_PROGRESS not in statuses:
            return
        elif answer.options.background and not self.is_interrupted:
            self._keep_reading(record, answer)
        elif knows_id and is_unfinished:
            self._tell_routers(answer.suspend())
        else:
            answer.abandon()

    def interrupt(self) -> None:
        """Interrupt every request that reads an answer, and suspend the background answers."""
        self.is_interrupted = True
        for answer in self._of_requests.values():
            answer.interrupt(Stopping(answer))
        for answer, reading in self._read_on.items():
            reading.cancel()
            self._tell_routers(answer.suspend())

    def interrupt_revoked(self, is_revoked: Callable[[Caller], bool]) -> None:
        """End the requests of revoked keys. A key that replaces one can resume its answers."""
        for record, answer in self._of_requests.items():
            if is_revoked(record.caller):
                answer.interrupt(ApiError(401, "The API key was revoked.", code="invalid_api_key"))

    async def wait_for_background(self, timeout_s: float) -> None:
        """Wait for background answers, whose tokens and stop strings only this process tracks."""
        if self._read_on:
            await asyncio.wait(self._read_on.values(), timeout=timeout_s)

    async def wait_for_routers(self) -> None:
        """Wait until routers have the suspensions, which say how many tokens were charged for."""
        if self._leaving:
            await asyncio.wait(self._leaving, timeout=self._node.timing.stall_s)

    def _keep_reading(self, record: RequestRecord, answer: Answer) -> None:
        # A background answer's tokens must be counted, or a key could pass its limits by never
        # waiting. And verifiers know no stop strings, so a front end must apply them.
        counts = any(choice.reader.counted is not None for choice in answer.choices)
        if counts or (answer.metadata.stop and not self._is_read_on(answer)):
            reading = self._read_on[answer] = self._node.spawn(answer.so_far(follow=True))
            reading.add_done_callback(lambda _: self._read_on.pop(answer))
            record.background = reading if counts else None

    def _is_read_on(self, answer: Answer) -> bool:
        session = answer.metadata.first_session
        return any(other.metadata.first_session == session for other in self._read_on)

    def _tell_routers(self, call: Coroutine[Any, Any, None]) -> None:
        """Call a router in the background. If that fails, the verifier sees that nobody reads."""
        self._leaving.add(task := self._node.spawn(call))
        task.add_done_callback(self._leaving.discard)
