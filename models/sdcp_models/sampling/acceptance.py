"""The acceptance rules of section 6.4 of the spec, and our own.

A rule judges each row as if all before it had been accepted, so that rows of many sessions are
judged at once. It returns whether the row's `draft` token stands, and the token that the row
emits. The row after a proposal's last token has the draft NO_DRAFT, which never stands. As in the
spec, p is the target's distribution and q the drafter's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sdcp_models.sampling import profiles
from sdcp_models.sampling.noise import perturbed

NO_DRAFT = -1


class Proposed(NamedTuple):
    """The drafter's distributions, as far as rule 2 needs them."""

    places: Tensor
    """The flat index of each of `probs`: its row times the vocabulary's size, plus its token."""
    probs: Tensor
    of_draft: Tensor
    """Each row's probability of its draft token."""


def greedy(best: Tensor, draft: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rule 1. `best` is each row's most probable token."""
    return best == draft, best


def speculative_sampling(
    p: Tensor, q: Proposed, draft: Tensor, accept_draws: Tensor, token_draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply rule 2. A row without a draft has an empty q, and so p for its residual."""
    of_draft = p.gather(1, draft.clamp(min=0)[:, None])[:, 0]
    stands = (draft != NO_DRAFT) & accepts(of_draft, q.of_draft, accept_draws)
    return stands, draft.where(stands, profiles.pick(residual(p, q), token_draws))


def shared_noise(p: Tensor, draft: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rule 65280. The draft decides only how many of the target's picks one pass yields."""
    if kernels := profiles.kernels_for(p):
        picked = kernels.pick_with_noise(p, keys)
        return picked == draft, picked
    ids = torch.arange(p.shape[1])
    if not (possible := p.amax(0) > 0).all() and possible.any():
        # The noise is costly to compute, and top-k or top-p leaves few tokens that need it.
        ids = ids[possible]
        p = p.index_select(1, ids)
    best = ids[perturbed(p, ids, keys).max(1).indices]
    return best == draft, best


def accepts(p_token: Tensor, q_token: Tensor, draws: Tensor) -> Tensor:
    return draws < (p_token / q_token).clamp(max=1)


def residual(p: Tensor, q: Proposed) -> Tensor:
    """Return max(0, p - q) for each row, or p itself where rounding leaves nothing."""
    excess = p.flatten().index_add(0, q.places, q.probs.to(p.dtype), alpha=-1)
    excess = excess.view_as(p).clamp_(min=0)
    return excess.where(excess.sum(1, keepdim=True) > 0, p)
