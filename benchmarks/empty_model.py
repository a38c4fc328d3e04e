"""A Triton model that computes nothing, and rejects every draft so that a round is one token."""

import json
import time

import numpy as np
import triton_python_backend_utils as triton

from sdcp_models.interface import as_arrays, as_json
from sdcp_models.interface.features import RULE_FEATURES
from sdcp_models.interface.messages import Done, InfoReply, VerifyReply
from sdcp_models.interface.tensors import Tensors

EMPTY = InfoReply(
    model=bytes(32),
    tokenizer=bytes(32),
    vocab=1000,
    context=10**6,
    pool_tokens=10**9,
    pages_used=0,
    pages_spare=0,
    page_tokens=16,
    page_bytes=1,
    kv_format="",
    features=RULE_FEATURES,
    batch_tokens=240,
    array_formats=(as_arrays.VERSION,),
)
(INFO,) = json.loads(as_json.encode_replies([EMPTY]).body)
RESULTS = {"info": INFO, "verify": {"accepted": 0, "token": 1}}
PASS_S = 0


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self._answer, requests))

    def _answer(self, request):
        sent = Tensors(triton.get_input_tensor_by_name(request, "calls").as_numpy().tobytes())
        if as_arrays.matches(sent):
            verifies = [call.op == "verify" for call in as_arrays.decode_requests(sent)]
            if PASS_S and any(verifies):
                time.sleep(PASS_S)
            body = as_arrays.encode([VerifyReply(0, 1) if v else Done() for v in verifies]).body
        else:  # A gateway sends JSON for a batch that holds more than passes.
            results = [RESULTS.get(call["op"], {}) for call in json.loads(sent.body)]
            body = json.dumps(results).encode()
        output = triton.Tensor("results", np.frombuffer(body, np.uint8)[None])
        return triton.InferenceResponse([output])
