"""Which draft head a deployment gets. None of this needs vLLM: see tests/engines."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sdcp.cluster.models.repository import build
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.heads import head_in

EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": 8}
DFLASH = {"architectures": ["DFlashDraftModel"], "hidden_size": 8, "block_size": 16}
SPECULATORS = {
    "speculators_model_type": "dflash2",
    "speculators_config": {"proposal_methods": [{"speculative_tokens": 7}]},
    "transformer_layer_config": {"hidden_size": 8},
}
TOKENIZER = {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}


@pytest.fixture
def saved(tmp_path):
    def save(name, config, tensors=("w",)):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file({tensor: np.zeros(1) for tensor in tensors}, folder / "model.safetensors")
        if name == "target":
            (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
        return str(folder)

    return save


def target_with(saved, *tensors, **config):
    return saved("target", {"hidden_size": 8, "num_hidden_layers": 2} | config, ["w", *tensors])


def servers(target, *drafts, **settings):
    models = check_models(Local(target=target, drafts=drafts, **{"engine": "vllm"} | settings))
    return model_servers(models.local, models.checkpoints)


@pytest.mark.parametrize(
    ("config", "method", "tokens"),
    [
        (EAGLE3, "eagle3", 6),
        ({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 5}, "eagle3", 6),
        (DFLASH, "dflash", 15),
        (SPECULATORS, "dflash", 7),
    ],
)
def test_a_head_runs_in_the_targets_server_and_needs_no_other(saved, config, method, tokens):
    (server,) = servers(target_with(saved), saved("head", config))
    head = head_in(server.parameters([server], 0)["head"], server.checkpoint)
    assert (head.method, head.draft_tokens(6)) == (method, tokens)


@pytest.mark.parametrize(
    ("tensors", "config", "is_used"),
    [
        (["mtp.fc.weight"], {}, True),
        (["model.layers.2.eh_proj.weight"], {"num_nextn_predict_layers": 1}, True),
        (["model.layers.1.mlp.weight"], {"num_nextn_predict_layers": 1}, False),
    ],
)
def test_auto_uses_mtp_layers_only_if_their_weights_are_there(saved, tensors, config, is_used):
    target = target_with(saved, *tensors, **config)
    (server,) = servers(target, "auto")
    assert server.head == (server.checkpoint if is_used else None)
    assert servers(target, "lookup")[0].head is None
    assert servers(target, "auto", engine="native")[0].head is None


def test_a_named_head_takes_the_place_of_the_mtp_layers(saved):
    head = saved("head", EAGLE3)
    (server,) = servers(target_with(saved, "mtp.fc.weight"), "auto", head)
    assert server.head.name == head


def test_what_cannot_run_is_refused_by_name(saved):
    target, eagle, dflash = target_with(saved), saved("eagle", EAGLE3), saved("dflash", DFLASH)
    wide = saved("wide", EAGLE3 | {"hidden_size": 16})
    for names, settings, reason in [
        ((target, eagle), {"engine": None}, "eagle: it is a draft head, which needs --engine vllm"),
        ((target, eagle, dflash), {}, "one draft head, and not .*eagle and .*dflash"),
        ((target, "mtp"), {}, "the target has no MTP layers"),
        ((target, wide), {}, "for a model of width 16, and not 8"),
        ((eagle, "lookup"), {}, "runs only as the --draft of its target"),
    ]:
        with pytest.raises(UserError, match=reason):
            servers(*names, **settings)


@pytest.mark.parametrize("own", [True, False])
def test_a_built_repository_holds_the_head(saved, tmp_path, own):
    target, draft = target_with(saved, "mtp.fc.weight"), "auto" if own else saved("head", EAGLE3)
    manifest = build(tmp_path / "out", Local(target=target, drafts=[draft], engine="vllm"))
    version, folder = tmp_path / "out/target/1", "checkpoint" if own else "head"
    assert f'"./{folder}"' in (version.parent / "config.pbtxt").read_text().partition('"head"')[2]
    built = head_in(version / folder, Checkpoint("", (version / "checkpoint").resolve()))
    assert built.method == ("mtp" if own else "eagle3")
    assert f"target/1/{folder}/model.safetensors" in manifest.files
    assert list(manifest.models) == ["target"]
