"""`--device`, from the command to the model's parameters."""

from types import SimpleNamespace

from sdcp.cluster.config import Local
from sdcp.cluster.models import model_servers
from tests.cluster.harness import Cluster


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


def test_a_gpu_that_is_not_there_stops_the_start_with_the_reason(tmp_path, llama):
    cluster = Cluster(tmp_path, llama[0], ["lookup"])
    flags = "--config", cluster.config_file, "--detach", "--device"
    assert "auto, cpu, cuda or cuda:N" in cluster.sdcp("up", *flags, "gpu", succeeds=False).stderr
    message = cluster.sdcp("up", *flags, "cuda:99", succeeds=False).stderr
    assert "cuda:99 needs a CUDA build of torch" in message or "there is no cuda:99" in message
