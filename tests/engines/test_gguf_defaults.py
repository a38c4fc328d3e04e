"""A GGUF file's own sampling settings, as the real llama.cpp reads them."""

import pytest

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp_models.checkpoints.locating import find_checkpoint
from tests.engines import models

pytestmark = pytest.mark.xdist_group("llamacpp")


def test_sampling_defaults_and_suppressed_tokens_come_from_the_file(tmp_path, monkeypatch):
    def add_more(writer, config):
        add_settings(writer, config)
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)
        writer.add_array("tokenizer.ggml.suppress_tokens", [5, 7])

    add_settings = models._add_settings
    monkeypatch.setattr(models, "_add_settings", add_more)
    checkpoint = find_checkpoint(str(models.to_gguf(models.build(tmp_path / "model"))))
    expected = Defaults({"temperature": 0.6, "top_k": 20}, suppressed=frozenset({5, 7}))
    assert Defaults.of(checkpoint.generation_config()) == expected
