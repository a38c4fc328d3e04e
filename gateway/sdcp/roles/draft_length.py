"""How many tokens to draft (section 6.2), and whether drafting pays at all."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sdcp.protocol.messages import Cost

# How sharply a pass turns from reading weights to doing arithmetic; fitted to measured passes.
_KNEE = 6
# Speculation must win by this much, to cover what the estimates leave out.
_MARGIN = 1.05
# Past this slowdown for one draft a session, the gain is so thin that some sessions would draft
# and others not, and the others' wait for them would undo it.
_SATURATED_SLOWDOWN = 1.4


@dataclass(slots=True)
class Acceptance:
    """An exponentially weighted estimate of alpha, the chance that a drafted token is accepted."""

    decay: float
    alpha: float = 0.7
    evidence: float = 3

    def record(self, accepted: int, m: int) -> None:
        tested = min(accepted + 1, m)  # tokens after the first rejection are no evidence
        earlier = self.evidence * self.decay
        self.evidence = earlier + tested
        self.alpha = (self.alpha * earlier + min(accepted, m)) / self.evidence


def expected_tokens(alpha: float, m: int) -> float:
    return m + 1 if alpha >= 1 else (1 - alpha ** (m + 1)) / (1 - alpha)


def pass_s(cost: Cost, m: int) -> float:
    """One target pass, if every session there brings m drafted tokens."""
    arithmetic_us = cost.row_us * cost.sessions * (m + 1)
    return math.pow(cost.pass_us**_KNEE + arithmetic_us**_KNEE, 1 / _KNEE) / 1e6


def is_saturated(cost: Cost) -> bool:
    """Whether the batch is too full for any drafter to be worth trying."""
    return pass_s(cost, 1) > _SATURATED_SLOWDOWN * pass_s(cost, 0)


@dataclass(frozen=True, slots=True)
class RoundModel:
    alpha: float
    draft_s: float  # t_d
    verify_s: Callable[[int], float]  # t_v, for a proposal of m tokens

    def rate(self, m: int) -> float:
        """Tokens a second."""
        return expected_tokens(self.alpha, m) / max(m * self.draft_s + self.verify_s(m), 1e-9)

    def best_m(self, limit: int) -> int:
        return max(range(1, limit + 1), key=self.rate)

    def beats(self, plain_step_s: float, limit: int) -> bool:
        return self.rate(self.best_m(limit)) * plain_step_s > _MARGIN

    def confidence_floors(self, limit: int) -> list[float]:
        """After k tokens, another is worth its time if the chance that all k stand is at least
        the k-th of these. The list ends where no chance would be enough.
        """
        best = self.best_m(limit)
        rate, floors = self.rate(best), []
        for k in range(1, min(limit, 2 * best)):  # a model can be sure of itself and wrong
            extra_s = self.draft_s + self.verify_s(k + 1) - self.verify_s(k)
            if rate * extra_s >= self.alpha:
                break
            floors.append(rate * extra_s / self.alpha)
        return floors
