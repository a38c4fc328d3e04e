"""Section 6.2."""

import pytest

from sdcp.protocol.draft_length import Acceptance, best_m, expected_tokens


def test_expected_tokens_a_round():
    assert expected_tokens(0.5, 2) == 1.75
    assert expected_tokens(1, 4) == 5


def test_m_grows_with_acceptance_and_shrinks_with_the_cost_of_drafting():
    assert [best_m(alpha, 0.005, 0.05, 16) for alpha in (0.1, 0.7, 0.9, 1)] == [1, 4, 10, 16]
    assert best_m(0.7, 0.05, 0.05, 16) == 1


def test_tokens_after_a_rejection_are_no_evidence():
    acceptance = Acceptance()
    for _ in range(100):
        acceptance.record(accepted=3, m=16)
    assert acceptance.alpha == pytest.approx(0.75)
