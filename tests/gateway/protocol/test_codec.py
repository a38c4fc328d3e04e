"""Section 5: what is a message, and what is not."""

import json

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp.protocol.extensions.activity import Activity, Totals
from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.digests import contract_digest
from sdcp.protocol.wire.messages import Action, Event, Logprobs, Output, SessionOpen, Tally
from tests.gateway.protocol import samples

CONTRACT = cbor2.loads(codec.encode(samples.contract()))
OPEN = {"session": bytes(16), "epoch": 1, "contract": CONTRACT, "prompt": [1], "commit_log": "x"}


def decode_open(**changes):
    return codec.decode(SessionOpen, cbor2.dumps(OPEN | changes))


@settings(derandomize=True, deadline=None)
@given(
    st.integers(0, 2000) | st.integers(0, 2**64 - 1),
    st.lists(st.floats(width=16) | st.floats(), max_size=4),
    st.dictionaries(st.text(max_size=30), st.integers(0, 99), max_size=4),
)
def test_the_encoding_is_cbor2s_canonical_one(number, floats, counts):
    output = Output(
        session=bytes(16),
        epoch=number,
        start=1,
        tokens=[number] * 30,
        final=bool(number % 2),
        finish=Action.FINISH,
        tally=Tally(rounds=number, proposed=0, accepted=0),
        reason="naïve",
        origins=bytes(number % 2000),
        logprobs=[Logprobs(ids=[], values=floats)] * 2,
    )
    activity = Activity(boot_id=bytes(16), sessions=number, totals=Totals(), alone=counts)
    for message in (output, activity, decode_open()):
        dump = message.model_dump(exclude_none=True, by_alias=True)
        assert codec.encode(message) == cbor2.dumps(dump, canonical=True)


def test_unknown_keys_are_ignored_whatever_they_hold():
    extra = {"later": cbor2.CBORTag(35, "(a+)+"), 7: None}
    assert codec.decode(SessionOpen, cbor2.dumps(OPEN | extra)) == decode_open()


def test_the_digest_ignores_key_order_but_not_a_spelled_out_default():
    backwards = decode_open(contract=dict(reversed(CONTRACT.items()))).contract
    explicit = decode_open(contract=CONTRACT | {"low_ratio": 0}).contract
    assert contract_digest(backwards) == contract_digest(samples.contract())
    assert contract_digest(explicit) != contract_digest(samples.contract())


@pytest.mark.parametrize(
    "terms",
    [
        {"colour": 1},
        {"sampling": {"min_p": 1}},
        {"sampling": {"top_p_milli": 1001}},
        {"m_max": 0},
        {"m_max": 65},
        {"low_rounds": 0},
        {"fallback": []},
        {"fallback": [Action.FINISH]},
        {"fallback": [6]},
        {"drafters": []},
        {"target": b"short"},
    ],
)
def test_a_contract_outside_the_cddl_is_a_bad_contract(terms):
    with pytest.raises(problems.BadContract):
        decode_open(contract=CONTRACT | terms)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        cbor2.dumps([OPEN]),
        cbor2.dumps(OPEN) + b"\0",
        cbor2.dumps(OPEN)[:-1],
        b"\xa6" + cbor2.dumps(OPEN)[1:] + cbor2.dumps("epoch") + b"\x02",
        cbor2.dumps(OPEN | {"epoch": True}),
        cbor2.dumps(OPEN | {"epoch": 1.0}),
        cbor2.dumps(OPEN | {"epoch": -1}),
        cbor2.dumps(OPEN | {"epoch": cbor2.CBORTag(2, b"\x01")}),
        cbor2.dumps(OPEN | {"prompt": [-1]}),
        cbor2.dumps(OPEN | {"session": "0123456789abcdef"}),
        cbor2.dumps(OPEN | {"resume": None}),
        cbor2.dumps(OPEN | {"contract": CONTRACT | {"m_max": True}}),
        cbor2.dumps(OPEN | {"contract": CONTRACT | {"low_ratio": None}}),
        b"\x81" * 10_000 + b"\0",
        b"\x9b" + b"\x7f" * 8,
    ],
    ids=lambda _: None,
)
def test_malformed_bodies(body):
    with pytest.raises(problems.Malformed):
        codec.decode(SessionOpen, body)


def test_an_unknown_action_means_fail():
    event = {"session": bytes(16), "epoch": 1, "kind": 77, "committed": 0, "digest": bytes(32)}
    assert codec.decode(Event, cbor2.dumps(event)).kind == Action.FAIL


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.integers(0, len(cbor2.dumps(OPEN))), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_message_is_refused_or_survives_a_round_trip(at, inserted, removed):
    body = cbor2.dumps(OPEN)
    try:
        message = codec.decode(SessionOpen, body[:at] + inserted + body[at + removed :])
    except (problems.Malformed, problems.BadContract):
        return
    assert codec.decode(SessionOpen, codec.encode(message)) == message


@pytest.mark.parametrize(
    ("kind", "suffix", "status"),
    [
        (problems.StaleEpoch, "sdcp-stale-epoch", 409),
        (problems.StaleBase, "sdcp-stale-base", 409),
        (problems.QUnavailable, "sdcp-q-unavailable", 409),
        (problems.BadContract, "sdcp-bad-contract", 422),
        (problems.Limit, "sdcp-limit", 422),
        (problems.SessionClosed, "sdcp-session-closed", 410),
        (problems.BadProposal, "sdcp-bad-proposal", 422),
        (problems.NotAssigned, "sdcp-not-assigned", 403),
    ],
)
def test_problem_types_of_table_2(kind, suffix, status):
    body = kind("why").to_json()
    assert json.loads(body)["type"].endswith(suffix)
    assert json.loads(body)["status"] == status
    assert type(problems.parse_problem(status, body)) is kind


def test_a_stale_base_carries_the_session_state():
    state = samples.active_session().state()
    assert problems.parse_problem(409, problems.StaleBase("", state).to_json()).state == state


@pytest.mark.parametrize(("status", "transient"), [(418, False), (502, True), (429, True)])
def test_an_unlisted_status_is_handled_by_class(status, transient):
    assert problems.parse_problem(status, b"<html>").transient is transient
