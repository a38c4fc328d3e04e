"""Which engine takes a checkpoint. None of this needs vLLM or llama.cpp: see tests/engines."""

import json
import shlex

import pytest

from sdcp.cluster.local.preflight import check_vllm
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import model_digest, suits_batch_invariant_vllm

WEIGHTS = "ab" * 32


def without_weights(folder, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    return Local(target=str(folder), drafts=["lookup"])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"text_config": {"layer_types": ["linear_attention"]}}, "linear_attention layers"),
        ({"kv_lora_rank": 512}, "latent keys"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
    ],
)
def test_the_native_engine_refuses_from_the_config_with_a_command(tmp_path, config, reason):
    local = without_weights(tmp_path / "my model; echo", **config)
    with pytest.raises(UserError, match=reason) as refusal:
        check_models(local)
    command = shlex.split(str(refusal.value).split("`")[1])
    assert command == ["sdcp", "up", "--engine", "vllm", "--target", local.target]
    assert check_models(local.model_copy(update={"engine": "vllm"}))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"engine": "llamacpp"}, r"ends in \.gguf"),
        ({"engine_args": "--dtype half"}, "takes no engine_args"),
        ({"engine": "vllm", "engine_args": "'--dtype"}, "cannot be split"),
        ({"engine": "vllm", "precision": "int8"}, "the precision int8 is the native engine's"),
        ({"target": "not/on-any-hub/a.gguf", "engine": "vllm"}, "needs the engine llamacpp"),
        ({"vllm_python": "/usr/bin/python3"}, "--vllm-python needs --engine vllm"),
    ],
)
def test_a_setting_of_another_engine_is_refused_by_name(tmp_path, settings, reason):
    target = without_weights(tmp_path / "model").target
    with pytest.raises(UserError, match=reason):
        check_models(Local(**{"target": target, "drafts": ["lookup"]} | settings))


def test_a_missing_vllm_is_named_with_its_install_command(tmp_path):
    with pytest.raises(UserError, match="make install-vllm"):
        check_vllm(Local(engine="vllm", vllm_python=tmp_path / "python"))


def test_only_flags_that_change_the_distribution_change_the_digest():
    alike = [
        ["", "--tensor-parallel-size 4 --enforce-eager", "--dtype auto", "-ub 64"],
        ["--dtype float16", "-tp 2 --dtype=float16"],
        ["--dtype float32"],
        ["-q fp8 --kv-cache-dtype fp8", "--kv_cache_dtype fp8 --quantization fp8"],
        ["--hf-overrides.rope_theta 5"],
        ["--kv-cache-dtype-skip-layers 0 1"],
        ["--kv-cache-dtype-skip-layers 0 2"],
        ["-ctk q8_0", "--cache-type-k q8_0"],
    ]
    digests = [{model_digest(WEIGHTS, flags) for flags in group} for group in alike]
    assert digests[0] == {WEIGHTS}
    assert [len(group) for group in digests] == [1] * len(alike)
    assert len(set().union(*digests)) == len(alike)


def test_batch_invariance_is_left_off_where_vllm_cannot_serve_with_it():
    awq, fp8 = ({"quantization_config": {"quant_method": name}} for name in ("awq", "fp8"))
    configs = [{}, fp8, awq, {"kv_lora_rank": 512}, {"text_config": {"mamba_d_state": 16}}]
    assert list(map(suits_batch_invariant_vllm, configs)) == [True, True, False, False, False]
