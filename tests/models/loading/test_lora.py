"""A PEFT LoRA adapter as the target."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from sdcp_models.checkpoints.checkpoint import CheckpointError
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.loading import lora
from sdcp_models.loading.load import load
from tests import own_models, tiny_models
from tests.models.backends.test_runners import TOLERANCE, logits_of, random_tokens

TOKENS = random_tokens(30)


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")


def assert_like_peft(model, tuned):
    with torch.inference_mode():
        expected = tuned(torch.tensor([TOKENS])).logits[0, :, : model.vocab]
    logits = logits_of(model, TOKENS)[:, : model.vocab]
    torch.testing.assert_close(logits, expected, rtol=0, atol=TOLERANCE)


def test_an_adapter_gives_pefts_logits_and_is_a_model_of_its_own(tiny, tmp_path):
    base = tiny(dtype=torch.bfloat16, tie_word_embeddings=True)
    tuned = own_models.lora(base, folder := tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("mine")
    model, plain = load(str(folder), kv_mb=1), load(base, kv_mb=1)
    assert_like_peft(model, tuned)
    assert (logits_of(model, TOKENS) - logits_of(plain, TOKENS)).abs().max() > 0.1
    assert model.weights_digest != plain.weights_digest
    merged = find_checkpoint(str(folder), weights=False)
    assert (merged.folder / "chat_template.jinja").read_text() == "mine"
    assert merged.gpu_dtype() == "bfloat16"

    own_models.lora(base, folder, r=2)
    assert find_checkpoint(str(folder), weights=False).folder != merged.folder


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "rows": tiny_models.VOCAB + 2},
        {"rows": tiny_models.VOCAB + 2},
        {"trainable_token_indices": [45, tiny_models.VOCAB], "rows": tiny_models.VOCAB + 2},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_pefts_options_on_a_base_with_tied_embeddings(tiny, tmp_path, settings):
    base = find_checkpoint(tiny(tie_word_embeddings=True))
    tuned = own_models.lora(base.folder, tmp_path / "adapter", **settings)
    base.copy(base.text_files(), tmp_path / "merged")
    lora.merge(base.folder, tmp_path / "adapter", tmp_path / "merged")
    assert_like_peft(load(str(tmp_path / "merged"), kv_mb=1), tuned)


def test_a_front_end_knows_of_added_tokens_without_merging(tiny, tmp_path):
    own_models.saved_again(tiny(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    own_models.lora(tiny(), tmp_path, rows=tiny_models.VOCAB + 2)
    assert find_checkpoint(str(tmp_path), weights=False).vocab() == tiny_models.VOCAB + 2


def test_an_adapter_that_does_not_fit_its_base_is_refused(tiny, tmp_path):
    own_models.lora(tiny(), tmp_path)
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    name = min(weights)
    for damaged, words in [
        (weights | {name.replace("layers.0", "layers.9"): weights[name].clone()}, "no place for"),
        ({key: value for key, value in weights.items() if key != name}, "lacks"),
    ]:
        save_file({key: value.clone() for key, value in damaged.items()}, file.with_name("new"))
        file.with_name("new").replace(file)
        with pytest.raises(ModelError, match=words):
            lora.merge(find_checkpoint(tiny()).folder, tmp_path, tmp_path / "merged")


def test_an_adapter_beside_full_weights_is_refused_by_name(tiny, tmp_path):
    own_models.lora(tiny(), tmp_path)
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    with pytest.raises(ModelError, match=r"adapter_config\.json beside full weights"):
        load(str(tmp_path), kv_mb=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LORA"),
        ({"base_model_name_or_path": "a/b", "revision": "v2"}, "revision v2 of a/b"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, "its base /gone/base cannot be used"),
    ],
)
def test_an_adapter_without_a_usable_base_says_what_to_set(tiny, tmp_path, change, words):
    own_models.lora(tiny(), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change))
    with pytest.raises(CheckpointError, match=words):
        find_checkpoint(str(tmp_path), weights=False)
