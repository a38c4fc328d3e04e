"""The acceptance rules of section 6.4, and our own. p is the target and q the drafter.

Each rule returns the number of accepted tokens and the additional token.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sdcp_models.noise import noisy_pick
from sdcp_models.sampling import Distribution, Logits


def greedy(logits: Logits, draft: Sequence[int]) -> tuple[int, int]:
    """Rule 1, over M + 1 rows of logits."""
    best = logits.argmax(axis=1).tolist()
    accepted = next((i for i, token in enumerate(draft) if token != best[i]), len(draft))
    return accepted, best[accepted]


def speculative_sampling(
    p: Callable[[int], Distribution],
    q: Sequence[Distribution],
    draft: Sequence[int],
    accept_draws: Sequence[float],
    token_draws: Sequence[float],
) -> tuple[int, int]:
    """Rule 2. `p` is a function of the position, so rows after a rejection cost nothing."""
    for i, token in enumerate(draft):
        target = p(i)
        if not accepts(target.probability(token), q[i].probability(token), accept_draws[i]):
            return i, residual(target, q[i]).pick(token_draws[i])
    return len(draft), p(len(draft)).pick(token_draws[len(draft)])


def shared_noise(
    p: Callable[[int], Distribution], draft: Sequence[int], keys: Sequence[int]
) -> tuple[int, int]:
    """Rule 65280. The draft decides only how many of the target's own picks one pass yields."""
    for i, token in enumerate(draft):
        if (picked := noisy_pick(p(i), keys[i])) != token:
            return i, picked
    return len(draft), noisy_pick(p(len(draft)), keys[len(draft)])


def accepts(p_token: float, q_token: float, draw: float) -> bool:
    return draw < min(1.0, p_token / q_token)


def residual(p: Distribution, q: Distribution) -> Distribution:
    """max(0, p - q), normalised; p itself where rounding leaves nothing."""
    index = np.searchsorted(p.ids, q.ids).clip(max=len(p.ids) - 1)
    shared = p.ids[index] == q.ids
    excess = p.probs.copy()
    excess[index[shared]] = np.maximum(excess[index[shared]] - q.probs[shared], 0)
    total = excess.sum()
    return Distribution(p.ids, excess / total) if total > 0 else p
