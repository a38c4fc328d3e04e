"""Makes sessions wait their turn while every verifier is full, with turns shared between keys.

Only routers know whether there is room, so the session at the head of the queue asks one, and keeps
its place if it is refused. After a refusal the queue pauses briefly, and then lets one session ask
at a time. Each success lets more ask at once, so that a burst for which there is room starts soon
even if each call is slow, as it is on a busy host.

The order is that of start-time fair queueing. A session is numbered one after its key's previous
session, or like the first session that has no place yet if that is later. So a key that has a
thousand sessions waiting delays another key's first session by one. The sessions that a key resumes
are numbered apart from its new ones, so that a reader who comes back does not wait for a backlog.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from sdcp.protocol.wire.problems import Overloaded
from sdcp.runtime.node import backoff

T = TypeVar("T")

_FIRST_AT_ONCE = 16
# Past that number, a success adds only this much, since calls under way can overtake a later key.
_SLOW_GROWTH = 0.25
_PAUSES_S = 0.02, 0.2  # the first after a refusal, and the longest


class FairQueue:
    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        """A heap of each session's number, its order of arrival, and the future that wakes it."""
        self._arrivals = count()
        self._last_number_of: dict[tuple[bytes, bool], int] = {}
        self._number_served = 0
        self._asking: dict[asyncio.Future[None], int] = {}
        """The place in the fair order of each session that is now asking a router."""
        self._most_asking: float = _FIRST_AT_ONCE
        self._pauses = backoff(*_PAUSES_S)
        self._is_paused = False

    def __len__(self) -> int:
        return sum(not turn.done() for *_, turn in self._waiting)

    async def run(self, key: bytes, ask: Callable[[], Awaitable[T]], resumes: bool = False) -> T:
        """Call `ask` in the key's turn, and again for as long as it raises Overloaded."""
        # Sessions that ask at once may be served out of order, so the last served is no guide.
        unplaced = [*self._asking.values(), *(number for number, *_ in self._waiting[:1])]
        next_up = min(unplaced, default=self._number_served + 1)
        number = max(self._last_number_of.get((key, resumes), 0) + 1, next_up)
        self._last_number_of[key, resumes], arrival = number, next(self._arrivals)
        while True:
            turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (number, arrival, turn))
            try:
                self._give_turns()
                await turn
                result = await ask()
            except Overloaded:
                self._pause()
            else:
                self._number_served = max(self._number_served, number)
                self._most_asking += 1 if self._most_asking < _FIRST_AT_ONCE else _SLOW_GROWTH
                self._pauses = backoff(*_PAUSES_S)
                return result
            finally:
                self._asking.pop(turn, None)
                self._give_turns()

    def _give_turns(self) -> None:
        while self._waiting and len(self._asking) < self._most_asking and not self._is_paused:
            number, _, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._asking[turn] = number
                turn.set_result(None)
        if not (self._waiting or self._asking or self._is_paused):
            self._last_number_of.clear()
            self._most_asking = min(self._most_asking, _FIRST_AT_ONCE)

    def _pause(self) -> None:
        def go_on() -> None:
            self._is_paused = False
            self._give_turns()

        self._most_asking = 1
        if not self._is_paused:
            self._is_paused = True
            asyncio.get_running_loop().call_later(next(self._pauses), go_on)
