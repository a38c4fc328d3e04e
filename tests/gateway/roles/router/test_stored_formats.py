"""What version 1 wrote to etcd must always open. Never regenerate stored_v1.json."""

import json
from pathlib import Path

import cbor2
import pytest

from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.packing import decode_value
from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.stored.routing import Placement, StoredStatus
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Malformed
from tests.gateway.protocol.samples import SESSION

STORED = json.loads(Path(__file__).with_name("stored_v1.json").read_bytes())


def read(kind, name):
    return codec.decode(kind, bytes.fromhex(STORED[name]))


def test_a_version_1_log_replays():
    fence, opening = read(Fence, "fence"), read(Opening, "opening")
    records = [decode_value(bytes.fromhex(record)) for record in STORED["records"]]
    assert not list(find_faults(SESSION, fence, opening, records))
    session = Session(SESSION, fence.epoch, opening, records)
    assert (session.output, session.failure_reason) == ([5, 9, 7], "cancelled")
    assert (session.sampling(1).seed, session.sampling(2).top_k) == (7, 1)


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("No token can come next: the grammar is too complex to follow (...).", "no_token_left"),
        ("the target model failed: The model's logits are NaN or infinite.", None),
    ],
)
def test_a_failure_that_was_stored_without_a_code_still_says_whose_fault_it_was(reason, code):
    stored = cbor2.dumps({"v": 1, "kind": "failure", "epoch": 1, "reason": reason})
    session = Session(SESSION, 1, read(Opening, "opening"), [decode_value(stored)])
    assert session.output_from(1).code == code


def test_version_1_routing_records_open():
    assert read(Placement, "placement").fence == read(Fence, "fence")
    assert read(StoredStatus, "status").status.capacity == 64


def test_a_fence_encodes_to_the_bytes_that_guards_compare():
    assert codec.encode(read(Fence, "fence")).hex() == STORED["fence"]


def test_a_later_version_is_refused_rather_than_misread():
    record = cbor2.loads(bytes.fromhex(STORED["records"][0]))
    with pytest.raises(Malformed, match="v: "):
        decode_value(cbor2.dumps(record | {"v": 2}))
