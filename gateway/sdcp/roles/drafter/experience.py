"""What a drafter has measured across its sessions."""

from sdcp.roles.common.node import now

_TIME_WEIGHT = 0.2
_ACCEPTANCE_WEIGHT = 0.03
# An idle drafter forgets its acceptance, so that routers give it another try.
_MEMORY_S = 120


class Experience:
    def __init__(self) -> None:
        self.draft_s = 0.005  # t_d of section 6.2
        self.verify_s = 0.05  # t_v
        self._acceptance = 0.0
        self._rounds = 0
        self._last_round_at = 0.0

    def accept_milli(self) -> int | None:
        if now() - self._last_round_at > _MEMORY_S:
            self._rounds = 0
        return round(1000 * self._acceptance) if self._rounds else None

    def record_drafting(self, seconds: float, tokens: int) -> None:
        self.draft_s += _TIME_WEIGHT * (seconds / tokens - self.draft_s)

    def record_verification(self, seconds: float) -> None:
        self.verify_s += _TIME_WEIGHT * (seconds - self.verify_s)

    def record_acceptance(self, accepted: int, m: int) -> None:
        self._rounds += 1
        self._last_round_at = now()
        weight = max(_ACCEPTANCE_WEIGHT, 1 / self._rounds)
        self._acceptance += weight * (min(accepted, m) / m - self._acceptance)
