"""Each current family, saved as users save it, equals transformers or is sent to vLLM."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.models.backends.test_runners import assert_close, logits_of, random_tokens

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
HEADS = {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}


def rope(settings):
    usual = {"rope_theta": 10000.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": settings | usual}


NATIVE = {
    "Llama 3": ("llama", rope(LLAMA_3)),
    "Qwen 2.5": ("qwen2", rope(YARN)),
    "Qwen 3 with experts": ("qwen3_moe", EXPERTS),
    "Mistral": ("mistral", {}),
    "Ministral": ("ministral", HEADS | WINDOWS),
    "Ministral 3": ("ministral3", HEADS | rope(YARN | {"llama_4_scaling_beta": 0.1})),
    "Gemma 3": ("gemma3_text", HEADS | WINDOWS),
    "Gemma 4": ("gemma4_text", HEADS | WINDOWS | {"vocab_size_per_layer_input": 259}),
    "Phi 2": ("phi", {}),
    "Phi 4": ("phi3", {}),
}
FOR_VLLM = {
    "Llama 4": ("llama4_text", HEADS | {"num_local_experts": 2, "intermediate_size_mlp": 32}),
    "Qwen 3.5": ("qwen3_5_text", HEADS | HYBRID),
    "Gemma 2": ("gemma2", HEADS),
    "Phi 4 mini": ("phi3", rope(LONGROPE)),
}


def assert_equals_transformers(folder):
    tokens = random_tokens(100)
    model = load(str(folder), kv_mb=4)
    logits_of(model, [*tokens[:70], 1, 2])
    assert_close(logits_of(model, tokens[70:], start=70), folder, tokens)


@pytest.mark.parametrize("family", NATIVE)
def test_a_family_equals_transformers(tmp_path, family):
    architecture, options = NATIVE[family]
    assert_equals_transformers(tiny_models.build(tmp_path, architecture, **options))


@pytest.mark.parametrize("family", FOR_VLLM)
def test_a_family_is_sent_to_vllm_before_its_weights_are_read(tmp_path, family):
    architecture, options = FOR_VLLM[family]
    (tiny_models.build(tmp_path, architecture, **options) / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="sdcp up --engine vllm"):
        load(str(tmp_path), kv_mb=1)


def test_shards_of_mixed_types(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_models.build(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    for shard, dtype in zip(shards, [torch.bfloat16, torch.float16], strict=False):
        save_file({name: t.to(dtype) for name, t in load_file(shard).items()}, tmp_path / "new")
        (tmp_path / "new").replace(shard)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"dtype": "bfloat16"}))
    assert len(shards) > 2
    assert_equals_transformers(tmp_path)
    assert find_checkpoint(str(tmp_path)).gpu_dtype() == "bfloat16"
