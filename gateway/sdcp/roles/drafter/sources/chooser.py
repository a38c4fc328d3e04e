"""Chooses the source of a round's draft, and the candidates that become branches of its tree.

The sources are asked in their order of precedence. The first offer that is more than a hint
competes with the draft model's, and the one that yields more tokens a second wins. If the draft
model wins, it gets the loser's tokens as its hint, or else the first hint that was offered.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from sdcp.roles.drafter.sources.source import Candidate, Draft, Plan, Source

# A token that takes no model step is still charged this share of a round, so that a source that
# keeps failing gets short drafts even where the verifier's rows seem to cost nothing.
_KNOWN_TOKEN_SHARE = 0.002


def choose_source(with_model: Plan, others: Iterable[Source]) -> Plan:
    """Return another source's plan if it is faster, or else the draft model's plan with a hint."""
    estimate, limit, hint = with_model.estimate, with_model.limit, list[int]()
    for source in others:
        if not (offer := source.offer(with_model.cost)):
            continue
        if offer.is_hint:
            hint = hint or offer.tokens
            continue
        token_s = offer.cost_s or _KNOWN_TOKEN_SHARE * estimate.verify_s(1)
        rival = replace(estimate, alpha=offer.confidence, draft_s=token_s)
        if rival.best_rate(limit) > estimate.best_rate(limit):
            return with_model._replace(source=source, offer=offer, estimate=rival)
        hint = offer.tokens or hint
        break
    return with_model._replace(hint=hint[:limit])


def choose_branches(draft: Draft, floors: Sequence[float]) -> list[Candidate]:
    """Keep the likeliest branches, for as long as the k-th's chance reaches the k-th floor.

    A branch wins if the chain is accepted up to its place, and the target then picks its token.
    """
    reach = list(accumulate((link.confidence for link in draft.chain), mul, initial=1.0))
    ranked = sorted(((reach[b.place] * b.confidence, b) for b in draft.branches), reverse=True)
    pairs = zip(ranked, floors, strict=False)
    return [branch for (chance, branch), floor in pairs if chance >= floor]
