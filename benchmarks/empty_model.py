"""A Triton model that computes nothing, and rejects every draft so that a round is one token."""

import json
import time

import numpy as np
import triton_python_backend_utils as triton

INFO = {
    "model": "00" * 32,
    "tokenizer": "00" * 32,
    "vocab": 1000,
    "context": 10**6,
    "pool_tokens": 10**9,
    "pages_used": 0,
    "pages_spare": 0,
    "page_tokens": 16,
    "page_bytes": 1,
    "kv_format": "",
}
RESULTS = {"info": INFO, "verify": {"accepted": 0, "token": 1}}
PASS_S = 0


class TritonPythonModel:
    def execute(self, requests):
        return list(map(self._answer, requests))

    def _answer(self, request):
        calls = json.loads(triton.get_input_tensor_by_name(request, "calls").as_numpy().tobytes())
        if PASS_S and any(call["op"] == "verify" for call in calls):
            time.sleep(PASS_S)
        results = [RESULTS.get(call["op"], {}) for call in calls]
        body = np.frombuffer(json.dumps(results).encode(), np.uint8)
        return triton.InferenceResponse([triton.Tensor("results", body[None])])
