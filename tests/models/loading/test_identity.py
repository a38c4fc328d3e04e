"""What changes the identity that a verifier reports, and what does not."""

import json

import pytest

from sdcp.roles.verifier.identity import with_identity
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.configuration import configuration_digest
from sdcp_models.checkpoints.engines import EngineName, planned_arithmetic
from sdcp_models.engine.engine import Engine
from sdcp_models.interface.messages import InfoRequest
from sdcp_models.loading.load import INTERPRETER, load
from tests import tiny_models
from tests.gateway.frontend.stand_ins import verifier

BASE = {"hidden_size": 64, "num_attention_heads": 4, "rope_theta": 10000, "rope_scaling": None}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4}}


def info_of(folder, kv_mb=1, **options):
    return Engine(load(str(folder), kv_mb=kv_mb, **options)).execute([InfoRequest()])[0]


def identity_of(info):
    return with_identity(verifier(), info).identity


def test_each_configuration_and_arithmetic_has_its_own_identity_and_pages(
    tiny, tmp_path, monkeypatch
):
    # The GPU's interpreter takes milliseconds for each head of each layer.
    folder = tiny(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    infos = [
        info_of(folder),
        info_of(tiny_models.reconfigured(folder, tmp_path / "rope", rope_theta=50)),
        info_of(folder, precision="int8"),
        info_of(folder, device=INTERPRETER),
    ]
    for has_instructions in (False, True):
        monkeypatch.setattr("sdcp_models.backends.cpu.placement.HAS_BF16", has_instructions)
        infos.append(info_of(folder, precision="bf16"))
    assert len(set(map(identity_of, infos))) == len(infos)
    assert len({(info.model, info.kv_format) for info in infos}) == len(infos)


def test_the_pool_the_threads_and_a_files_form_leave_the_identity_alone(tiny, tmp_path):
    copy = tiny_models.reconfigured(tiny(), tmp_path / "copy", transformers_version="1")
    identity = identity_of(info_of(tiny()))
    assert identity
    assert identity_of(info_of(copy, kv_mb=0.1, threads=1)) == identity


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ({}, {"_name_or_path": "a", "use_cache": False, "eos_token_id": [2, 3]}, True),
        ({}, {"torch_dtype": "float16", "attention_dropout": 0.1, "head_dim": 16}, True),
        (
            {},
            {"rope_theta": None, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}},
            True,
        ),
        ({}, {"max_position_embeddings": 99}, True),
        (YARN, YARN | {"max_position_embeddings": 99}, False),
        ({}, YARN, False),
        ({}, {"rope_theta": 10001}, False),
        ({}, {"sliding_window": None}, False),
        ({}, {"a_key_of_a_new_architecture": 1}, False),
        ({"text_config": BASE}, {"text_config": BASE | {"rope_theta": 5}}, False),
        ({"text_config": BASE}, {"text_config": BASE | {"use_cache": True}}, True),
    ],
)
def test_only_settings_that_can_change_logits_count(tmp_path, one, other, are_alike):
    def digest(settings):
        (tmp_path / "config.json").write_text(json.dumps(BASE | settings))
        return configuration_digest(Checkpoint("", tmp_path))

    assert (digest(one) == digest(other)) == are_alike


def test_vllms_context_counts_where_it_picks_the_rotary_factors():
    def words(config, flags):
        return planned_arithmetic(EngineName.VLLM, "auto", config, flags)

    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    for flags in ("", "--max-model-len 4097", "--max-model-len -1", "--max-model-len 128k"):
        assert words(config, flags) == ["vllm", "long-rope"]
    for flags in ("--max-model-len 4096", "--max_model_len=4K", "--max-model-len 2k"):
        assert words(config, flags) == ["vllm", "short-rope"]
    assert words(BASE, "--max-model-len 2k") == ["vllm"]


@pytest.mark.parametrize("engine", EngineName)
def test_a_chosen_device_is_part_of_the_planned_arithmetic(engine):
    words = [
        planned_arithmetic(engine, device, BASE, "")[1:] for device in ("cpu", "cuda:1", "auto")
    ]
    assert words == [["cpu"], ["gpu"], []]
