import pytest

from tests.cluster.harness import build_pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return build_pair(tmp_path_factory.mktemp("pair"))
