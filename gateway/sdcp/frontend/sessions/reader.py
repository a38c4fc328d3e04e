"""Starts or finds a session, and follows its output across failovers (the spec's section 6.7).

The reader long-polls the session's verifier for the tokens after those that it has. Because it asks
by position, a repeated request or a change of verifier can neither lose nor repeat a token, and the
verifier's digest of the committed prefix confirms that.

When a poll fails, or brings nothing from a verifier that is not at work on the session, the reader
asks a router where the session is now. That also makes the router repair the session if it needs
it. Each failover raises the session's epoch, so a reply with an older epoch is from a verifier that
has been replaced, and is ignored.

A reader that stops before the end suspends the session, and one that follows a suspended session
resumes it. Both creating and resuming need room at a verifier, and so wait their turn.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sdcp.protocol.extensions.resources import UNKNOWN_MODEL, Location, SessionRequest
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.messages import Output
from sdcp.protocol.wire.problems import Overloaded, Problem, Unavailable
from sdcp.rpc.peers import Routers, VerifierClient
from sdcp.runtime.node import Node, Signal, backoff, now

T = TypeVar("T")
_Read = Callable[[VerifierClient, bytes, int, float], Awaitable[Output]]
_ReadAtRest = Callable[[Routers, bytes, int], Awaitable[Output]]
_Ask = Callable[[], Awaitable[Location]]
InTurn = Callable[[_Ask, bool], Awaitable[Location]]
"""A function that makes a call which needs room at a verifier, and handles a lack of room.

Its second argument says that the call resumes a session.
"""


class SessionReader:
    """A reader of one session's output. Call `create` or `find` before anything else."""

    def __init__(
        self,
        node: Node,
        routers: Routers,
        request: SessionRequest,
        in_turn: InTurn = lambda ask, _: ask(),
    ) -> None:
        self.request = request
        self.routers = routers
        self.counted: int | None = None
        """The output tokens billed to the rate limit so far, or None if another reader bills."""
        self.charge: Callable[[int], None] | None = None
        """A function that bills tokens to the rate limit, and lets this reader take that over."""
        self.admit: Callable[[], Awaitable[None]] | None = None
        """A check that is awaited before a suspended session resumes, and may refuse by raising."""
        self.is_accepted = False
        """Whether the client has had status 200, after which it would not repeat the request."""
        self._node = node
        self._interruption: Exception | None = None
        self._in_turn = in_turn
        self._ended = False
        self._is_found = self._is_followed = False
        self._epoch_seen = 0
        self._creating: asyncio.Task[Location] | None = None
        self._resuming: asyncio.Task[Location] | None = None
        self._locating: asyncio.Task[None] | None = None
        self._moved = Signal()

    async def create(self) -> None:
        async def ask() -> Location:
            self._check_interruption()
            create = partial(self.routers.create, self.request)
            self._creating = self._node.spawn(self._ask(create))
            return await asyncio.shield(self._creating)

        try:
            self._location = await self._outlast_outage(partial(self._in_turn, ask, False))
        except BaseException:
            self.abandon()
            raise
        self.counted, self._is_followed = 0, True

    async def find(self) -> None:
        self._location = await self._ask(lambda: self.routers.locate(self.request.session))
        self._is_found = True

    async def cancel(self) -> None:
        await self._ask(lambda: self.routers.cancel(self.request.session))
        if self.is_suspended:  # Otherwise reading its ending would wait for a turn to resume.
            await self.find()

    def abandon(self) -> None:
        """Cancel the session in the background, unless it has already ended."""
        if not self._ended and (self._creating or self._is_found):
            self._ended = True
            self._node.spawn(self._after_creation(self.routers.cancel))

    async def delete(self) -> None:
        """Cancel the session if need be, and remove its log."""
        if self._creating or self._is_found:
            await self._after_creation(self.routers.delete)

    @property
    def is_suspended(self) -> bool:
        return bool(self._location.at_rest) and self._location.finish is None

    async def suspend(self) -> None:
        """Suspend the session until it has a new reader, which then bills its further tokens."""
        if self._resuming:  # The reply may bring the count, which no other reader would get.
            await asyncio.wait([self._resuming])
        counted, self.counted = self.counted, None
        if self._is_followed or counted is not None:
            self._is_followed = False
            await self._ask(lambda: self.routers.suspend(self.request.session, counted))

    def count_through(self, length: int) -> None:
        """Bill the rate limit for any of the first `length` output tokens not yet billed."""
        if self.charge and self.counted is not None and length > self.counted:
            self.charge(length - self.counted)
            self.counted = length

    def interrupt(self, error: Exception) -> None:
        """Make the reading raise this error, once the call that is under way has returned."""
        self._interruption = error

    async def outputs(self, follow: bool = True) -> AsyncGenerator[Output]:
        """Yield each token once and in order. Without `follow`, stop at those committed so far."""
        digest = prompt_digest(self.request.contract, self.request.prompt)
        received = 0
        self._is_followed |= follow
        self.is_accepted |= follow
        if self._location.counted is not None and self.charge and not self.is_suspended:
            await self._outlast_outage(self._resume)
        while True:
            output = await self._poll(VerifierClient.output, Routers.output, received + 1, follow)
            received += len(output.tokens)
            digest = extend_digest(digest, output.tokens)
            if output.committed == received and output.digest != digest:
                raise Problem("the output does not match the verifier's digest")
            self._ended |= output.final
            yield output
            if output.final or not (follow or received < (output.committed or 0)):
                return

    async def prompt_logprobs(self, start: int) -> Output:
        """Return the logprobs of one or more prompt tokens, from the one at index `start`."""
        self._is_followed = True
        return await self._poll(
            VerifierClient.prompt_logprobs, Routers.prompt_logprobs, start, follow=True
        )

    async def _ask(self, call: Callable[[], Awaitable[T]]) -> T:
        return await retry(call, self._node.timing.stall_s)

    async def _outlast_outage(self, call: Callable[[], Awaitable[T]]) -> T:
        """For an accepted answer, repeat a call while the cluster has no router or no verifier."""

        def is_worth_repeating(problem: Problem) -> bool:
            # A router that started during the outage has not heard of the model.
            is_outage = isinstance(problem, Unavailable) or problem.code == UNKNOWN_MODEL
            return is_outage and self.is_accepted

        return await retry(call, self._node.timing.outage_s, is_worth_repeating)

    def _check_interruption(self) -> None:
        if self._interruption:
            raise self._interruption

    async def _poll(
        self, read: _Read, read_at_rest: _ReadAtRest, start: int, follow: bool
    ) -> Output:
        node, timing, session = self._node, self._node.timing, self.request.session
        pauses = backoff(0.05, 0.25)
        heard_at = now()
        timeout_s = timing.outage_s if follow else timing.stall_s
        while now() - heard_at < timeout_s:
            self._check_interruption()
            tried, output = self._location, None
            if follow and self.is_suspended:
                with suppress(Unavailable):
                    await self._resume()
                    heard_at = now()
                if self.is_suspended:
                    await asyncio.sleep(next(pauses))
                continue
            verifier = VerifierClient.of(node, tried.verifier)
            with suppress(Problem):
                if tried.at_rest:
                    output = await read_at_rest(self.routers, session, start)
                else:
                    output = await read(verifier, session, start, timing.output_wait_s)
            if output and output.epoch >= self._epoch_seen:
                self._epoch_seen, heard_at = output.epoch, now()
                if output.tokens or output.final or not follow:
                    return output
                if output.busy:
                    continue
            # An empty reply is also a reason to ask a router, because a verifier that is cut off
            # may not know that it was replaced. We ask in the background, so that a slow router
            # never holds up a healthy verifier.
            if self._locating is None or self._locating.done():
                if self._locating:
                    self._locating.result()
                self._locating = node.spawn(self._relocate())
            if output is None or output.epoch < self._epoch_seen:
                await self._moved.wait_for(partial(self._has_left, tried), next(pauses))
        raise Unavailable(f"no verifier answered for {timeout_s:g} seconds")

    def _has_left(self, location: Location) -> bool:
        return (self._location.epoch, self._location.at_rest) != (location.epoch, location.at_rest)

    async def _resume(self) -> None:
        async def resume() -> Location:
            location = await self._ask(lambda: self.routers.resume(self.request.session))
            self.counted = location.counted if self.counted is None else self.counted
            return location.model_copy(update={"counted": None})

        async def ask() -> Location:
            self._check_interruption()
            self._resuming = self._node.spawn(resume())
            return await asyncio.shield(self._resuming)

        if self.is_suspended and self.admit:
            await self.admit()
        self._location = await (self._in_turn(ask, True) if self.is_suspended else ask())

    async def _relocate(self) -> None:
        try:
            location: Location = await self.routers.locate(self.request.session)
        except Problem as problem:
            if not problem.transient:
                raise
        else:
            if location.epoch >= self._location.epoch:
                self._location = location
                self._moved.notify()

    async def _after_creation(self, end: Callable[[bytes], Awaitable[None]]) -> None:
        # A cancellation that overtook the creation would find nothing to cancel. If the creation
        # was refused there is no session, but if it was Unavailable there may be one.
        with suppress(Unavailable):
            if self._creating:
                await self._creating
        session = self.request.session
        await retry(lambda: end(session), self._node.timing.abandon_s)


def _is_brief(problem: Problem) -> bool:
    """Return whether a failure is worth a retry here. Overload is left to the fair queue."""
    return problem.transient and not isinstance(problem, Overloaded)


async def retry(
    call: Callable[[], Awaitable[T]],
    timeout_s: float,
    is_worth_repeating: Callable[[Problem], bool] = _is_brief,
) -> T:
    deadline, pauses = now() + timeout_s, backoff()
    while True:
        try:
            return await call()
        except Problem as problem:
            if not is_worth_repeating(problem) or now() > deadline:
                raise
        await asyncio.sleep(next(pauses))
