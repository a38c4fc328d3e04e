import os
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import constants

from sdcp.cluster.local.triton_server import VLLM_ON_LOOPBACK
from tests.engines import models

LIMIT_S = 300


def pytest_collection_modifyitems(items):
    """A hang in another process would otherwise stop the whole run, and name no test."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(LIMIT_S))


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
