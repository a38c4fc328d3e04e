"""A model on a Triton server, through tritonclient's gRPC client."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc.aio import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from sdcp.adapters.rotation import Renewed, follow
from sdcp.adapters.tls import GRPC_RECONNECT_OPTIONS, Credentials, TlsFiles
from sdcp.ports import NoAnswer
from sdcp_models.interface import wire
from sdcp_models.interface.messages import InfoReply, Reply, Request
from sdcp_models.interface.tensors import Tensors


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
        self._info: InfoReply | None = None  # it says which encodings the engine reads

    async def close(self) -> None:
        await self._client.close()

    async def run(self, requests: Sequence[Request]) -> list[Reply]:
        tensors = wire.encode_requests(requests, self._info)
        named: dict[str, NDArray[Any]] = {
            "calls": np.frombuffer(tensors.body, np.uint8),
            "q_ids": tensors.q_ids,
            "q_probs": tensors.q_probs,
            "kv_in": np.frombuffer(tensors.kv, np.uint8),
        }
        inputs = [_input(name, values) for name, values in named.items() if len(values)]
        client = self._client.get()
        try:
            result = await client.infer(self._name, inputs, client_timeout=self._timeout_s)
        except InferenceServerException as error:
            raise NoAnswer(f"Triton: {error.message()}") from error
        response = result.get_response()
        outputs = dict(
            zip((o.name for o in response.outputs), response.raw_output_contents, strict=False)
        )
        if not outputs.get("results"):
            raise NoAnswer("Triton returned an empty tensor: run this build with NumPy 1")
        tensors = Tensors(
            outputs["results"],
            np.frombuffer(outputs.get("q_ids", b""), np.int32),
            np.frombuffer(outputs.get("q_probs", b""), np.float32),
            outputs.get("kv_out", b""),
        )
        replies = wire.decode_replies(tensors, requests)
        self._info = next((r for r in replies if isinstance(r, InfoReply)), self._info)
        return replies
