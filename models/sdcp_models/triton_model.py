"""The engine behind Triton's Python backend."""

import gc
import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import triton_python_backend_utils as backend
from numpy.typing import NDArray

from sdcp_models.calls import Exchange, Message, decode, encode
from sdcp_models.engine import Engine
from sdcp_models.errors import CallError, ModelError
from sdcp_models.loading import load


class EngineModel:
    is_draft: ClassVar[bool]

    def initialize(self, args: dict[str, str]) -> None:
        gc.freeze()
        gc.enable()  # model.py turned it off
        parameters = json.loads(args["model_config"])["parameters"]
        values = {name: value["string_value"] for name, value in parameters.items()}
        beside_code = Path(args["model_repository"], args["model_version"], values["model"])
        try:
            model = load(
                str(beside_code) if beside_code.is_dir() else values["model"],
                kv_mb=float(values["kv_mb"]),
                threads=int(values["threads"]),
                device=values.get("device", "cpu"),
                kv_share=float(values.get("kv_share", 0)),
                others_mb=float(values.get("others_mb", 0)),
                quantize=self.is_draft,
            )
        except ModelError as error:
            raise backend.TritonModelException(str(error)) from error
        self._engine = Engine(model)

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [_decode(request) for request in requests]
        self._engine.execute(
            exchange for batch in batches if isinstance(batch, list) for exchange in batch
        )
        return [self._respond(batch) for batch in batches]

    def _respond(self, batch: list[Exchange] | CallError) -> Any:
        if isinstance(batch, CallError):
            return backend.InferenceResponse([], backend.TritonError(str(batch)))
        message = encode(batch)
        outputs = [_output("results", np.frombuffer(message.body, np.uint8))]
        outputs.append(_output("kv_out", message.kv))
        if self.is_draft:
            outputs += [_output("q_ids", message.q_ids), _output("q_probs", message.q_probs)]
        return backend.InferenceResponse(outputs)


def _decode(request: Any) -> list[Exchange] | CallError:
    body = _input(request, "calls").tobytes()
    try:
        return decode(Message(body, *(_input(request, n) for n in ("q_ids", "q_probs", "kv_in"))))
    except CallError as error:
        return error


def _input(request: Any, name: str) -> NDArray[Any]:
    tensor = backend.get_input_tensor_by_name(request, name)
    return np.zeros(0) if tensor is None else np.ravel(tensor.as_numpy())


def _output(name: str, values: NDArray[Any]) -> Any:
    """A batch of one. Triton cannot return an empty tensor, so that becomes one zero."""
    return backend.Tensor(name, (values if len(values) else np.zeros(1, values.dtype))[None])
