"""How large the KV pools are when nobody says."""

import json
from unittest import mock

import pytest

from sdcp.cluster.home import Home
from sdcp.cluster.local.model_lifecycle import ModelLifecycle
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.saved_models import SavedModels, recall
from sdcp.cluster.models.memory import HostMemory
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.config import LocalModel
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp_models import hardware
from sdcp_models.backends.cpu.codegen.layout import Format
from sdcp_models.backends.cpu.pool import page_bytes
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.checkpoints import pool_size
from sdcp_models.checkpoints.checkpoint import WEIGHTS, Checkpoint
from sdcp_models.kv.pages import PAGE_TOKENS, pages_in
from sdcp_models.loading.load import load
from tests import tiny_models

GIB = 1 << 30
# The layers, heads, KV heads and bytes of SmolLM2 1.7B and 135M, whose heads are 64 wide.
SHAPES = {"big": (24, 32, 32, 3_422_777_952), "small": (30, 9, 3, 269_060_552)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that sets how much memory is free, and any files of cgroups."""
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)

    def machine(free, cgroup="0::/", files=None):
        own = {"proc/meminfo": f"MemAvailable:   {int(free) >> 10} kB", "proc/self/cgroup": cgroup}
        own |= {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        for name, text in own.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return machine


@pytest.fixture
def servers_of(tmp_path):
    checkpoints = {name: Checkpoint(name, tmp_path / name) for name in SHAPES}
    for name, (layers, heads, kv_heads, size) in SHAPES.items():
        config = {"num_hidden_layers": layers, "num_attention_heads": heads}
        config |= {"num_key_value_heads": kv_heads, "hidden_size": 64 * heads}
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
        with (folder / WEIGHTS).open("wb") as sparse:
            sparse.truncate(size)

    def servers_of(**settings):
        local = LocalModel(target="big", drafts=["small"], devices=["cpu"], **settings)
        return model_servers(local, checkpoints)

    return servers_of


def pools_mb(servers):
    (host := HostMemory()).size_pools(servers, gateways=6)
    return list(map(host.pool_mb, servers))


def tokens_in(kv_mb, name, number_type):
    layers, heads, kv_heads, _ = SHAPES[name]
    size = page_bytes([AttentionLayer(heads, kv_heads, 64, 1, 0)] * layers, number_type)
    return pages_in(kv_mb, size) * PAGE_TOKENS


@pytest.mark.parametrize("verifiers", [1, 2])
def test_the_default_models_get_their_whole_context_in_24_gb(machine, servers_of, verifiers):
    machine(22 * GIB)
    *targets, draft = pools_mb(servers_of(verifiers=verifiers))
    assert 8192 < tokens_in(min(targets), "big", Format.FLOAT32) < 2 * 8192
    assert tokens_in(draft, "small", Format.BFLOAT16) > 8192


def test_pools_share_what_is_free_and_a_chosen_size_wins(machine, servers_of):
    machine(14 * GIB)
    first, second, draft = pools_mb(servers_of(verifiers=2))
    weights = 2 * SHAPES["big"][3] + SHAPES["small"][3]
    assert first == second > 1024
    assert ((first + second + draft) << 20) + weights < 12 * GIB
    assert pools_mb(servers_of(verifiers=2, target_kv_mb=4000, draft_kv_mb=8)) == [4000, 4000, 8]
    with pytest.raises(UserError, match="Start fewer instances"):
        pools_mb(servers_of(verifiers=4))


def test_a_later_server_leaves_the_untouched_part_of_a_running_pool_alone(machine, servers_of):
    machine(22 * GIB)
    first, second, draft = everyone = servers_of(verifiers=2)
    (host := HostMemory()).size_pools([first, draft], 6)
    machine(10 * GIB)
    host.size_pools([second], 1, everyone)
    assert host.pool_mb(second) < pools_mb([second])[0] == host.pool_mb(first)


def test_a_model_keeps_its_pool_while_that_fits(machine, servers_of):
    machine(9 * GIB)
    target, _ = servers = servers_of()
    (first := HostMemory()).size_pools(servers, 6)

    def after_a_restart(free):
        machine(free)
        (host := HostMemory(first.latest_mb)).size_pools(servers, 6)
        return host.pool_mb(target)

    assert after_a_restart(8.5 * GIB) == first.pool_mb(target) < target.kv_mb
    assert after_a_restart(22 * GIB) == target.kv_mb
    assert after_a_restart(7 * GIB) < first.pool_mb(target)


def test_a_further_verifier_gets_the_pool_of_the_first_if_that_fits(machine, servers_of):
    machine(22 * GIB)
    first, second, draft = everyone = servers_of(verifiers=2)
    (host := HostMemory()).size_pools([first, draft], 6)
    machine(10.5 * GIB)
    host.size_pools([second], 1, everyone)
    assert host.pool_mb(second) == host.pool_mb(first)


def test_the_next_run_knows_the_pools_and_a_retiring_model_has_its_own(machine, tmp_path):
    machine(22 * GIB)
    (home := Home(tmp_path / "home")).create()
    local = {"target": str(tiny_models.build(tmp_path / "a")), "drafts": [], "devices": ["cpu"]}
    settings = load_config(None, {"local": local})
    plan = Plan(home, settings, list(map(check_models, settings.local_models())))
    saved, (old,) = SavedModels.unchanged(settings), plan.deployments.all
    ModelLifecycle(home, plan, saved, mock.Mock(), mock.Mock())._save(saved, old)
    recalled, _ = recall(home.saved_models, settings)
    assert [model.target_kv_mb for model in recalled.retiring] == [2048]
    assert list(recalled.pools_mb.values()) == [2048]


def test_a_shorter_context_needs_a_smaller_pool(machine, servers_of):
    machine(22 * GIB)
    assert pools_mb(servers_of(max_model_len=1024)) == [2048, 256]


@pytest.mark.parametrize(
    ("cgroup", "folder", "limit", "usage", "stat"),
    [
        ("0::/pod/box", "pod", "max", "current", "active_file {0}\ninactive_file {0}"),
        ("0::/", ".", "max", "current", "active_file {0}\ninactive_file {0}"),
        (
            "4:memory:/pod/box\n0::/",
            "memory",
            "limit_in_bytes",
            "usage_in_bytes",
            "active_file 7\ntotal_active_file {0}\ntotal_inactive_file {0}",
        ),
    ],
)
def test_a_cgroups_limit_bounds_what_is_free(machine, cgroup, folder, limit, usage, stat):
    files = {limit: 8 * GIB, usage: 5 * GIB, "stat": stat.format(GIB)}
    files = {f"{folder}/memory.{name}": text for name, text in files.items()}
    machine(20 * GIB, cgroup, files | {"pod/box/memory.max": "max"})
    assert hardware.free_bytes() == 5 * GIB
    machine(GIB, cgroup)
    assert hardware.free_bytes() == GIB


def test_a_server_on_its_own_sizes_its_pool_likewise(machine, tmp_path, monkeypatch):
    monkeypatch.setattr("sdcp_models.backends.cpu.pool._READY_SHARE", 0)
    monkeypatch.setattr(pool_size, "usual_pool_mb", lambda _: 4)
    monkeypatch.setattr("sdcp_models.loading.load.usual_pool_mb", lambda _: 4)
    short = tiny_models.build(tmp_path / "short")
    long = tiny_models.reconfigured(short, tmp_path / "long", max_position_embeddings=40_000)
    machine(GIB)
    assert load(str(long), kv_mb=0).context == 40_000
    machine(8 << 20)
    assert 0 < load(str(long), kv_mb=0).context < 20_000
    machine(GIB)
    monkeypatch.setenv("MODEL_MEMORY_MB", "8")
    assert 0 < load(str(long), kv_mb=0).context < 20_000
