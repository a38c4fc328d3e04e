"""A model on a Triton server, through tritonclient's gRPC stubs.

tritonclient's own client wraps each tensor in a message and then copies that into the request.
A verifier sends many small batches, so the request is built here, in place.
"""

import logging
from collections.abc import Sequence
from functools import partial

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sdcp.adapters.tls.files import Credentials, TlsFiles, grpc_channel
from sdcp.adapters.tls.rotation import Renewed, follow
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface import wire
from sdcp_models.interface.as_json import OutdatedEngine
from sdcp_models.interface.messages import Reply, Request
from sdcp_models.interface.tensors import Tensors

log = logging.getLogger(__name__)


class _Channel:
    def __init__(self, address: str, credentials: Credentials | None) -> None:
        self._channel = grpc_channel(address, credentials)
        self.infer = service_pb2_grpc.GRPCInferenceServiceStub(self._channel).ModelInfer

    async def close(self) -> None:
        await self._channel.close()


class TritonModel:
    def __init__(self, address: str, name: str, tls: TlsFiles | None, timeout_s: float) -> None:
        credentials = follow(tls) if tls else lambda: None
        self._channel = Renewed(credentials, partial(_Channel, address), _Channel.close, timeout_s)
        self._name = name
        self._timeout_s = timeout_s
        self._was_outdated = False

    async def close(self) -> None:
        await self._channel.close()

    async def run(self, requests: Sequence[Request]) -> list[Reply]:
        tensors = wire.encode_requests(requests)
        call = service_pb2.ModelInferRequest(model_name=self._name)
        for name, datatype, item_bytes, contents in (
            ("calls", "UINT8", 1, tensors.body),
            ("q_ids", "INT32", 4, np.asarray(tensors.q_ids, np.int32).tobytes()),
            ("q_probs", "FP32", 4, np.asarray(tensors.q_probs, np.float32).tobytes()),
            ("kv_in", "UINT8", 1, bytes(tensors.kv)),
        ):
            if items := len(contents) // item_bytes:
                call.inputs.add(name=name, datatype=datatype, shape=[1, items])
                call.raw_input_contents.append(contents)
        try:
            response = await self._channel.get().infer(call, timeout=self._timeout_s)
        except grpc.RpcError as error:
            raise NoAnswer(f"Triton: {error.details()}") from error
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
        try:
            return wire.decode_replies(tensors, requests)
        except OutdatedEngine as error:
            # A gateway waits for its model in silence, and this wait would never end.
            if not self._was_outdated:
                log.error("Triton's model %s is refused: %s", self._name, error)
            self._was_outdated = True
            raise NoAnswer(str(error)) from error
