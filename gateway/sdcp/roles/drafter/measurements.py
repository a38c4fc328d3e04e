"""A drafter's recent timings and acceptance over all its sessions, from which it plans rounds."""

from collections import defaultdict, deque
from collections.abc import Callable

from sdcp.protocol.wire.messages import Cost
from sdcp.runtime.node import now
from sdcp.speculation.draft_length import MEMORY_S, Acceptance, pass_s

_SESSION_DECAY = 0.9
_OVERALL_DECAY = 0.98
# Until they are measured, a draft step and a round's messages are each assumed to take this share
# of a target pass.
_ASSUMED_SHARE = 0.05
_ASSUMED_PASS_S = 0.05


class _Durations:
    """Recent durations, grouped by the verifier's batch size, with which they grow."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=16))

    def record(self, cost: Cost | None, seconds: float) -> None:
        self._samples_at(cost).append((now(), seconds))

    def usual(self, cost: Cost | None, otherwise: float) -> float:
        """Return the lower quartile of recent durations, which leaves out waits behind prefills."""
        since = now() - MEMORY_S
        recent = sorted(seconds for at, seconds in self._samples_at(cost) if at > since)
        return recent[len(recent) // 4] if len(recent) >= 8 else otherwise

    def _samples_at(self, cost: Cost | None) -> deque[tuple[float, float]]:
        return self._samples[cost.sessions.bit_length() if cost else 0]


class Measurements:
    def __init__(self) -> None:
        self._drafting = _Durations()
        self._overhead = _Durations()
        """The time that a proposal's round trip takes beyond the verifier's pass."""
        self._acceptance = Acceptance(_OVERALL_DECAY)
        self._accepted_share = 0.0
        self._rounds = 0
        self._last_round_at = 0.0

    def accept_milli(self) -> int | None:
        self._forget_if_idle()
        return round(1000 * self._accepted_share) if self._rounds else None

    def initial_acceptance(self) -> Acceptance:
        """Start a new session's estimate at the average over all sessions."""
        self._forget_if_idle()
        return Acceptance(_SESSION_DECAY, self._acceptance.alpha)

    def draft_s(self, cost: Cost | None) -> float:
        """Estimate the draft model's time for one token."""
        step_s = pass_s(cost, 0) if cost else _ASSUMED_PASS_S
        return self._drafting.usual(cost, _ASSUMED_SHARE * step_s)

    def verify_s(self, cost: Cost | None) -> Callable[[int], float]:
        """Return a function from draft length to verdict time, constant if `cost` is None."""
        assumed_s = _ASSUMED_SHARE * pass_s(cost, 0) if cost else _ASSUMED_PASS_S
        overhead_s = self._overhead.usual(cost, assumed_s)
        return lambda m: overhead_s + (pass_s(cost, m) if cost else 0)

    def record_drafting(self, cost: Cost | None, token_s: float) -> None:
        self._drafting.record(cost, token_s)

    def record_round_trip(self, cost: Cost | None, seconds: float, m: int) -> None:
        self._overhead.record(cost, max(0, seconds - (pass_s(cost, m) if cost else 0)))

    def record_acceptance(self, accepted: int, m: int) -> None:
        self._acceptance.record(accepted, m)
        self._rounds += 1
        self._last_round_at = now()
        weight = max(1 - _OVERALL_DECAY, 1 / self._rounds)
        self._accepted_share += weight * (min(accepted, m) / m - self._accepted_share)

    def _forget_if_idle(self) -> None:
        if now() - self._last_round_at > MEMORY_S:
            self._rounds, self._acceptance = 0, Acceptance(_OVERALL_DECAY)
