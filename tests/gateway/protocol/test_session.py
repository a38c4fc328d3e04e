"""Sections 6.3 to 6.8, as transitions of one session."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.rules.session import MAX_OUTPUT_TOKENS, Score, Session
from sdcp.protocol.stored.packing import decode_value
from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.messages import Action, Branch, Policy, Sampling
from tests.gateway.protocol.samples import (
    DRAFTER,
    OTHER_DRAFTER,
    SESSION,
    STOP,
    VOCAB,
    active_session,
    assignment,
    contract,
    play,
    proposal,
)


def test_a_stop_token_ends_an_accepted_block():
    verdict = play(active_session(), [5, STOP, 7, 8], accepted=4).verdict
    assert (verdict.emitted, verdict.accepted, verdict.action) == ([5, STOP], 2, Action.FINISH)


def test_a_stop_token_beats_the_length_limit():
    verdict = play(active_session(max_new=5), [10, 11, STOP, 20, 21], 5, additional=22).verdict
    assert (verdict.emitted, verdict.action) == ([10, 11, STOP], Action.FINISH)


def test_a_rejected_stop_token_stops_nothing():
    verdict = play(active_session(), [STOP], accepted=0, additional=9).verdict
    assert (verdict.emitted, verdict.action) == ([9], Action.CONTINUE)


@pytest.mark.parametrize("max_new", range(1, 13))
def test_output_ends_exactly_at_max_new(max_new):
    session = active_session(max_new=max_new)
    while not session.closed:
        play(session, [5, 6, 7, 8], accepted=4)
    assert len(session.output) == max_new


def test_max_new_of_zero_opens_finished():
    session = Session(SESSION, 1, Opening(contract=contract(max_new=0), prompt=[1]))
    assert session.output_from(1).finish == Action.FINISH


def test_finish_beats_escalation():
    session = active_session(low_rounds=1, max_new=1)
    assert play(session, [5], accepted=0).verdict.action == Action.FINISH


@pytest.mark.parametrize(
    ("problem", "terms", "branches"),
    [
        (problems.Limit, {"m_max": 3}, [(0, 1), (1, 1)]),
        (problems.BadProposal, {}, [(2, 1)]),
        (problems.BadProposal, {}, [(0, VOCAB)]),
        (problems.BadProposal, {"rule": 2}, [(0, 1)]),
    ],
)
def test_branches_are_checked_as_tokens_are(problem, terms, branches):
    session = active_session(**terms)
    tree = [Branch(place=place, token=token) for place, token in branches]
    with pytest.raises(problem):
        session.admit(proposal(session, [5, 6], branches=tree, q_rows="there"), DRAFTER, VOCAB)


def test_a_branch_that_wins_is_logged_as_an_accepted_token():
    session = active_session()
    tree = proposal(session, [5, 6, 7], branches=[Branch(place=1, token=8)])
    record = session.judge(tree, Score(2, 9, branch_token=8), load=0)
    assert (record.verdict.emitted, record.verdict.accepted, record.m) == ([5, 8, 9], 2, 3)


def test_checks_come_in_order():
    """Each proposal is wrong in its own way and in every later one."""
    session = active_session(rule=2, m_max=2)
    faults = [
        (problems.NotAssigned, {"drafter": OTHER_DRAFTER}),
        (problems.StaleEpoch, {"epoch": 2}),
        (problems.StaleBase, {"base_digest": bytes(32)}),
        (problems.StaleBase, {"base": 1}),
        (problems.StaleBase, {"round": 2}),
        (problems.Limit, {"tokens": [VOCAB] * 3}),
        (problems.BadProposal, {"tokens": [VOCAB], "q_rows": "somewhere"}),
        (problems.BadProposal, {"q_rows": None}),
    ]
    for first, (problem, _) in enumerate(faults):
        changes = {k: v for _, fault in reversed(faults[first:]) for k, v in fault.items()}
        message = proposal(session, **{"tokens": [5]} | changes)
        with pytest.raises(problem):
            session.admit(message, message.drafter, VOCAB)


def test_a_drafter_cannot_speak_for_another():
    session = active_session()
    with pytest.raises(problems.NotAssigned):
        session.admit(proposal(session, [5], OTHER_DRAFTER), DRAFTER, VOCAB)


@pytest.mark.parametrize(
    "terms",
    [{}, {"max_new": 1}, {"fallback": [2]}, {"fallback": [3], "self_load": 100}],
    ids=["fail", "finish", "switch", "self-decode"],
)
def test_the_last_verdict_replays_whatever_followed_it(terms):
    session = active_session(low_rounds=1, **terms)
    retry = proposal(session, [5])
    verdict = play(session, [5], accepted=0).verdict
    if session.phase == Action.SELF_DECODE:
        session.apply(session.self_decoded(Score(0, 7), load=0))
    assert session.admit(retry, DRAFTER, VOCAB) == verdict
    with pytest.raises(problems.SessionClosed if session.closed else problems.NotAssigned):
        session.admit(proposal(session, [5]), DRAFTER, VOCAB)


def test_a_used_round_is_a_stale_base_to_another_drafter():
    session = active_session()
    late = proposal(session, [5], OTHER_DRAFTER)
    play(session, [5], accepted=1)
    session.assign(assignment(session, OTHER_DRAFTER))
    with pytest.raises(problems.StaleBase) as stale:
        session.admit(late, OTHER_DRAFTER, VOCAB)
    assert stale.value.state.committed == 2


def test_an_assignment_that_arrives_late_is_ignored():
    session = active_session()
    session.assign(assignment(session, OTHER_DRAFTER, assign_seq=2, m_init=3))
    session.assign(assignment(session, DRAFTER, assign_seq=1))
    assert (session.drafter, session.m_cap) == (OTHER_DRAFTER, 3)


def test_m_cap_halves_on_reduce_then_grows_by_one_and_falls_with_load():
    session = active_session(low_rounds=1, fallback=[Action.REDUCE])
    rounds = [(0, 0), (1, 0), (1, 0), (1, 90)]
    assert [play(session, [5], a, load=load).verdict.m_cap for a, load in rounds] == [4, 5, 6, 1]


def test_a_self_decoding_period_ends_with_a_switch_and_leaves_the_counters():
    session = active_session(self_load=50, self_max=3)
    play(session, [5], accepted=0)
    counters = session.counters
    for loads, phases in [([0, 0, 0], [3, 3, 2]), ([0, 51], [3, 2])]:
        session.begin_self_decoding(load=50)
        for load, phase in zip(loads, phases, strict=True):
            session.apply(session.self_decoded(Score(0, 7), load))
            assert session.phase == phase
    assert (session.round, session.counters) == (6, counters)
    with pytest.raises(problems.Conflict):
        session.begin_self_decoding(load=51)


def test_a_policy_applies_from_its_round_and_never_to_the_past():
    session, narrow = active_session(), Sampling(top_k=1)
    policy = Policy(session=SESSION, from_round=3, sampling=narrow)
    session.apply(session.change_policy(policy))
    assert [play(session, [5], 1).verdict.sampling for _ in range(3)] == [None, narrow, narrow]
    assert (session.sampling(2), session.sampling(3)) == (Sampling(), narrow)
    assert session.change_policy(policy) is None, "a retry is harmless"
    with pytest.raises(problems.StaleBase):
        session.change_policy(Policy(session=SESSION, from_round=3, sampling=Sampling()))


def test_output_is_final_only_when_it_reaches_the_last_token():
    session = active_session(max_new=MAX_OUTPUT_TOKENS + 1)
    while not session.closed:
        play(session, [5] * 8, accepted=8)
    first, rest = session.output_from(0), session.output_from(MAX_OUTPUT_TOKENS + 1)
    assert (first.start, len(first.tokens), first.final) == (1, MAX_OUTPUT_TOKENS, False)
    assert (len(rest.tokens), rest.final, rest.finish) == (1, True, Action.FINISH)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 100)), max_size=30))
def test_a_successor_rebuilds_the_session_from_its_records(steps):
    session = active_session(low_rounds=2, fallback=[1, 3, 2, 3, 1], self_load=60, self_max=3)
    records = []
    for accepted, load in steps:
        if session.phase == Action.SWITCH:
            session.assign(assignment(session))
        if session.phase == Action.SELF_DECODE:
            records.append(session.self_decoded(Score(0, 7), load))
            session.apply(records[-1])
        elif not session.closed:
            records.append(play(session, [5], int(accepted), load=load))
    stored = [decode_value(codec.encode(record)) for record in records]
    successor = Session(SESSION, 1, session.opening, stored)
    assert successor.output_from(1) == session.output_from(1)
    assert (successor.counters, successor.m_cap) == (session.counters, session.m_cap)
    assert successor.self_decoded(Score(0, 7), 0) == session.self_decoded(Score(0, 7), 0)
    assert not list(find_faults(SESSION, Fence(epoch=1, owner="x"), session.opening, stored))


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"emitted": [6, 9]}, "digest chain"), ({"round": 3}, "round"), ({"epoch": 1}, "fenced")],
)
def test_the_audit_finds_a_changed_record(change, fault):
    session = active_session()
    session.epoch = 2
    first, second = play(session, [5], 1), play(session, [5], 1)
    forged = second.model_copy(update={"verdict": second.verdict.model_copy(update=change)})
    (found,) = find_faults(SESSION, Fence(epoch=2, owner="x"), session.opening, [first, forged])
    assert found.startswith("record 2")
    assert fault in found
