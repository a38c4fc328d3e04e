"""A model on a Triton server, through tritonclient's gRPC client."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc.aio import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from sdcp.adapters.rotation import Renewed, follow
from sdcp.adapters.tls import GRPC_RECONNECT_OPTIONS, Credentials, TlsFiles
from sdcp.ports import ModelMessage, NoAnswer
from sdcp.protocol.q_rows import QRows


def _input(name: str, values: NDArray[Any]) -> InferInput:
    tensor = InferInput(name, [1, len(values)], np_to_triton_dtype(values.dtype))
    return tensor.set_data_from_numpy(values[None])


class TritonModel:
    def __init__(self, address: str, name: str, tls: TlsFiles | None, timeout_s: float) -> None:
        def connect(credentials: Credentials | None) -> InferenceServerClient:
            secure = credentials and credentials.for_grpc()
            return InferenceServerClient(address, creds=secure, channel_args=GRPC_RECONNECT_OPTIONS)

        self._client = Renewed(
            follow(tls) if tls else lambda: None, connect, InferenceServerClient.close, timeout_s
        )
        self._name = name
        self._timeout_s = timeout_s
        self._vocab = 0

    async def close(self) -> None:
        await self._client.close()

    async def run(self, calls: Sequence[ModelMessage]) -> list[ModelMessage]:
        text = json.dumps([call.fields for call in calls], separators=(",", ":"))
        inputs = [_input("calls", np.frombuffer(text.encode(), np.uint8))]
        if rows := [call.q for call in calls if call.q]:
            inputs.append(_input("q_ids", np.concatenate([q.ids for q in rows])))
            inputs.append(_input("q_probs", np.concatenate([q.probs for q in rows])))
        if kv := b"".join(call.kv for call in calls):
            inputs.append(_input("kv_in", np.frombuffer(kv, np.uint8)))
        client = self._client.get()
        try:
            reply = await client.infer(self._name, inputs, client_timeout=self._timeout_s)
        except InferenceServerException as error:
            raise NoAnswer(f"Triton: {error.message()}") from error
        if not (encoded := reply.as_numpy("results").tobytes()):
            raise NoAnswer("Triton returned an empty tensor: run this build with NumPy 1")
        return self._attach_tensors(json.loads(encoded), reply)

    def _attach_tensors(self, results: list[dict[str, Any]], reply: Any) -> list[ModelMessage]:
        messages, start, kv_start = [], 0, 0
        for fields in results:
            self._vocab = fields.get("vocab", self._vocab)
            q = None
            if lengths := fields.get("q_lengths"):
                entries = slice(start, start := start + sum(lengths))
                ids, probs = (
                    reply.as_numpy(name).ravel()[entries] for name in ("q_ids", "q_probs")
                )
                q = QRows(self._vocab, lengths, ids, probs)
            kv = b""
            if size := fields.get("kv_bytes"):
                kv = reply.as_numpy("kv_out")[0, kv_start : (kv_start := kv_start + size)].tobytes()
            messages.append(ModelMessage(fields, q, kv))
        return messages
