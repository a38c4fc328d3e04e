"""A model without generation_config.json has its generation settings in config.json."""

import json

import pytest

from sdcp.app.model_loading import read_texts
from sdcp.cluster.settings.config import ModelOptions
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint
from tests.gateway.frontend.stand_ins import save_tokenizer


@pytest.fixture
def read(tmp_path):
    def read(config, generation=None, **options):
        (save_tokenizer(tmp_path) / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return read_texts(Checkpoint("tiny", tmp_path), ModelOptions(**options))

    return read


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"eos_token_id": [2, 30]}, None),
        ({"eos_token_id": None, "text_config": {"eos_token_id": [2, 30]}}, None),
        ({"eos_token_id": [2, 30], "text_config": {"eos_token_id": 4}}, None),
        ({"eos_token_id": [2, 30]}, {"temperature": 0.5}),
        ({"eos_token_id": 4}, {"eos_token_id": [2, 30]}),
    ],
)
def test_stop_tokens(read, config, generation):
    vocabulary, _ = read(config, generation, generation_config="off")
    assert vocabulary.stop_tokens == [2, 30, vocabulary.special["<end>"]]


def test_defaults_come_from_one_file(read):
    config = {"temperature": 0.5, "suppress_tokens": [5, 9999]}
    _, defaults = read(config)
    assert (defaults.sampling, defaults.suppressed) == ({"temperature": 0.5}, {5})
    assert read(config, {"top_k": 3})[1].sampling == {"top_k": 3}


def test_a_refusal_names_the_file_and_the_setting(read):
    with pytest.raises(UserError, match=r"/config\.json, num_beams is not supported"):
        read({"num_beams": 4})
