"""From `--device` to the models' parameters."""

from types import SimpleNamespace

import pytest

from sdcp.cluster.models.servers import check_gpus_have_room, model_servers
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError

CHECKPOINTS = {
    name: SimpleNamespace(
        name=name,
        folder=name,
        weight_bytes=lambda mb=mb: mb << 20,
        is_gguf=lambda: False,
        head_method=lambda: None,
        config=dict,
    )
    for name, mb in (("big", 16000), ("small", 2000))
}


def servers_of(**settings):
    return model_servers(Local(target="big", drafts=["small"], **settings), CHECKPOINTS)


def test_a_new_server_needs_a_gpu_that_is_not_yet_divided():
    def grow(**settings):
        check_gpus_have_room(
            servers_of(verifiers=1, **settings), servers_of(verifiers=2, **settings)
        )

    grow(devices=["cpu"])
    grow(devices=["cuda:0", "cuda:1"])
    grow(devices=["cuda:0"], target_kv_mb=1000, draft_kv_mb=100)
    with pytest.raises(UserError, match="divided GPU 0"):
        grow(devices=["cuda:0"], target_kv_mb=1000)


@pytest.mark.parametrize(("device", "others_mb"), [("cuda:3", 4000 + 2048), ("cuda:4", 0)])
def test_a_drafter_leaves_room_for_its_gpus_part_of_a_split_target(device, others_mb):
    flags = "--tensor_parallel_size=4"
    servers = servers_of(engine="vllm", engine_args=flags, draft_devices=[device])
    assert servers[1].parameters(servers, 0)["others_mb"] == others_mb


def test_models_on_one_gpu_divide_its_memory():
    servers = servers_of(verifiers=2, devices=["cuda:0", "cuda:1"])
    parameters = [server.parameters(servers, 0) for server in servers]
    assert [(p["device"], p["kv_share"], p["others_mb"]) for p in parameters] == [
        ("cuda:0", 0.72, 4048),
        ("cuda:1", 0.9, 0),
        ("cuda:0", 0.18, 18048),
    ]
