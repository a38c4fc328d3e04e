"""The formulas for how many tokens to draft (section 6.2), and whether drafting pays at all."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sdcp.protocol.wire.messages import Cost

MEMORY_S = 30
"""How long a measurement counts. A bad one that stops all drafting would never be corrected."""
# A pass is memory-bound for a few rows and compute-bound for many. This exponent, which is fitted
# to measured passes, sets how sharp the turn between the two is.
_KNEE = 6
# Speculation must win by this much, to cover what the estimates leave out.
_MARGIN = 1.05
# A verifier is saturated if one drafted token for each session would slow its pass this much. The
# gain is then so small that only some sessions would draft, and slowing the rest would undo it.
_SATURATED_SLOWDOWN = 1.4
# Besides its row, a branch costs a copy of a KV page, in about the time of this many tokens.
_BRANCH_TOKENS = 0.03


@dataclass(slots=True)
class Acceptance:
    """An exponentially weighted estimate of alpha, the chance that a drafted token is accepted."""

    decay: float
    alpha: float = 0.7
    evidence: float = 3

    def record(self, accepted: int, m: int) -> None:
        tested = min(accepted + 1, m)  # Tokens after the first rejection were never tested.
        earlier = self.evidence * self.decay
        self.evidence = earlier + tested
        self.alpha = (self.alpha * earlier + min(accepted, m)) / self.evidence


def expected_tokens(alpha: float, m: int) -> float:
    return m + 1 if alpha >= 1 else (1 - alpha ** (m + 1)) / (1 - alpha)


def pass_s(cost: Cost, m: int) -> float:
    """Estimate a target pass in which every session at the verifier has m drafted tokens."""
    arithmetic_us = cost.row_us * cost.sessions * (m + 1)
    return math.pow(cost.pass_us**_KNEE + arithmetic_us**_KNEE, 1 / _KNEE) / 1e6


def alone_s(cost: Cost) -> float:
    """Estimate the time for a token without a drafter, which a drafter has to beat."""
    return cost.head_us / 1e6 if cost.head_us else pass_s(cost, 0)


def is_saturated(cost: Cost) -> bool:
    """Return whether the verifier's batch is too full for any drafter to be worth trying."""
    return pass_s(cost, 1) > _SATURATED_SLOWDOWN * pass_s(cost, 0)


@dataclass(frozen=True, slots=True)
class RoundModel:
    """The formula of section 6.2 for the tokens a second that a draft length yields."""

    alpha: float
    draft_s: float
    """The time to draft one token, which is the spec's t_d."""
    verify_s: Callable[[int], float]
    """The time to verify a proposal of m tokens, which is the spec's t_v."""

    def rate(self, m: int) -> float:
        return expected_tokens(self.alpha, m) / max(m * self.draft_s + self.verify_s(m), 1e-9)

    def best_m(self, limit: int) -> int:
        return max(range(1, limit + 1), key=self.rate)

    def best_rate(self, limit: int) -> float:
        return self.rate(self.best_m(limit))

    def beats(self, plain_step_s: float, limit: int) -> bool:
        return self.best_rate(limit) * plain_step_s > _MARGIN

    def confidence_floors(self, limit: int) -> list[float]:
        """Return the thresholds at which the draft model stops early.

        After k tokens, another is worth its time if the model's probability that all k will be
        accepted is at least the k-th threshold. The list ends where no probability is enough.
        """
        best = self.best_m(limit)
        rate, floors = self.rate(best), []
        # A draft stops at twice the best length, because a model can be confident and wrong.
        for k in range(1, min(limit, 2 * best)):
            extra_s = self.draft_s + self.verify_s(k + 1) - self.verify_s(k)
            if rate * extra_s >= self.alpha:
                break
            floors.append(rate * extra_s / self.alpha)
        return floors

    def branch_floors(self, m: int, count: int, limit: int) -> list[float]:
        """Return the chance of winning at which each of `count` branches repays its row.

        The branches are on a chain of m tokens, and one that wins adds one token.
        """
        rate = self.best_rate(limit)
        extra_s = (self.verify_s(rows + 1) - self.verify_s(rows) for rows in range(m, m + count))
        return [_BRANCH_TOKENS + rate * seconds for seconds in extra_s]
