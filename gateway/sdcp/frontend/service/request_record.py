"""Follows one request from its arrival to its end, for its key's limits, the metrics and the log.

A request ends when its handler returns or, if its answer goes on in the background, when that ends.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from opentelemetry import trace

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.answer.stopwatch import Stopwatch
from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.errors import excerpt
from sdcp.frontend.tenants.access import ANYONE
from sdcp.frontend.tenants.allowance import Allowance
from sdcp.runtime import metrics, tracing
from sdcp.runtime.node import now

access_log = logging.getLogger("sdcp.access")

_HUNG_UP = 499  # the status that nginx logs for a client that left before any response


class RequestRecord:
    def __init__(self, model: str, allowance: Allowance) -> None:
        self.allowance = allowance
        """The allowance to charge, which is the anonymous caller's until the key is known."""
        self.caller = ANYONE
        self.status = _HUNG_UP
        self.answer: Answer | None = None
        """The answer that this request started."""
        self.has_sent_id = False
        """Whether the client has been told the answer's id, by which it can come back for it."""
        self.has_more_to_stream = False
        """Whether a stream has begun, and its last event has yet to be written."""
        self._read: Answer | None = None
        self.shard: str | None = None
        self.background: asyncio.Task[Any] | None = None
        self.served: ServedModel | None = None
        self.model = model
        """The model's name for metrics. With several models, it is empty until one is chosen."""
        self._arrived_at = self._asked_at = now()
        self._first_token_at: float | None = None
        self._output_tokens = 0
        self._is_admitted = self._resumes = False
        self._admitting = asyncio.Lock()
        self._ended_as: str | None = None

    @property
    def _key(self) -> str:
        return self.allowance.tenant.name or ""

    async def admit(self) -> None:
        """Count the request against its key's limits, before any work is spent on its body."""
        self._asked_at = now()  # Latencies leave out the time that the body took to arrive.
        await self.allowance.start_request()
        self._is_admitted = True

    async def admit_to_resume(self) -> None:
        """Count a resumed answer against its key's limit, which reconnecting must not evade."""
        async with self._admitting:  # Each choice of an answer resumes by itself.
            if not self._is_admitted:
                await self.allowance.start_request(resumes=True)
                self._is_admitted = self._resumes = True

    async def start(
        self, answer: Answer, check: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None]:
        """Charge for the prompt, and return the task that creates the answer's sessions."""

        def note_creation(_: object) -> None:
            if not answer.is_created:
                self.allowance.charge(-answer.prompt_tokens)
                return
            self.answer = answer
            metrics.prompt_tokens.inc(answer.prompt_tokens)
            metrics.key_tokens.labels(self._key, self.model, "prompt").inc(answer.prompt_tokens)
            for choice in answer.choices:
                choice.stopwatch = Stopwatch(self._asked_at)

        await self.allowance.charge_prompt(answer.prompt_tokens)
        (creation := answer.start_creating(check)).add_done_callback(note_creation)
        return creation

    def count_output_of(self, answer: Answer) -> None:
        self._read, self.model = answer, answer.metadata.model
        for choice in answer.choices:
            choice.reader.charge, choice.reader.admit = self._count_output, self.admit_to_resume

    def _count_output(self, tokens: int) -> None:
        self._first_token_at = self._first_token_at or now()
        self._output_tokens += tokens
        self.allowance.charge(tokens)
        metrics.key_tokens.labels(self._key, self.model, "completion").inc(tokens)

    def end(self, method: str, route: str | None, is_logged: bool, was_left: bool) -> None:
        """Record the request's end. Set `was_left` after a hang-up or during a shutdown."""
        facts = {"method": excerpt(method), "route": route}
        span = trace.get_current_span()

        def finish(was_left: bool) -> None:
            if self._is_admitted:
                # A client repeats a request that we had no room for, so that one must be free.
                is_retried = self.status == 429 or self.status >= 500
                self.allowance.end_request(self._resumes or bool(self.answer) or not is_retried)
            outcome = self._ended_as = self._outcome(was_left)
            metrics.key_requests.labels(self._key, self.model, outcome).inc()
            if is_logged:
                access_log.info("request", extra=facts | {"outcome": outcome} | self._facts())

        if self.background:
            self.background.add_done_callback(lambda task: finish(task.cancelled()))
        else:
            finish(was_left)
        if span.is_recording():
            tracing.describe(span, self.status, facts | self._facts() | {"outcome": self._ended_as})

    def _outcome(self, was_left: bool) -> str:
        if self.answer is None:
            named = {401: "unauthenticated", 429: "limited", _HUNG_UP: "left"}
            failure = "refused" if self.status < 500 else "failed"
            return named.get(self.status, "completed" if self.status < 400 else failure)
        statuses = {choice.status for choice in self.answer.choices}
        for status in (Status.FAILED, Status.CANCELLED):
            if status in statuses:
                return status.value
        if Status.IN_PROGRESS in statuses:
            return "left" if was_left else "failed"  # Output that was lost counts as failed.
        return Status.COMPLETED.value

    def _facts(self) -> dict[str, object]:
        facts: dict[str, object] = {
            "key": self._key,
            "status": self.status,
            "total_s": round(now() - self._arrived_at, 4),
        }
        # A request that resumed another's answer has only read it.
        if answer := self.answer or (self._read if self._output_tokens else None):
            facts |= {"id": answer.metadata.id, "model": self.model}
            facts["completion_tokens"] = self._output_tokens
        if answer := self.answer:
            first_at = self._first_token_at
            facts |= {
                "weights": answer.choices[0].reader.request.contract.target.hex()[:12],
                "shard": self.shard,
                "prompt_tokens": answer.prompt_tokens,
                "cached_tokens": answer.cached_tokens,
                "first_token_s": first_at and round(first_at - self._arrived_at, 4),
            }
        return facts
