"""The compose file, with what deploy/compose/prepare makes for it. No engine is needed."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import yaml
from packaging.requirements import Requirement

from sdcp.cluster.settings.api_security import read_keys
from tests.deploy.containers import (
    DEPLOY,
    ROOT,
    attempt,
    authority,
    empty_model,
    host_names,
    outside,
    run,
    settings_of,
    weights_by_name,
    weights_in,
)

pytestmark = pytest.mark.xdist_group("compose")

GATEWAYS = ("frontend", "router", "cache", "verifier", "drafter")


def configuration(folder, *files):
    flags = [flag for file in ("compose.yaml", *files) for flag in ("--file", folder / file)]
    return json.loads(run("docker-compose", *flags, "config", "--format", "json"))["services"]


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def gateways_of(services):
    return {
        name: settings_of(service["command"], service["environment"], mounts(service))
        for name, service in services.items()
        if name.partition("-")[0] in GATEWAYS
    }


def copy(folder, root):
    return shutil.copytree(folder.parent, root / "deploy", symlinks=True) / "compose"


def made_by_make(folder, *variables):
    """The services of the files that the Makefile passes to Compose."""
    show = "show: ; @echo $(COMPOSE)"
    make = ["make", "-s", "-C", folder.parents[1], "-f", ROOT / "Makefile", "--eval", show]
    words = run(*make, "show", "GPU=", *variables, MAKEFLAGS="").split()
    assert words[:4] == ["docker", "compose", "--file", "deploy/compose/compose.yaml"]
    return configuration(folder, *(folder.parents[1] / file for file in words[5::2]))


def flags(service):
    command = [outside(word, mounts(service)) for word in service["command"]]
    return dict(word.partition("=")[::2] for word in command)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("compose")
    shutil.copytree(DEPLOY, root / "deploy", ignore=shutil.ignore_patterns("state", ".env"))
    model = empty_model(root / 'a "model"')
    run(root / "deploy/compose/prepare", "--target", model, "--draft", model)
    return root / "deploy/compose"


@pytest.fixture(scope="module")
def services(folder):
    return configuration(folder)


@pytest.fixture(scope="module")
def settings(services):
    return gateways_of(services)


@pytest.fixture(scope="module")
def several(folder, tmp_path_factory):
    """With two further models, of which only `coder` has a draft model."""
    root = tmp_path_factory.mktemp("several")
    several = copy(folder, root)
    coder, other = empty_model(root / "coder"), empty_model(root / "other")
    run(several / "prepare", "--add", "coder", "--target", coder, "--draft", coder)
    run(several / "prepare", "--add", "no-2", "--target", other, "--draft", "lookup")
    return several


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
        minutes, _, seconds = services[name]["stop_grace_period"].removesuffix("s").rpartition("m")
        grace_s = 60 * int(minutes or 0) + int(seconds)
        timing = settings[name].timing
        assert grace_s >= (timing.finish_s + 30 if name == "frontend" else timing.drain_s + 15)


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


def test_a_further_model_has_its_own_verifier_and_triton(several):
    services, state = made_by_make(several), several / "state"
    gateways = gateways_of(services)
    assert {*gateways} - {*GATEWAYS} == {"verifier-coder", "drafter-coder", "verifier-no-2"}
    first = gateways["frontend"].api.name
    assert weights_by_name(gateways["frontend"].api) == {
        first: weights_in(state / "models"),
        "coder": weights_in(state / "extra/coder"),
        "no-2": weights_in(state / "extra/no-2"),
    }
    assert len({authority(gateway.tls.cert) for gateway in gateways.values()}) == 1

    trusted = []
    for name in {*gateways} - {*GATEWAYS}:
        own, (role, _, model) = gateways[name], name.partition("-")
        assert [urlsplit(own.uri).hostname] == host_names(own.tls.cert) == [name]
        assert own.routers == [gateways["router"].uri]
        assert name in services["frontend"]["depends_on"]
        if role == "verifier":
            assert authority(own.etcd.tls.cert) == authority(gateways["router"].etcd.tls.cert)
        else:
            assert own.etcd is None
        host = own.triton.address.removesuffix(":8001")
        server = flags(services[host])
        assert mounts(services[host])["/models"] == state / "extra" / model
        assert host_names(server["--grpc-server-cert"]) == [host]
        assert authority(own.triton.tls.cert) == authority(server["--grpc-root-cert"])
        trusted.append(authority(server["--grpc-root-cert"]))
    assert len(set(trusted)) == 3


@pytest.mark.parametrize("gpu", ["", "1"])
def test_a_further_models_services_are_the_first_models_but_for_their_names(several, gpu):
    services = made_by_make(several, f"GPU={gpu}")
    assert ("deploy" in services["triton-target-coder"]) == bool(gpu)
    for name in ("verifier", "drafter", "triton-target", "triton-draft"):
        text = json.dumps(services[f"{name}-coder"]).replace("extra/coder", "models")
        assert json.loads(text.replace("-coder", "")) == services[name]
    assert all(source.exists() for s in services.values() for source in mounts(s).values())


def test_the_models_divide_the_machines_memory(several):
    tritons = [own for name, own in made_by_make(several).items() if name.startswith("triton")]
    (allotted_mb,) = {triton["environment"]["MODEL_MEMORY_MB"] for triton in tritons}
    assert int(allotted_mb) == (psutil.virtual_memory().total >> 20) // 3


def test_prometheus_scrapes_the_further_gateways(several, tmp_path):
    services = made_by_make(several)
    for target, source in mounts(services["prometheus"]).items():
        assert source.stat().st_mode & 0o004  # it runs as another user
        shutil.copy(source, tmp_path / Path(target).name)
    run("promtool", "check", "config", tmp_path / "prometheus.yml")
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    targets = [target for group in job["static_configs"] for target in group["targets"]]
    assert set(targets) == {f"{n}:9090" for n in services if n.partition("-")[0] in GATEWAYS}


def test_deleting_the_further_models_leaves_the_default(several, tmp_path):
    folder = copy(several, tmp_path)
    shutil.rmtree(folder / "state/extra")
    run(folder / "prepare")
    assert made_by_make(folder, "GPU=1") == configuration(folder, "gpu.yaml")


@pytest.mark.parametrize("name", ["", "Coder", "../a", "a-", "--target", "a" * 41])
def test_an_id_that_is_no_host_name_is_refused_before_a_build(folder, name):
    done = attempt(folder / "prepare", "--add", name, "--target", folder / "missing")
    assert (done.returncode, "goes into host names" in done.stderr) == (1, True)
    assert not (folder / "state/extra").exists()


def test_the_keys_of_an_earlier_prepare_are_kept_and_may_then_be_replaced(folder, tmp_path):
    def front_end():
        service = configuration(folder)["frontend"]
        return mounts(service), gateways_of({"frontend": service})["frontend"].api

    folder = copy(folder, tmp_path)
    state, old = folder / "state", folder / "state/keys.txt"
    shutil.rmtree(state / "keys")
    old.unlink()
    old.write_text("earlier\n")
    (folder / ".env").write_text("RUN_AS=1000:1000\nGRAFANA_PASSWORD=a\n")
    assert list(read_keys(front_end()[1])) == ["earlier"]

    run(folder / "prepare")
    mounted, api = front_end()
    assert list(read_keys(api)) == old.read_text().split() == ["earlier"]
    assert all(source.is_dir() for source in mounted.values())  # so a rename shows
    assert list(mounted["/keys"].iterdir()) == [api.keys_file]

    old.unlink()
    old.write_text("in place of the link\n")
    assert "is no longer a link" in attempt(folder / "prepare").stderr
    assert list(read_keys(api)) == ["earlier"]

    old.unlink()
    old.symlink_to(tmp_path / "own-keys")
    old.write_text("linked\n")
    run(folder / "prepare")
    assert list(read_keys(front_end()[1])) == ["linked"]
