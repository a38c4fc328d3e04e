"""The limit on the time that a model spends on prompts while other sessions decode.

A budget of tokens would not do. On a CPU one chunk of a prompt takes as long as dozens of decoding
passes, so a stream that got one pass for each chunk would all but stop. Each chunk is therefore
followed by a pause in proportion to the time that it took. The pause holds even if the model is
idle, because a stream that is away at its drafter or its verifier may need the same cores.

Short prompts that one key sends together are an exception at a verifier. Pausing them for the first
few of their own streams would only spend the time on passes that are nearly empty.
"""

import asyncio
import math
from collections.abc import Callable, Iterable

from sdcp.roles.scheduling.sequence import TokenSequence
from sdcp.runtime.node import now

VERIFIER_SHARE = 0.5
DRAFTER_SHARE = 0.2
"""The share of its time that a draft model may spend on prefill while other sessions decode."""

# This much pause may be owed before any is taken, so that a short prompt runs without one.
_BURST_S = 0.5
_SHORT_TOKENS = 1024


class PrefillShare:
    def __init__(
        self, running: Iterable[TokenSequence], wake_scheduler: Callable[[], None]
    ) -> None:
        self.share = VERIFIER_SHARE
        self._running = running
        self._wake_scheduler = wake_scheduler
        self._paid_off_at = -math.inf
        self._pause: asyncio.TimerHandle | None = None

    @property
    def is_used_up(self) -> bool:
        return self._pause is not None and self.guards_a_stream()

    def guards_a_stream(self) -> bool:
        """Return whether the prompts must leave time to a sequence that is past its own."""
        prompts = [sequence for sequence in self._running if sequence.is_in_prompt]
        streams = [sequence for sequence in self._running if not sequence.is_in_prompt]
        if not (streams and prompts and self.share == VERIFIER_SHARE):
            return bool(streams)
        is_one_burst = max(s.created_at for s in prompts) < min(s.decoding_since for s in streams)
        are_short = all(s.num_pending <= _SHORT_TOKENS and not s.scores_prompt for s in prompts)
        return not (is_one_burst and are_short and len({s.tenant for s in self._running}) == 1)

    def charge(self, seconds: float) -> None:
        """Count the time of a prefill that has just ended."""
        if not self.guards_a_stream():
            return
        self._paid_off_at = max(self._paid_off_at, now() - seconds) + seconds / self.share
        if (pause_s := self._paid_off_at - now() - _BURST_S) > 0:
            if self._pause:
                self._pause.cancel()
            self._pause = asyncio.get_running_loop().call_later(pause_s, self._resume)

    def _resume(self) -> None:
        self._pause = None
        self._wake_scheduler()
