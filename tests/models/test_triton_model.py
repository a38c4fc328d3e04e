"""Triton's model class, with a stand-in for the module that only Triton has."""

import json
import runpy
import sys
from unittest.mock import Mock

from sdcp_models.backends.runner import LoadOptions


def test_parameters_become_load_options_of_their_types(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", Mock())
    monkeypatch.setitem(sys.modules, "gc", Mock())
    monkeypatch.setattr("sdcp_models.loading.load.start_engine", start := Mock())
    model = runpy.run_module("sdcp_models.triton_model")["EngineModel"]()
    model.is_draft = False
    wanted = LoadOptions(
        kv_mb=1.5, threads=2, device="cuda:1", kv_share=0.5, precision="int8", engine="vllm"
    )
    # The text "False" is true as a bool, so the flags must not come from the parameters.
    values = {name: getattr(wanted, name) for name in wanted.__slots__} | {"model": "a/b"}
    parameters = {name: {"string_value": str(value)} for name, value in values.items()}
    config = json.dumps({"parameters": parameters})
    model.initialize({"model_config": config, "model_repository": tmp_path, "model_version": "1"})
    assert (start.call_args.args, LoadOptions(**start.call_args.kwargs)) == (("a/b", ""), wanted)
