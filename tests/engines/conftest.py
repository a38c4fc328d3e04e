import os
from functools import cache

import pytest
from huggingface_hub import constants

from sdcp.cluster.local.triton_server import VLLM_ON_LOOPBACK
from tests.engines import models


@pytest.fixture(scope="session", autouse=True)
def engine_environment(tmp_path_factory):
    """The folders made for GGUF files stay out of the user's cache."""
    constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))
    os.environ.update(VLLM_ON_LOOPBACK, HF_ASSETS_CACHE=constants.HF_ASSETS_CACHE)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`models.build` without the folder. Each model is built once."""

    @cache
    def build(architecture="llama", **options):
        return models.build(tmp_path_factory.mktemp("tiny") / "model", architecture, **options)

    return build
