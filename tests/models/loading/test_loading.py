import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from sdcp_models.backends.cpu.general import GeneralRunner
from sdcp_models.backends.cpu.weights import llama_weights
from sdcp_models.backends.runner import Span
from sdcp_models.errors import ModelError
from sdcp_models.loading.load import load
from tests import tiny_models


def sha256(path):
    return hashlib.sha256(path.read_bytes()).digest()


def test_identity_and_limits(tiny):
    folder = Path(tiny(padded_vocab=300))
    model = load(str(folder), kv_mb=1)
    assert model.weights_digest == sha256(folder / "model.safetensors").hex()
    assert model.tokenizer_digest == sha256(Path(tiny("gpt2")) / "tokenizer.json").hex()
    assert (model.vocab, model.context, model.pages_total) == (tiny_models.VOCAB, 256, 128)
    assert load(str(folder), kv_mb=3 / 128).context == 48


def test_the_digest_of_shards_is_that_of_their_digests(tmp_path):
    tiny_models.build(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="150KB")
    digests = [sha256(shard) for shard in sorted(tmp_path.glob("*.safetensors"))]
    assert len(digests) > 1
    expected = hashlib.sha256(b"".join(digests)).hexdigest()
    assert load(str(tmp_path), kv_mb=1).weights_digest == expected


def test_a_wrong_dtype_in_the_configuration_does_not_round_weights(tiny, tmp_path):
    file = tiny_models.build(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "bfloat16"}))
    spans = [Span([1, 2, 3], 0, [0], 3)]
    mislabelled, honest = (load(name, kv_mb=1).runner for name in (str(tmp_path), tiny()))
    assert (mislabelled.forward(spans) == honest.forward(spans)).all()


@pytest.mark.parametrize(
    ("architecture", "options", "reason"),
    [
        ("gemma2", {"head_dim": 16}, "softcap"),
        ("lfm2", {"full_attn_idxs": [1]}, "cannot roll back"),
        ("mamba", {}, "roll back|replace its attention"),
        ("bloom", {}, "replace its attention"),
    ],
)
def test_unsupported_architectures_are_refused(tmp_path, architecture, options, reason):
    with pytest.raises(ModelError, match=reason):
        load(str(tiny_models.build(tmp_path, architecture, **options)), kv_mb=1)


def test_state_outside_attention_is_refused(tiny, monkeypatch):
    stock = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: stock(self, x.cumsum(dim=1)))
    with pytest.raises(ModelError, match="differ from those of transformers"):
        load(tiny(), kv_mb=1)


def test_a_fused_decoder_that_disagrees_is_not_used(tiny, monkeypatch):
    stock = llama_weights.rotary_table
    monkeypatch.setattr(llama_weights, "rotary_table", lambda *args: stock(*args).flip(0))
    assert type(load(tiny(), kv_mb=1).runner) is GeneralRunner


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    (tiny_models.build(tmp_path) / name).unlink()
    with pytest.raises(ModelError) as refusal:
        load(str(tmp_path), kv_mb=1)
    assert str(refusal.value) == f"Cannot serve {tmp_path}: it has no {name}."


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage, reason):
    file = tiny_models.build(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    damage(weights)
    save_file(weights, file)
    with pytest.raises(ModelError, match=reason):
        load(str(tmp_path), kv_mb=1)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match="neither a folder nor a hub name"):
        load(str(tmp_path / "absent"), kv_mb=1)


def test_a_pool_without_a_page_is_refused(tiny):
    with pytest.raises(ModelError, match="kv_mb must be at least"):
        load(tiny(), kv_mb=0.001)
