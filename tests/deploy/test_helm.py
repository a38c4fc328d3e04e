"""The chart, rendered for several sets of values. No cluster is needed."""

import json
import re
import shutil
import tomllib
from functools import cache
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from sdcp.cluster.models.repository import TOKENIZER
from sdcp.cluster.settings.config import Config
from tests.deploy import chart
from tests.deploy.chart import NAMESPACE, RELEASE, ROLES, Release
from tests.deploy.containers import DEPLOY, attempt, host_names, run

pytestmark = pytest.mark.xdist_group("helm")

OPERATORS = {"namespaceSelector": {"matchLabels": {"team": "ops"}}}
VALUES = {
    "least": {},
    "most": {
        "images": {"pullSecrets": [{"name": "registry"}]},
        "etcd": {"endpoints": ["a.example:2379", "[fd00::1]:12379"]},
        "store": {
            "location": "s3://bucket/pages/",
            "endpoint": "https://s3.example:8333",
            "credentialsSecret": "aws",
            "caSecret": "other",
        },
        "api": {
            "name": 'a "model"\n= 1',
            "tlsSecret": "other",
            "serviceType": "LoadBalancer",
            "serviceAnnotations": {"a": "true"},
        },
        "certificates": {"issuer": {"name": "gateways"}},
        "clusterDomain": "cluster.example",
        "settings": {
            "timing": {"drain_s": 90.5},
            "limits": {"store_mb": 4_000_000, "back_off": False},
            "api": {"cache_scope": "cluster", "cors_origins": ["https://app.example"]},
        },
        "router": {"replicas": 3, "topologySpreadConstraints": []},
        "verifier": {
            "replicas": None,
            "maxUnavailable": "25%",
            "nodeSelector": {"gpu": "true"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "runtimeClassName": "nvidia",
            "podAnnotations": {"a": "b"},
            "triton": {"resources": {"limits": {"nvidia.com/gpu": 1}}},
        },
        "networkPolicy": {
            "metricsFrom": [],
            "operatorsFrom": [OPERATORS],
            "extraEgress": [{"ports": [{"port": 4317}]}],
        },
        "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    },
    "vllm": yaml.safe_load((DEPLOY / "helm" / "vllm.yaml").read_text()),
    "bare": {
        "api": {"allowUnauthenticated": True},
        "cache": {"replicas": 0},
        "drafter": {"replicas": 0},
        "networkPolicy": {"enabled": False},
    },
}
each_release = pytest.mark.parametrize("values", VALUES)


@cache
def rendered(values):
    return Release.of(VALUES[values])


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """As docs/containers.md has them made."""
    folder = tmp_path_factory.mktemp("secrets")
    script = DEPLOY / "helm" / "make-secrets"
    made = chart.documents(run(script, folder / "p k i", RELEASE, NAMESPACE, PODS="3"))
    kubernetes_validate.validate(made[0], "1.29", strict=True)
    assert {secret["metadata"]["namespace"] for secret in made} == {NAMESPACE}
    other = chart.tls_secret(folder / "other", "client", "https://client.example")
    own = {secret["metadata"]["name"]: chart.decoded(secret) for secret in made}
    return own | {"sdcp-etcd": other, "other": other, "sdcp-api-keys": {"keys.txt": "key\n"}}


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", chart.CHART, "-f", chart.EXAMPLE)


@pytest.mark.parametrize(
    ("values", "version"), [*zip(VALUES, ["1.29", "1.37", "1.33", "1.35"], strict=True)]
)
def test_the_manifests_fit_the_schemas(values, version):
    built_in = [o for o in rendered(values).objects if o["kind"] != "PodMonitor"]
    assert len(built_in) >= 3 * len(ROLES)
    for manifest in built_in:
        kubernetes_validate.validate(manifest, version, strict=True)


@each_release
def test_every_gateway_accepts_its_settings_and_is_found_by_its_name(values, secrets, tmp_path):
    release, pods = rendered(values), {}
    for role in ROLES:
        names = [f"{RELEASE}-{role}-{n}" for n in range(release.workload(role).get("replicas", 4))]
        pods[role] = {name: release.start(role, name, secrets, tmp_path) for name in names}

    service = release.find(["Service"])["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert release.roles_of(service["selector"]) == list(ROLES)
    domain = VALUES[values].get("clusterDomain", "cluster.local")
    for role in ROLES[1:]:
        assert release.workload(role)["serviceName"] == RELEASE
        for name, settings in pods[role].items():
            host, uri = f"{name}.{RELEASE}.{NAMESPACE}.svc.{domain}", urlsplit(settings.uri)
            assert [uri.hostname] == host_names(settings.tls.cert) == [host]
            assert settings.listen == f"0.0.0.0:{uri.port}"
    for role in {*ROLES} - {"cache"}:
        for settings in pods[role].values():
            assert settings.routers == [router.uri for router in pods["router"].values()]
            assert settings.caches == [cache.uri for cache in pods["cache"].values()]
    stores = [settings.store for settings in pods["cache"].values()]
    assert len({store.location for store in stores}) == len(stores)

    api = pods["frontend"][f"{RELEASE}-frontend-0"].api
    assert api.model.endswith(f"/models/{TOKENIZER}")
    assert (api.keys_file is None) == api.allow_unauthenticated == (values == "bare")
    if values == "most":
        assert (api.name, api.cache_scope) == (VALUES[values]["api"]["name"], "cluster")
        assert api.tls
        assert api.cors_origins == ["https://app.example"]
        assert stores[1].location == f"s3://bucket/pages/{RELEASE}-cache-1"
        assert {store.answers for store in stores} == {"s3://bucket/pages"}
        assert stores[1].ca.is_file()
        assert pods["cache"][f"{RELEASE}-cache-0"].limits.store_mb == 4_000_000


def test_without_a_bucket_each_cache_claims_a_volume_for_its_answers(secrets, tmp_path):
    release, pod = rendered("least"), f"{RELEASE}-cache-0"
    (claim,) = release.workload("cache")["volumeClaimTemplates"]
    store = release.start("cache", pod, secrets, tmp_path).store
    assert store.answers == str(tmp_path / pod / claim["metadata"]["name"])
    assert "storageClassName" not in claim["spec"]
    assert "volumeClaimTemplates" not in rendered("most").workload("cache")

    chosen = Release.of({"store": {"volume": {"size": "1Ti", "storageClassName": "fast"}}})
    spec = chosen.volumes("cache")["answers"]["spec"]
    assert (spec["resources"]["requests"]["storage"], spec["storageClassName"]) == ("1Ti", "fast")


@pytest.mark.parametrize(
    ("has_claims", "values", "complaint"),
    [
        (True, {"cache": {"replicas": 3}}, ""),
        (True, {"cache": {"replicas": 1}}, "set store.volume.allowFewerCaches"),
        (True, {"cache": {"replicas": 1}, "store": {"volume": {"allowFewerCaches": True}}}, ""),
        (False, {"cache": {"replicas": 1}, "store": {"location": "s3://bucket"}}, ""),
        (False, {}, f"delete statefulset {RELEASE}-cache"),
        (True, {"store": {"location": "s3://bucket"}}, f"delete statefulset {RELEASE}-cache"),
    ],
)
def test_an_upgrade_that_the_running_caches_cannot_take_is_refused(
    has_claims, values, complaint, tmp_path
):
    """Without a cluster `lookup` finds nothing, so a copy of the chart is given its result."""
    file = shutil.copytree(chart.CHART, tmp_path / "sdcp") / "templates/gateways.yaml"
    spec = {"replicas": 2} | ({"volumeClaimTemplates": [{}]} if has_claims else {})
    found = f"(fromJson `{json.dumps({'spec': spec})}`)"
    file.write_text(re.sub(r"\(lookup .*?\)", found, file.read_text()))
    done = attempt(*chart.template(values, chart=tmp_path / "sdcp"))
    assert complaint in done.stderr
    assert bool(done.returncode) == bool(complaint)


def test_the_values_of_release_0_2_0_can_be_reused():
    release = Release.of({"settings": {"timing": {"finish_s": None}}, "store": {"volume": None}})
    assert release.pod("frontend")["terminationGracePeriodSeconds"] == Config().timing.finish_s + 30


def test_each_model_takes_the_settings_that_errors_advise(secrets, tmp_path):
    own = {"generation_config": "off", "model_digest": "a" * 64, "draft_digests": ["b" * 64]}
    other = own | {"model_digest": "c" * 64, "max_model_len": 4096}
    values = {"settings": {"api": own}, "models": {"extra": {"a": {"name": "a", "api": other}}}}
    api = Release.of(values).start("frontend", "pod", secrets, tmp_path).api
    assert api.model_dump(include={*own}) == own
    assert api.models[0].model_dump(include={*other}) == other


def test_a_role_holds_no_key_of_another(secrets):
    for role in ROLES:
        volumes = rendered("least").pod(role)["volumes"]
        mounted = {volume["secret"]["secretName"] for volume in volumes if "secret" in volume}
        assert ("sdcp-etcd" in mounted) == (role in ("router", "verifier"))
        assert ("sdcp-api-keys" in mounted) == (role == "frontend")
        keys = [f for name in mounted - {"sdcp-etcd"} for f in secrets[name] if f.endswith(".key")]
        assert keys
        assert all(key.startswith(f"{role}-") for key in keys)


@each_release
@pytest.mark.parametrize("role", ROLES)
def test_pods_are_restricted_probed_and_given_time_to_drain(values, role):
    release = rendered(values)
    pod, settings = release.pod(role), _file(release, role)
    assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["runAsUser"] > 0
    for container in pod["containers"] + pod.get("initContainers", []):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert "/tmp" in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert not any("subPath" in mount for mount in container["volumeMounts"])

    (gateway,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in gateway["ports"]}
    assert {f"0.0.0.0:{p}" for p in ports.values()} == {settings["listen"], settings["metrics"]}
    for probe, path in {"startup": "/live", "liveness": "/live", "readiness": "/ready"}.items():
        get = gateway[f"{probe}Probe"]["httpGet"]
        assert (get["path"], f"0.0.0.0:{ports[get['port']]}") == (path, settings["metrics"])
    stop_s = settings["timing"]["finish_s" if role == "frontend" else "drain_s"]
    assert pod["terminationGracePeriodSeconds"] >= stop_s + (30 if role == "frontend" else 15)
    budget = release.find(["PodDisruptionBudget"], role)["spec"]
    assert release.roles_of(budget["selector"]["matchLabels"]) == [role]


@pytest.mark.parametrize(("role", "model"), [("verifier", "target"), ("drafter", "draft")])
def test_a_model_is_in_a_sidecar_of_its_gateway(role, model):
    release = rendered("most")
    (triton,) = release.pod(role)["initContainers"]
    assert (triton["restartPolicy"], triton["args"]) == ("Always", ["serve-model", model])
    assert triton["livenessProbe"]["exec"]["command"] == ["probe-model", model]
    address = _file(release, role)["triton"]["address"]
    flags = "--grpc-address={} --grpc-port={}".format(*address.split(":"))
    assert address.startswith("127.")
    assert flags in (DEPLOY / "triton" / "serve-model").read_text()
    volumes = {volume["name"]: volume for volume in release.pod(role)["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in triton["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert not any("secret" in volume or "csi" in volume for volume in mounted.values())
    hides_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in triton.get("env", [])
    assert hides_gpus == (role == "drafter")
    requested = {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}}
    assert {"name": "MODEL_MEMORY_MB", "valueFrom": requested} in triton["env"]


@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_scaling_one_role_changes_nothing_else(role):
    before, after = rendered("least"), Release.of({role: {"replicas": 7}})
    assert after.workload(role)["replicas"] == 7
    after.workload(role)["replicas"] = before.workload(role)["replicas"]
    assert after == before


def test_other_settings_restart_the_pods():
    before, after = rendered("least"), Release.of({"router": {"replicas": 3}})
    changed = [r for r in ROLES if before.workload(r)["template"] != after.workload(r)["template"]]
    assert changed == ["frontend", "router", "verifier", "drafter"]


def test_network_policies_admit_only_what_a_role_needs():
    release = rendered("most")
    outward = {"router": {2379, 12379}, "verifier": {2379, 12379}, "cache": {8333}}
    for role in ROLES:
        policy = release.find(["NetworkPolicy"], role)["spec"]
        assert release.roles_of(policy["podSelector"]["matchLabels"]) == [role]
        assert policy["policyTypes"] == ["Ingress", "Egress"]
        (ingress,) = policy["ingress"]  # none for metrics: a rule without peers would admit all
        assert ingress["ports"] == [{"port": 8080 if role == "frontend" else 9443}]
        if role != "frontend":
            ours, operators = ingress["from"]
            assert release.roles_of(ours["podSelector"]["matchLabels"]) == list(ROLES)
            assert operators == OPERATORS
        anywhere = {p["port"] for r in policy["egress"] if "to" not in r for p in r["ports"]}
        assert anywhere == {53, 4317} | outward.get(role, set())


def test_prometheus_finds_every_gateway():
    release = rendered("most")
    monitor = release.find(["PodMonitor"])
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert release.roles_of(monitor["spec"]["selector"]["matchLabels"]) == list(ROLES)
    assert [endpoint["port"] for endpoint in monitor["spec"]["podMetricsEndpoints"]] == ["metrics"]
    for role in ROLES:
        rules = rendered("least").find(["NetworkPolicy"], role)["spec"]["ingress"]
        assert [{"port": 9090}] in [rule["ports"] for rule in rules]


@pytest.mark.parametrize(
    ("values", "release", "complaint"),
    [
        ({"etcd": {"endpoints": []}}, RELEASE, "Set etcd.endpoints"),
        ({"etcd": {"endpoints": ["https://a:2379"]}}, RELEASE, "endpoints/0"),
        ({"models": {"volume": None}}, RELEASE, "Set models.volume"),
        ({"api": {"keysSecret": ""}}, RELEASE, "Set api.keysSecret"),
        ({"store": {"endpoint": "https://s3.example"}}, RELEASE, "Set store.location"),
        ({"verifier": {"replica": 3}}, RELEASE, "'replica' not allowed"),
        ({"router": {"replicas": 0}}, RELEASE, "router/replicas"),
        ({"models": {"extra": {"A_b": {}}}}, RELEASE, "'A_b' not allowed"),
        ({"models": {"extra": {"a": {"verifiers": 2}}}}, RELEASE, "'verifiers' not allowed"),
        ({"models": {"extra": {"a" * 39: {}}}}, RELEASE, "Shorten the key models.extra.aaa"),
        ({"models": {"extra": {"a": {"name": "x"}, "b": {"name": "x"}}}}, RELEASE, "called x"),
        ({"api": {"name": "x"}, "models": {"extra": {"a": {"name": "x"}}}}, RELEASE, "called x"),
        ({"shards": {"b": ["b.example:9443"]}}, RELEASE, "shards/b/0"),
        ({}, "a.b", "goes into host names"),
    ],
)
def test_wrong_values_are_refused_by_name(values, release, complaint):
    done = attempt(*chart.template(values, release))
    assert done.returncode != 0
    assert complaint in done.stderr


def _file(release, role):
    return tomllib.loads(release.find(["ConfigMap"], role)["data"]["sdcp.toml"])


def test_only_verifiers_get_vllms_image_and_its_gpus():
    (target,), (draft,) = (
        rendered("vllm").pod(r)["initContainers"] for r in ("verifier", "drafter")
    )
    assert ("sdcp-vllm" in target["image"], "sdcp-triton" in draft["image"]) == (True, True)
    assert target["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert "NVIDIA_VISIBLE_DEVICES" not in str(target["env"]), "its GPUs are hidden"
