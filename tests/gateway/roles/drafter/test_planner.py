from types import SimpleNamespace

import pytest

from sdcp.roles.drafter.planner import choose_branches, choose_source
from sdcp.roles.drafter.sources.draft_model import draft_from
from sdcp.roles.drafter.sources.source import Offer, Plan
from sdcp.speculation.draft_length import RoundModel
from sdcp_models.interface.messages import DraftReply

WITH_MODEL = Plan("model", RoundModel(0.7, 0.005, lambda _: 0.05), 2, [], None, None)
GOOD, POOR, DEAR = Offer([1, 1], 0.9), Offer([2, 2, 2], 0.1), Offer([3], 0.9, cost_s=1)
HINT, OTHER_HINT = Offer([4], 0.99, is_hint=True), Offer([5], 0.99, is_hint=True)


@pytest.mark.parametrize(
    ("offers", "winner", "expected"),
    [
        ([None], None, []),
        ([HINT, None, GOOD], 2, [1, 1]),
        ([HINT, POOR, GOOD], None, [2, 2]),
        ([DEAR], None, [3]),
        ([None, HINT, OTHER_HINT], None, [4]),
    ],
)
def test_the_first_real_offer_competes_with_the_model_or_becomes_its_hint(offers, winner, expected):
    sources = [SimpleNamespace(offer=lambda _, offer=offer: offer) for offer in offers]
    plan = choose_source(WITH_MODEL, sources)
    source, alpha = (sources[winner], offers[winner].confidence) if winner else ("model", 0.7)
    assert (plan.source, plan.estimate.alpha, plan.expected) == (source, alpha, expected)


def test_forced_tokens_cost_nothing():
    chain = draft_from(DraftReply([1, 2, 3], [0.5, 1, 0.8], forced=[1]), 0.004, 0.7).chain
    assert [(c.confidence, c.cost_s, c.is_forced) for c in chain] == [
        (0.5, 0.004, False),
        (1, 0, True),
        (0.8, 0.004, False),
    ]


def test_the_likeliest_runners_up_become_branches_while_they_reach_their_floors():
    reply = DraftReply([1, 2], [0.5, 0.5], runners_up=[*range(10, 16)])
    reply.runner_up_confidences = [0.3, 0.1, 0.01, 0.4, 0.05, 0]
    branches = choose_branches(draft_from(reply, 0.004, 0.7), [0.05, 0.1, 0.15, 0.15])
    assert [(branch.place, branch.token) for branch in branches] == [(0, 10), (1, 13)]
