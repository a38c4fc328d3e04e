"""The limits on one message or object."""

from itertools import product

import cbor2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcp.protocol.rules.session import check_prompt
from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.digests import unpack_tokens
from sdcp.protocol.wire.limits import MAX_CONTRACT_ENTRIES, MAX_ITEMS, MAX_TOKENS
from sdcp.protocol.wire.messages import M_LIMIT, Sampling, SessionOpen
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.commit_log import CommitLogs
from tests.gateway.protocol import samples
from tests.gateway.protocol.test_codec import OPEN

LEAVES = st.integers(-(2**64), 2**64 - 1) | st.floats() | st.none() | st.text() | st.binary()


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(LEAVES, max_size=9), st.integers(0, 70_000))
def test_items_are_counted_exactly(leaves, long_bytes):
    def message(items):
        return cbor2.dumps({"x": [*leaves, bytes(long_bytes), *[[]] * (items - len(leaves) - 4)]})

    assert codec.decode_small(Sampling, message(MAX_ITEMS)) == Sampling()
    with pytest.raises(problems.TooLarge, match=f"over {MAX_ITEMS}"):
        codec.decode_small(Sampling, message(MAX_ITEMS + 1))


def test_keys_that_share_a_hash_never_reach_the_decoder():
    keys = [cbor2.dumps(key) + b"\0" for key in product([-1, -2], repeat=12)]
    with pytest.raises(problems.BadProposal, match="CBOR items"):
        QRows.from_sparse(b"\xbf" + b"".join(keys) + b"\xff")


def test_a_long_list_of_wrong_tokens_makes_one_fault():
    with pytest.raises(problems.Malformed) as refusal:
        codec.decode(SessionOpen, cbor2.dumps(OPEN | {"prompt": [None] * 10_000}))
    assert refusal.value.__cause__.error_count() == 2  # as a list, and as a URI


@pytest.mark.parametrize(("name", "entry"), [("stop", 1), ("drafters", bytes(32)), ("fallback", 1)])
def test_a_contracts_lists(name, entry):
    most = MAX_CONTRACT_ENTRIES[name]
    check_prompt(samples.contract(**{name: [entry] * most}), [1], 10)
    too_long = samples.contract(**{name: [entry] * (most + 1)})
    with pytest.raises(problems.BadContract, match=f"{name} has over {most}"):
        check_prompt(too_long, [1], 10)
    stored = codec.encode(Opening(contract=too_long, prompt=[1]))
    assert codec.decode(Opening, stored).contract == too_long, "an older log must still open"


def test_objects_are_measured_before_they_are_unpacked():
    assert len(unpack_tokens(bytes(4 * MAX_TOKENS))) == MAX_TOKENS
    with pytest.raises(problems.TooLarge):
        unpack_tokens(bytes(4 * MAX_TOKENS + 4))
    with pytest.raises(problems.BadProposal, match="up to 64 rows"):
        QRows.from_dense(bytes(4 * (M_LIMIT + 1)), 1)
    with pytest.raises(problems.TooLarge, match="dense form"):
        QRows.from_sparse(QRows(2**25, [1], np.array([0]), np.array([1.0])).to_sparse())


def test_a_prompt_that_etcd_would_not_take():
    def create(tokens):
        opening = Opening(contract=samples.contract(), prompt=[100_000] * tokens)
        return CommitLogs(None, "c").creation(bytes(16), Fence(epoch=1, owner="v"), opening)

    assert create(2**18)
    with pytest.raises(problems.TooLarge):
        create(300_000)


@pytest.mark.parametrize("body", [b"[" * 10_000, b'{"detail": "%s"}' % (b"x" * 10**6)], ids=len)
def test_a_peers_monstrous_problem_is_known_by_its_status(body):
    problem = problems.parse_problem(404, body)
    assert (type(problem), str(problem)) == (problems.NotFound, "HTTP status 404")
