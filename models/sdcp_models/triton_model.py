"""The model class for Triton's Python backend, which decodes each call and runs the engine."""

import gc
import json
import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, get_type_hints

import numpy as np
import triton_python_backend_utils as backend
from numpy.typing import NDArray

from sdcp_models.backends.runner import LoadOptions
from sdcp_models.errors import ModelError
from sdcp_models.interface import wire
from sdcp_models.interface.messages import InfoReply
from sdcp_models.interface.tensors import BadBatch, Tensors
from sdcp_models.loading.load import start_engine

_log = logging.getLogger(__name__)


class EngineModel:
    is_draft: ClassVar[bool]

    def initialize(self, args: dict[str, str]) -> None:
        gc.freeze()
        parameters = json.loads(args["model_config"])["parameters"]
        values = {name: value["string_value"] for name, value in parameters.items()}
        self._name = values.get("name", "")
        version = Path(args["model_repository"], args["model_version"])

        def located(name: str) -> str:
            return str(version / name) if name and (version / name).exists() else name

        model, target = located(values["model"]), located(values.get("drafts_for", ""))
        values["head"] = located(values.get("head", ""))
        # Triton's parameters are all text. Each that is left out has the default in LoadOptions.
        types = {n: kind for n, kind in get_type_hints(LoadOptions).items() if kind is not bool}
        options = {name: types[name](text) for name, text in values.items() if name in types}
        try:
            self._engine = start_engine(model, target, **options, quantize=self.is_draft)
        except ModelError as error:
            raise backend.TritonModelException(str(error)) from error
        gc.collect()
        gc.freeze()
        gc.enable()  # model.py turned the collector off, since it would slow the imports

    def execute(self, calls: list[Any]) -> list[Any]:
        """Answer Triton's calls. Several callers' batches that arrive together share one pass."""
        try:
            return self._answer(calls)
        except BadBatch as error:
            failure = str(error)
        except ModelError as error:
            failure = f"The engine failed: {error}."
            _log.error(failure)
        except Exception as error:
            failure = f"The engine failed: {error!r}."
            _log.exception("A batch failed")
        if len(calls) == 1:
            return [backend.InferenceResponse([], backend.TritonError(failure))]
        # Repeating a request is harmless, and one caller's batch must not fail another's.
        return [self.execute([call])[0] for call in calls]

    def _answer(self, calls: list[Any]) -> list[Any]:
        inputs = list(map(_tensors, calls))
        batches = list(map(wire.decode_requests, inputs))
        results = self._engine.execute([request for batch in batches for request in batch])
        replies = (replace(r, name=self._name) if type(r) is InfoReply else r for r in results)
        return [
            self._response(wire.encode_replies(list(islice(replies, len(batch))), tensors))
            for batch, tensors in zip(batches, inputs, strict=True)
        ]

    def _response(self, tensors: Tensors) -> Any:
        outputs = [_output("results", np.frombuffer(tensors.body, np.uint8))]
        outputs.append(_output("kv_out", np.frombuffer(tensors.kv, np.uint8)))
        if self.is_draft:
            outputs += [_output("q_ids", tensors.q_ids), _output("q_probs", tensors.q_probs)]
        return backend.InferenceResponse(outputs)


def _tensors(call: Any) -> Tensors:
    body, q_ids, q_probs, kv = (_input(call, n) for n in ("calls", "q_ids", "q_probs", "kv_in"))
    return Tensors(body.tobytes(), q_ids, q_probs, kv.data)


def _input(call: Any, name: str) -> NDArray[Any]:
    tensor = backend.get_input_tensor_by_name(call, name)
    return np.zeros(0, np.uint8) if tensor is None else np.ravel(tensor.as_numpy())


def _output(name: str, values: NDArray[Any]) -> Any:
    """Make a tensor of shape [1, n]. Triton cannot return an empty one, so that becomes a zero."""
    return backend.Tensor(name, (values if len(values) else np.zeros(1, values.dtype))[None])
