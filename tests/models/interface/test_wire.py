"""The two encodings of a batch, and the hashes in its requests."""

import hashlib
import json
import struct
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
from safetensors.numpy import load, save

from sdcp.adapters.triton import TritonModel
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface import as_arrays, as_json, hashes, wire
from sdcp_models.interface.messages import (
    AdoptReply,
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    ExtendRequest,
    InfoReply,
    InfoRequest,
    Miss,
    PrepareRequest,
    ProcessorParams,
    Refusal,
    ReleaseRequest,
    SamplingParams,
    SaveReply,
    SaveRequest,
    SparseRows,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)
from sdcp_models.interface.tensors import BadBatch, Tensors
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PageAllocator

Q = SparseRows([2, 1], np.array([3, 9, 4], np.int32), np.array([0.25, 0.75, 1], np.float32))
ENGINE = InfoReply(bytes(32), bytes(32), 10, 64, 16, 1, "", 64, 0, 0, ("rule-1",), 240)
SAMPLED = {"rule": 2, "accept_draws": [0.1, 0.2], "token_draws": [0, 0.5, 1 - 2**-53], "q": Q}
PROCESSED = {"processors": "name", "prompt_tokens": 0}
PASS = [
    (ExtendRequest("é", 3, "ab", [1, 2], ""), Done(reused=1)),
    (VerifyRequest("a", 0, "", [1], draft=[3, 4], **SAMPLED), Miss()),
    (ReleaseRequest("b"), Done()),
    (
        VerifyRequest(
            "c", 0, "", [1], "s", draft=[], rule=65280, noise_keys=[2**64 - 1], logprobs=0
        ),
        VerifyReply(0, 7, [7], [-0.5]),
    ),
    (
        DraftRequest("d", 0, "", [1], m=2, sampling=SamplingParams(0.7, 5, 0.9), draws=[0.1, 0.2]),
        DraftReply([3, 4], [0.5, 1.0], Q, reused=16),
    ),
    (DraftRequest("e", 0, "", [1], m=1, stop=[2**64 - 1], hint=[5]), DraftReply([1], [0.1])),
    (DraftRequest("f", 0, "", [1], m=1, confidence_floors=[0.3]), Refusal("No.")),
    (DraftRequest("h", 0, "", [1], m=2, **PROCESSED), DraftReply([1, 2], [1, 1], forced=[0])),
    (VerifyRequest("i", 0, "", [1], draft=[], rule=0, **PROCESSED), Unprepared()),
]
OTHERS = [
    (InfoRequest(), ENGINE),
    (AdoptRequest("g", 0, "", [1], kv=b"page"), AdoptReply(16, 0)),
    (SaveRequest("0" * 64), SaveReply(b"page")),
    (PrepareRequest("name", ProcessorParams(0.1, bias=[(3, -0.5)], grammar="é")), Unprepared()),
]


def assert_same(first, second):
    assert list(map(type, first)) == list(map(type, second))
    for one, other in zip(first, second, strict=True):
        if hasattr(one, "kv"):
            one.kv = bytes(one.kv)
        np.testing.assert_equal(asdict(one), asdict(other))


@pytest.mark.parametrize(
    ("batch", "encode", "arrays"),
    [
        (PASS, wire.encode_requests, True),
        *(([pair], wire.encode_requests, True) for pair in PASS),
        (PASS, as_json.encode_requests, False),
        (PASS + OTHERS, wire.encode_requests, False),
    ],
)
def test_a_batch_arrives_as_it_was_sent(batch, encode, arrays):
    requests, replies = map(list, zip(*batch, strict=True))
    sent = encode(requests)
    returned = wire.encode_replies(replies, sent)
    assert as_arrays.matches(sent) == as_arrays.matches(returned) == arrays
    assert_same(wire.decode_requests(sent), requests)
    assert_same(wire.decode_replies(returned, requests), replies)


@pytest.mark.parametrize(
    ("name", "values", "complaint"),
    [
        ("verify.min_p", np.ones(2), "does not know the array verify.min_p"),
        ("kinds", np.array([99], "u1"), "malformed"),
        ("verify.tokens.lengths", np.array([1, 2, 1], "<i4"), "not as long as"),
        ("verify.keep", np.zeros(1, "<u8"), "malformed"),
        ("verify.q", np.array([2, 2], "<u4"), "entries"),
        ("verify.q.ids", np.ones(3), "malformed"),
    ],
)
def test_arrays_that_are_unknown_or_do_not_add_up_are_refused(name, values, complaint):
    body = wire.encode_requests([request for request, _ in PASS]).body
    with pytest.raises(BadBatch, match=complaint):
        wire.decode_requests(Tensors(body[:16] + save(load(body[16:]) | {name: values})))


def test_a_bad_value_in_the_arrays_fails_its_request_alone():
    requests = [ExtendRequest("a", 0, "", []), ExtendRequest("b", 0, "", [1])]
    bad, good = wire.decode_requests(wire.encode_requests(requests))
    assert ("extend.tokens" in bad.error, good) == (True, requests[1])


def test_an_engine_hashes_each_token_of_a_prefix_once(monkeypatch):
    hashed, pack = [], hashes._packed
    monkeypatch.setattr(hashes, "_packed", lambda tokens: hashed.extend(tokens) or pack(tokens))
    cache = KvCache(PageAllocator(100))
    table = cache.open("s", None, now_s=0)
    for keep in range(1, 500):
        table.tokens += [keep, -1, -1]  # a token, and a draft that will be rejected
        prefix = hashlib.sha256(struct.pack(f"<{keep}i", *range(1, keep + 1))).hexdigest()
        assert cache.holds(ExtendRequest("s", keep, prefix, [1]))
        cache.roll_back(table, keep)
    assert hashed == list(range(1, 500))


def test_a_bad_size_in_json_fails_its_request_alone():
    adopt = {"op": "adopt", "session": "s", "keep": 0, "prefix": "", "tokens": [1]}
    body = json.dumps([adopt | {"kv_bytes": size} for size in (-1, 4, "4")]).encode()
    first, good, last = wire.decode_requests(Tensors(body, kv=b"page"))
    assert (type(first), good.kv, type(last)) == (Refusal, b"page", Refusal)


async def test_a_gateway_refuses_a_repository_of_release_0_2_0_and_says_why(caplog, monkeypatch):
    [info] = json.loads(as_json.encode_replies([ENGINE]).body)
    del info["configuration"], info["arithmetic"]
    response = SimpleNamespace(
        outputs=[SimpleNamespace(name="results")], raw_output_contents=[json.dumps([info]).encode()]
    )
    monkeypatch.setattr("sdcp.adapters.triton.Renewed", lambda *_: None)
    model = TritonModel("unused", "target", None, timeout_s=1)
    model._channel = AsyncMock(get=lambda: SimpleNamespace(infer=AsyncMock(return_value=response)))
    for _ in range(2):
        with pytest.raises(NoAnswer, match=r"older release .* `sdcp repo build`"):
            await model.run([InfoRequest()])
    assert caplog.text.count("build it again") == 1
