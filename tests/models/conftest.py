from functools import cache

import pytest

from tests import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny_models.build` without the folder. Each model is built once."""

    @cache
    def build(architecture="llama", **options):
        return str(tiny_models.build(tmp_path_factory.mktemp("tiny"), architecture, **options))

    return build
