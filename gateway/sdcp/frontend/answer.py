"""An answer: a session for each of its choices, and the terms under which they are rendered."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.choice import Choice, Piece, Status
from sdcp.frontend.reader import SessionReader
from sdcp.frontend.requests import Profile
from sdcp.frontend.terms import Terms
from sdcp.frontend.text import Spelling
from sdcp.protocol.problems import SessionClosed
from sdcp.roles.rpc.peers import Routers


class Answer:
    def __init__(self, terms: Terms, readers: Sequence[SessionReader], spell: Spelling) -> None:
        self.terms = terms
        self.options = readers[0].request.options
        self.choices = [Choice(i, reader, spell, terms.stop) for i, reader in enumerate(readers)]
        self._readers = readers

    @property
    def status(self) -> Status:
        return min((choice.status for choice in self.choices), key=list(Status).index)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(reader.request.prompt) for reader in self._readers[:: self.terms.n])

    @property
    def cached_tokens(self) -> int:
        """Of each prompt, those that none of its choices computed."""
        cached, n = [choice.tally.cached for choice in self.choices], self.terms.n
        return sum(min(cached[first : first + n]) for first in range(0, len(cached), n))

    async def create(self) -> None:
        try:
            await asyncio.gather(*(reader.create() for reader in self._readers))
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        for choice in self.choices:
            choice.abandon()

    async def pieces(self, skip: Sequence[int]) -> AsyncGenerator[Piece]:
        """Those of every choice as they come, after the given number of its steps."""
        streams = [choice.pieces(skip[choice.index]) for choice in self.choices]

        async def next_of(index: int) -> Piece | None:
            if (piece := await anext(streams[index], None)) is None:
                _check_completed(self.choices[index])
            return piece

        waiting = {asyncio.create_task(next_of(index)) for index in range(len(streams))}
        try:
            while waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                waiting.remove(task := done.pop())
                if piece := task.result():
                    yield piece
                    waiting.add(asyncio.create_task(next_of(piece.index)))
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)

    async def whole(self) -> list[Piece]:
        """Each choice in one piece, once all are complete."""
        pieces = await self.so_far(until_ended=True)
        for choice in self.choices:
            _check_completed(choice)
        return pieces

    async def so_far(self, until_ended: bool = False) -> list[Piece]:
        return await asyncio.gather(*(choice.whole(until_ended) for choice in self.choices))

    async def cancel(self) -> list[Piece]:
        await asyncio.gather(*(reader.cancel() for reader in self._readers))
        return await self.so_far(until_ended=True)

    async def change_sampling(self, routers: Routers, profile: Profile) -> None:
        """The profile's members replace the request's, for each choice that still runs."""
        changed = False
        for request in (reader.request for reader in self._readers):
            if request.contract.sampling is None:
                message = (
                    "This answer is greedy, and has no sampling to change. "
                    "Ask with a seed or a temperature above 0."
                )
                raise ApiError(400, message, code="answer_is_greedy")
            with suppress(SessionClosed):
                await routers.change_policy(
                    request.session, profile.over(request.contract.sampling)
                )
                changed = True
        if not changed:
            raise ApiError(410, "This answer has ended.", code="answer_ended")


def _check_completed(choice: Choice) -> None:
    if choice.status == Status.CANCELLED:
        # Not 409 or 5xx, which OpenAI's clients would answer by asking again.
        message = (
            "The answer was cancelled. "
            'A hang-up cancels it too, unless the request has "sdcp": {"background": true}.'
        )
        raise ApiError(410, message, code="answer_cancelled")
    if choice.status != Status.COMPLETED:
        raise ApiError(500, f"The answer was not finished: {choice.failure}")
