"""Section 6.2, and the costs that we add to it."""

import pytest

from sdcp.protocol.wire.messages import Cost
from sdcp.speculation.draft_length import (
    Acceptance,
    RoundModel,
    expected_tokens,
    is_saturated,
    pass_s,
)


def cost(sessions):
    """Seven rows hide under one read of the weights."""
    return Cost(pass_us=63_000, row_us=9_000, sessions=sessions)


def round_model(alpha, sessions):
    return RoundModel(alpha, 0.004, lambda m: 0.004 + pass_s(cost(sessions), m))


def test_expected_tokens_a_round():
    assert expected_tokens(0.5, 2) == 1.75
    assert expected_tokens(1, 4) == 5


def test_m_grows_with_acceptance_and_shrinks_with_the_cost_of_drafting():
    best = [RoundModel(alpha, 0.005, lambda _: 0.05).best_m(16) for alpha in (0.1, 0.7, 0.9, 1)]
    assert best == [1, 4, 10, 16]
    assert RoundModel(0.7, 0.05, lambda _: 0.05).best_m(16) == 1


def test_branches_get_dearer_past_the_spare_rows_and_never_pay_in_a_full_pass():
    floors = round_model(0.8, 1).branch_floors(2, 6, 16)
    assert floors == sorted(floors)
    assert floors[0] < 0.05 < 0.25 < floors[-1]
    assert min(round_model(0.8, 8).branch_floors(1, 6, 16)) > 0.5


def test_m_shrinks_as_sessions_fill_the_pass():
    assert [round_model(0.8, sessions).best_m(16) for sessions in (1, 2, 4)] == [5, 3, 1]


@pytest.mark.parametrize(
    ("alpha", "sessions", "pays"),
    [(0.8, 1, True), (0.8, 4, True), (0.1, 1, False), (0.8, 8, False)],
)
def test_whether_drafting_pays(alpha, sessions, pays):
    assert round_model(alpha, sessions).beats(pass_s(cost(sessions), 0), 16) is pays


def test_saturation_needs_no_drafter_to_tell():
    assert [is_saturated(cost(sessions)) for sessions in (1, 4, 8, 32)] == [
        False,
        False,
        True,
        True,
    ]


def test_a_longer_draft_needs_more_confidence():
    floors = round_model(0.8, 1).confidence_floors(16)
    assert floors == sorted(floors)
    assert floors[0] < 0.3 < 0.6 < floors[-1] < 1
    assert round_model(0.8, 8).confidence_floors(16) == []


def test_tokens_after_a_rejection_are_no_evidence():
    acceptance = Acceptance(decay=0.9)
    for _ in range(100):
        acceptance.record(accepted=3, m=16)
    assert acceptance.alpha == pytest.approx(0.75)
