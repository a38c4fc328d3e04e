"""The limit on the time that a model spends on prompts while other sessions decode.

A budget of tokens would not do. On a CPU one chunk of a prompt takes as long as dozens of decoding
passes, so a stream that got one pass for each chunk would all but stop. Each chunk is therefore
followed by a pause in proportion to the time that it took. The pause holds even if the model is
idle, because a stream that is away at its drafter or its verifier may need the same cores.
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
        return self._pause is not None and self.anyone_decodes()

    def anyone_decodes(self) -> bool:
        """Return whether any running sequence is past its prompt, even if it is between steps."""
        return not all(sequence.is_in_prompt for sequence in self._running)

    def charge(self, seconds: float) -> None:
        """Count the time of a prefill that has just ended."""
        if not self.anyone_decodes():
            return
        self._paid_off_at = max(self._paid_off_at, now() - seconds) + seconds / self.share
        if (pause_s := self._paid_off_at - now() - _BURST_S) > 0:
            if self._pause:
                self._pause.cancel()
            self._pause = asyncio.get_running_loop().call_later(pause_s, self._resume)

    def _resume(self) -> None:
        self._pause = None
        self._wake_scheduler()
