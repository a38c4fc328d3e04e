"""From `--device` to the models' parameters."""

from types import SimpleNamespace

from sdcp.cluster.config import Local
from sdcp.cluster.models import model_servers


def test_models_on_one_gpu_divide_its_memory():
    checkpoints = {
        name: SimpleNamespace(folder=name, weight_bytes=mb << 20)
        for name, mb in (("big", 16000), ("small", 2000))
    }
    local = Local(target="big", drafts=["small"], verifiers=2, devices=["cuda:0", "cuda:1"])
    servers = model_servers(local, checkpoints)
    parameters = [server.parameters(servers, 0) for server in servers]
    assert [(p["device"], p["kv_share"], p["others_mb"]) for p in parameters] == [
        ("cuda:0", 0.72, 4048),
        ("cuda:1", 0.9, 0),
        ("cuda:0", 0.18, 18048),
    ]
