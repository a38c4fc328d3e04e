from pathlib import Path

import pytest

from sdcp_models.loading.load import load
from tests import tiny_models
from tests.cluster.harness import CONTEXT, Cluster, build_pair, one_start_at_a_time, start_cache_of


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes the shared cluster's tests. The others are dealt out a folder at a time."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            group = "shared" if "shared_cluster" in item.fixturenames else item.path.parent.name
            item.add_marker(pytest.mark.xdist_group(group))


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
    with Cluster(tmp_path_factory.mktemp("cluster"), target, [draft], **sizes) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def poor_drafters(tmp_path_factory, llama):
    """The shared cluster's target, with prompt lookup and a draft model called `nonsense`."""
    folder = tmp_path_factory.mktemp("poor")
    nonsense = tiny_models.build(folder / "nonsense", seed=9, context=CONTEXT)
    with Cluster(folder, llama[0], [nonsense, "lookup"]) as cluster:
        yield cluster


@pytest.fixture
async def cluster(shared_cluster):
    """Two of every gateway, all in good health when the test starts."""
    await shared_cluster.healthy()
    return shared_cluster
