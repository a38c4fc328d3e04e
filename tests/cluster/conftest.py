from contextlib import ExitStack
from pathlib import Path

import pytest

from sdcp_models.loading.load import load
from tests.cluster.harness import Cluster, build_pair, one_start_at_a_time, start_cache_of

_running = ExitStack()


def is_on_shared_cluster(item):
    return item is not None and "shared_cluster" in item.fixturenames


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes the shared cluster's tests. The others are dealt out a folder at a time."""
    items.sort(key=lambda item: not is_on_shared_cluster(item))
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            group = "shared" if is_on_shared_cluster(item) else item.path.parent.name
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """The shared cluster stops after its last test, since even idle it takes a sixth of a core."""
    try:
        return (yield)
    finally:
        if not is_on_shared_cluster(nextitem):
            _running.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    pair = build_pair(tmp_path_factory.mktemp("llama"))
    with one_start_at_a_time():  # or each Triton of the first clusters would compile the kernels
        for quantize, model in enumerate(pair):
            load(str(model), kv_mb=1, threads=1, quantize=bool(quantize))
    start_cache_of(pair[0]).mkdir()
    return pair


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, llama):
    target, draft = llama
    sizes = {"verifiers": 2, "drafters": 2, "routers": 2, "limits": {"sessions": 8}}
    with _running:
        folder = tmp_path_factory.mktemp("cluster")
        yield _running.enter_context(Cluster(folder, target, [draft], **sizes))


@pytest.fixture
async def cluster(shared_cluster):
    """Two of every gateway, all in good health when the test starts."""
    await shared_cluster.healthy()
    return shared_cluster
