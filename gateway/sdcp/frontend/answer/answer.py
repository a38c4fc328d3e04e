"""An answer is all that one request generates: one or more choices, each of which is a session.

Dialects read it as a stream of deltas (see steps.py). A failure is raised as an ApiError.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress

from sdcp.frontend.answer.choice import Choice, Status
from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.errors import ApiError
from sdcp.frontend.pacing import Turns
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.sampling import SamplingPolicy
from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.wire.problems import SessionClosed


class Answer:
    def __init__(
        self, metadata: AnswerMetadata, readers: Sequence[SessionReader], vocabulary: Vocabulary
    ) -> None:
        self.metadata = metadata
        self.vocabulary = vocabulary
        self.routers = readers[0].routers
        self.options = readers[0].request.options
        self._turns = Turns()
        self.choices = [
            Choice(index, reader, metadata, vocabulary, self._turns)
            for index, reader in enumerate(readers)
        ]
        self._readers = readers
        self._creation: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        return min((choice.status for choice in self.choices), key=list(Status).index)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(reader.request.prompt) for reader in self._readers[:: self.metadata.n])

    @property
    def cached_tokens(self) -> int:
        """Count the prompt tokens that every choice of their prompt found in the cache."""
        cached, n = [choice.tally.cached for choice in self.choices], self.metadata.n
        return sum(min(cached[first : first + n]) for first in range(0, len(cached), n))

    @property
    def is_created(self) -> bool:
        task = self._creation
        return task is None or (task.done() and not task.cancelled() and not task.exception())

    def start_creating(self, check: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Start a task that awaits `check` and creates each choice's session, or raises."""
        self._creation = asyncio.create_task(self._create(check))
        return self._creation

    def replace_grammar(self, grammar: str) -> None:
        """Change the grammar of sessions that have not been created yet."""
        assert self.options.processors
        processors = self.options.processors.model_copy(update={"grammar": grammar})
        self.options = self.options.model_copy(update={"processors": processors})
        for reader in self._readers:
            reader.request = reader.request.model_copy(update={"options": self.options})

    def accept(self) -> None:
        """Note that the client has status 200, so creating sessions must now outlast outages."""
        for reader in self._readers:
            reader.is_accepted = True

    async def wait_until_created(self) -> None:
        if self._creation:
            await self._creation

    async def _create(self, check: Callable[[], Awaitable[None]]) -> None:
        async def create_in_turn(reader: SessionReader) -> None:
            await self._turns.wait()  # Encoding a long prompt takes milliseconds for each choice.
            await reader.create()

        await check()
        tasks = [asyncio.create_task(create_in_turn(reader)) for reader in self._readers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def abandon(self) -> None:
        if self._creation:
            self._creation.cancel()
        for choice in self.choices:
            choice.abandon()

    async def suspend(self) -> None:
        unfinished = (choice for choice in self.choices if choice.status == Status.IN_PROGRESS)
        await asyncio.gather(*(choice.suspend() for choice in unfinished))

    async def delete(self) -> None:
        await asyncio.gather(*(reader.delete() for reader in self._readers))

    def interrupt(self, error: ApiError) -> None:
        for reader in self._readers:
            reader.interrupt(error)

    async def deltas(self, skip: Sequence[int]) -> AsyncGenerator[Delta]:
        """Yield every choice's deltas as they arrive, skipping `skip[i]` steps of choice i."""
        await self.wait_until_created()
        streams = [choice.deltas(skip[choice.index]) for choice in self.choices]

        async def next_of(index: int) -> Delta | None:
            if (delta := await anext(streams[index], None)) is None:
                self.choices[index].check_completed()
            return delta

        waiting = {asyncio.create_task(next_of(index)) for index in range(len(streams))}
        try:
            while waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                waiting.remove(task := done.pop())
                if delta := task.result():
                    yield delta
                    waiting.add(asyncio.create_task(next_of(delta.index)))
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)

    def check_completed(self) -> None:
        for choice in self.choices:
            choice.check_completed()

    async def so_far(self, follow: bool) -> list[Delta]:
        """Return each choice as one delta. With `follow`, wait until all of them have ended."""
        return await asyncio.gather(*(choice.whole(follow) for choice in self.choices))

    async def cancel(self) -> None:
        await asyncio.gather(*(reader.cancel() for reader in self._readers))

    async def change_sampling(self, policy: SamplingPolicy) -> None:
        """Override the request's sampling with `policy`, in each choice that still runs."""
        changed = False
        if any(reader.is_suspended for reader in self._readers):
            message = "This answer is suspended. Resume its stream before you change it."
            raise ApiError(400, message, code="answer_suspended")
        for request in (reader.request for reader in self._readers):
            if request.contract.sampling is None:
                message = (
                    "This answer is greedy, and has no sampling to change. "
                    "Ask with a seed or a temperature above 0."
                )
                raise ApiError(400, message, code="answer_is_greedy")
            with suppress(SessionClosed):
                await self.routers.change_policy(
                    request.session, policy.applied_to(request.contract.sampling)
                )
                changed = True
        if not changed:
            raise ApiError(410, "This answer has ended.", code="answer_ended")


class Usage:
    """The token counts of an answer, as far as it has been read."""

    def __init__(self, answer: Answer) -> None:
        choices = answer.choices
        generated = sum(choice.length for choice in choices)
        accepted = sum(choice.tally.accepted for choice in choices)
        self.prompt, self.cached = answer.prompt_tokens, answer.cached_tokens
        self.used_prediction = sum(c.prediction.appeared for c in choices if c.prediction)
        self.unused_prediction = sum(
            len(answer.options.prediction or ()) - choice.prediction.appeared
            for choice in choices
            if choice.prediction and choice.status != Status.IN_PROGRESS
        )
        self.output = generated + self.unused_prediction  # OpenAI bills both as output.
        self.may_reason = answer.metadata.may_reason
        self.reasoning = sum(choice.reasoning_tokens for choice in choices)
        self.speculation = {  # Every dialect shows these figures as `usage.sdcp`.
            "rounds": sum(choice.tally.rounds for choice in choices),
            "generated_tokens": generated,
            "accepted_draft_tokens": accepted,
            "rejected_draft_tokens": sum(choice.tally.proposed for choice in choices) - accepted,
        }
