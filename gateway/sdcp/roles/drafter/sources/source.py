"""The interface of every source of drafts. Each session has its own instances.

Before each round a source makes an `Offer`, which takes no model step and says how likely its
tokens are to be accepted and what each will cost. The `Planner` picks one offer, and its source
then makes the `Draft`. A draft consists of `Candidate`s, single tokens that each have a place, a
confidence and a cost, so that candidates from different sources can be compared.

To add a source, subclass `Source` in a file of this folder and list it in `Progress`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from sdcp.protocol.wire.messages import Cost, Sampling, Verdict
from sdcp.speculation.draft_length import RoundModel
from sdcp_models.interface.messages import SparseRows


class Offer(NamedTuple):
    tokens: list[int]
    """The tokens that the source already knows. A source that must compute them gives none."""
    confidence: float
    """The chance that a token is accepted if all before it are, which is the spec's alpha."""
    cost_s: float = 0
    """The seconds that the source needs to draft one token."""
    is_hint: bool = False
    """Whether the offer is too weak to propose, and only saves the draft model some passes."""


class Candidate(NamedTuple):
    """A token for one place of a draft, with its chance of acceptance and its drafting time."""

    place: int
    token: int
    confidence: float
    cost_s: float = 0
    is_forced: bool = False
    """The grammar allows no other token at this place."""


class Draft(NamedTuple):
    chain: Sequence[Candidate]
    branches: Sequence[Candidate] = ()
    """Other tokens for places of the chain, which make the draft a tree."""
    q: SparseRows | None = None
    """The distributions from which the chain was sampled, under rule 2."""

    @property
    def tokens(self) -> list[int]:
        return [candidate.token for candidate in self.chain]


class Plan(NamedTuple):
    source: "Source"
    estimate: RoundModel
    limit: int
    """The most tokens that the chain may have."""
    expected: list[int]
    """The tokens that the source offered. For the draft model, they are another source's guess."""
    cost: Cost | None
    sampling: Sampling


class Source(ABC):
    @abstractmethod
    def offer(self, cost: Cost | None) -> Offer | None:
        """Say what the source has for the next round, given the cost of the verifier's pass."""

    async def draft(self, plan: Plan) -> Draft:
        """Draft as many offered tokens as pay. A source that runs a model overrides this."""
        estimate = plan.estimate
        chain = enumerate(plan.expected[: estimate.best_m(plan.limit)])
        return Draft([Candidate(*link, estimate.alpha, estimate.draft_s) for link in chain])

    def extend(self, committed: Sequence[int]) -> None:  # noqa: B027
        """Follow the tokens that the verifier has committed, whichever source drafted them."""

    def record(self, draft: Draft, verdict: Verdict) -> None:  # noqa: B027
        """Learn from the verdict on one of this source's drafts."""

    def close(self) -> None:  # noqa: B027
        """Release the source's state once the session has left this drafter."""


def match_confidence(length: int) -> float:
    """Estimate the chance that two texts which agree in `length` tokens also agree in the next."""
    return length / (length + 2)
