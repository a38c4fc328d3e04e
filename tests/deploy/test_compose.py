"""The compose file, with what deploy/compose/prepare makes for it. No engine is needed."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from packaging.requirements import Requirement

from sdcp.cluster.exposure import read_keys
from tests.deploy.containers import (
    DEPLOY,
    ROOT,
    attempt,
    authority,
    host_names,
    outside,
    run,
    settings_of,
)

pytestmark = pytest.mark.xdist_group("compose")

GATEWAYS = ("frontend", "router", "cache", "verifier", "drafter")


def configuration(folder, *files):
    flags = [flag for file in ("compose.yaml", *files) for flag in ("--file", folder / file)]
    return json.loads(run("docker-compose", *flags, "config", "--format", "json"))["services"]


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def flags(service):
    command = [outside(word, mounts(service)) for word in service["command"]]
    return dict(word.partition("=")[::2] for word in command)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("compose")
    shutil.copytree(DEPLOY, root / "deploy", ignore=shutil.ignore_patterns("state", ".env"))
    model = root / 'a "model"'
    model.mkdir()
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        (model / file).write_text("{}")
    run(root / "deploy/compose/prepare", "--target", model, "--draft", model)
    return root / "deploy/compose"


@pytest.fixture(scope="module")
def services(folder):
    return configuration(folder)


@pytest.fixture(scope="module")
def settings(services):
    return {
        name: settings_of(service["command"], service["environment"], mounts(service))
        for name, service in services.items()
        if name in GATEWAYS
    }


def test_gateways_accept_their_settings_and_find_each_other(folder, settings):
    for name in GATEWAYS:
        assert settings[name].routers == [settings["router"].uri]
        assert settings[name].caches == [settings["cache"].uri]
    for name in GATEWAYS[1:]:
        uri = urlsplit(settings[name].uri)
        assert [uri.hostname] == host_names(settings[name].tls.cert) == [name]
        assert settings[name].listen == f"0.0.0.0:{uri.port}"
    assert len({authority(gateway.tls.cert) for gateway in settings.values()}) == 1
    api = settings["frontend"].api
    assert list(read_keys(api)) == (folder / "state/keys.txt").read_text().split()
    assert api.name.endswith('a "model"')
    assert Path(api.model, "tokenizer.json").is_file()


def test_etcd_and_each_triton_trust_only_their_own_clients(services, settings):
    etcd = flags(services["etcd"])
    assert "--client-cert-auth" in etcd
    assert host_names(etcd["--cert-file"]) == ["etcd"]
    for name in ("router", "verifier"):
        assert [f"https://{e}" for e in settings[name].etcd.endpoints] == [
            etcd["--advertise-client-urls"]
        ]
        assert authority(settings[name].etcd.tls.cert) == authority(etcd["--trusted-ca-file"])
    trusted = [settings["router"].tls.ca, etcd["--trusted-ca-file"]]
    for name, model in {"verifier": "target", "drafter": "draft"}.items():
        client, host = settings[name].triton, f"triton-{model}"
        server = flags(services[host])
        assert client.address == f"{host}:8001"
        assert services[host]["command"][1] == services[host]["environment"]["MODEL"] == model
        assert server["--grpc-use-ssl-mutual"] == "true"
        assert host_names(server["--grpc-server-cert"]) == [host]
        assert authority(client.tls.cert) == authority(server["--grpc-root-cert"])
        assert host in services[name]["depends_on"]  # so it is stopped after the drain
        assert int(services[host]["shm_size"]) >= 256 << 20
        trusted.append(server["--grpc-root-cert"])
    assert len(set(map(authority, trusted))) == 4


def test_containers_are_restricted_and_published_on_loopback(services, settings):
    for service in services.values():
        assert int(service["user"].partition(":")[0]) > 0
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        for source in mounts(service).values():
            assert source.exists()  # or Docker would make it, for root
            assert not list(source.rglob("ca.key"))
        if build := service.get("build"):
            assert (ROOT / build["dockerfile"]).is_file()
    for name in GATEWAYS:
        grace_s = int(services[name]["stop_grace_period"].removesuffix("s"))
        assert grace_s > settings[name].timing.drain_s


def test_prometheus_and_grafana_get_their_files(services, settings, tmp_path):
    for target, source in mounts(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).name)
    assert "1 rule files found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    targets = [gateway.metrics.replace("0.0.0.0", name) for name, gateway in settings.items()]
    assert sorted(job["static_configs"][0]["targets"]) == sorted(targets)

    grafana = mounts(services["grafana"])
    (file,) = grafana["/etc/grafana/provisioning"].glob("dashboards/*")
    (provider,) = yaml.safe_load(file.read_text())["providers"]
    assert list(grafana[provider["options"]["path"]].glob("*.json"))


def test_only_the_gpu_file_gives_triton_a_gpu(folder, services):
    with_gpu = configuration(folder, "gpu.yaml")
    for name in ("triton-target", "triton-draft"):
        assert services[name]["environment"]["NVIDIA_VISIBLE_DEVICES"] == "void"
        (device,) = with_gpu[name]["deploy"]["resources"]["reservations"]["devices"]
        assert [with_gpu[name]["environment"]["NVIDIA_VISIBLE_DEVICES"]] == device["device_ids"]


def test_without_prepare_compose_says_to_run_it():
    file = DEPLOY / "compose/compose.yaml"
    done = attempt("docker-compose", "--file", file, "--env-file", "/dev/null", "config")
    assert "run deploy/compose/prepare first" in done.stderr


def test_the_triton_image_has_what_a_built_repository_needs(folder):
    def names(file):
        lines = [line for line in file.read_text().splitlines() if not line.startswith("#")]
        return {Requirement(line).name for line in lines}

    needed = names(folder / "state/models/requirements.txt")
    assert "torch" in needed
    assert needed <= names(DEPLOY / "triton/requirements.txt") | {"triton"}  # it comes with torch
