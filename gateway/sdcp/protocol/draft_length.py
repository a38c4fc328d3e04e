"""How many tokens to draft (section 6.2)."""

from dataclasses import dataclass

_DECAY = 0.9


@dataclass(slots=True)
class Acceptance:
    """An exponentially weighted estimate of alpha, the chance that a drafted token is accepted."""

    accepted: float = 2.1
    tested: float = 3.0

    @property
    def alpha(self) -> float:
        return self.accepted / self.tested

    def record(self, accepted: int, m: int) -> None:
        # Tokens after the first rejection were never tested, so they are no evidence.
        self.accepted = self.accepted * _DECAY + accepted
        self.tested = self.tested * _DECAY + min(accepted + 1, m)


def expected_tokens(alpha: float, m: int) -> float:
    return m + 1 if alpha >= 1 else (1 - alpha ** (m + 1)) / (1 - alpha)


def best_m(alpha: float, draft_s: float, verify_s: float, limit: int) -> int:
    return max(
        range(1, limit + 1), key=lambda m: expected_tokens(alpha, m) / (m * draft_s + verify_s)
    )
