"""The chart with further models, further shards and the operator's pod."""

import os
from unittest import mock

import kubernetes_validate
import pytest

from sdcp.app.gateway import check_settings
from sdcp.cluster.models import repository
from sdcp.cluster.settings.config import Local
from sdcp.cluster.settings.loading import load_config
from sdcp.protocol.wire.identifiers import Role
from tests.deploy import chart
from tests.deploy.chart import NAMESPACE, RELEASE, ROLES, Release
from tests.deploy.containers import (
    DEPLOY,
    attempt,
    authority,
    empty_model,
    host_names,
    outside,
    run,
    weights_by_name,
    weights_in,
)

pytestmark = pytest.mark.xdist_group("helm")

MAKE_SECRETS = DEPLOY / "helm" / "make-secrets"
GPU = {"limits": {"nvidia.com/gpu": 1}}
SHARDS = {"b": ["https://b-router-0.b.other.svc.cluster.local:9443"], "c.d": ["https://c:7443"]}
VALUES = {
    "api": {"name": "first"},
    "verifier": {"replicas": 3, "nodeSelector": {"gpu": "a"}, "triton": {"resources": GPU}},
    "models": {
        "extra": {
            "coder": {"name": 'a "coder"', "verifier": {"replicas": 2}, "drafter": {"replicas": 1}},
            "next-1": {},
            "small": {
                "name": "small",
                "volume": {"persistentVolumeClaim": {"claimName": "small"}},
                "verifier": {"nodeSelector": {}, "triton": {"image": "own", "resources": {}}},
            },
        }
    },
    "shards": SHARDS,
    "drainingShards": ["b"],
    "operator": {"enabled": True},
}
FURTHER = ("verifier-coder", "drafter-coder", "verifier-next-1", "verifier-small")


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    folders = {"first": root / "shared", "small": root / "own"}
    folders |= {model: root / "shared/extra" / model for model in ("coder", "next-1")}
    for model, folder in folders.items():
        repository.build(folder, Local(target=str(empty_model(root / model)), drafts=["lookup"]))
    return folders


@pytest.fixture(scope="module", params=["", "cert-manager"])
def release(request, repositories):
    values = VALUES | {"certificates": {"issuer": {"name": request.param}}}
    claims = {"sdcp-models": repositories["first"], "small": repositories["small"]}
    return Release(Release.of(values).objects, claims)


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    models = " ".join(VALUES["models"]["extra"])
    made = run(MAKE_SECRETS, folder / "pki", RELEASE, NAMESPACE, PODS="2", MODELS=models)
    own = {secret["metadata"]["name"]: chart.decoded(secret) for secret in chart.documents(made)}
    etcd = chart.tls_secret(folder / "etcd", "client", "https://client.example")
    return own | {"sdcp-etcd": etcd, "sdcp-api-keys": {"keys.txt": "key\n"}}


def test_the_manifests_fit_the_schemas(release):
    for manifest in release.objects:
        kubernetes_validate.validate(manifest, "1.29", strict=True)


def test_a_models_gateways_join_the_cluster_with_its_repository(
    release, repositories, secrets, tmp_path
):
    router = release.start("router", f"{RELEASE}-router-0", secrets, tmp_path)
    assert {*FURTHER} <= {*release.roles_of(release.find(["Service"])["spec"]["selector"])}
    for component in FURTHER:
        pod, (role, _, model) = f"{RELEASE}-{component}-1", component.partition("-")
        settings = release.start(component, pod, secrets, tmp_path)
        host = f"{pod}.{release.workload(component)['serviceName']}.{NAMESPACE}.svc.cluster.local"
        assert (settings.uri, host_names(settings.tls.cert)) == (f"https://{host}:9443", [host])
        assert (settings.name, settings.routers) == (router.name, router.routers)
        assert authority(settings.tls.cert) == authority(router.tls.cert)
        assert (settings.etcd is not None) == (role == "verifier")
        (triton,) = release.pod(component)["initContainers"]
        (mount,) = [m for m in triton["volumeMounts"] if m["mountPath"] == "/models"]
        assert release.claimed(component, mount) == repositories[model]


def test_front_ends_and_the_operator_know_the_named_models_and_can_read_all(
    release, repositories, secrets, tmp_path
):
    frontend = release.start("frontend", "frontend-pod", secrets, tmp_path)
    variables, mounts = release.container("operator", "operator-pod", secrets, tmp_path)
    with mock.patch.dict(os.environ, {k: outside(v, mounts) for k, v in variables.items()}):
        operator = load_config(mounts["/config"] / "sdcp.toml")
    check_settings(Role.OPERATOR, operator)
    assert operator.routers == frontend.routers
    assert frontend.draining_shards == ["b"]
    named = {"first": "first", 'a "coder"': "coder", "small": "small"}
    for settings in (frontend, operator):
        assert settings.shards == SHARDS
        assert weights_by_name(settings.api) == {
            name: weights_in(repositories[model]) for name, model in named.items()
        }
    # `sdcp model add` gives front ends the path at which the operator read the tokenizer.
    for role in ("frontend", "operator"):
        (gateway,) = release.pod(role)["containers"]
        claimed = {m["mountPath"]: release.claimed(role, m) for m in gateway["volumeMounts"]}
        assert (claimed["/models"] / "extra/next-1" / repository.TOKENIZER).is_dir()
        assert claimed["/extra/small"] == repositories["small"]


def test_a_model_inherits_all_but_the_replicas_and_replaces_values_whole(release):
    assert [release.workload(c).get("replicas") for c in FURTHER] == [2, 1, None, None]
    coder, small = release.pod("verifier-coder"), release.pod("verifier-small")
    assert (coder["nodeSelector"], small["nodeSelector"]) == ({"gpu": "a"}, {})
    (first,), (coder,), (small,) = (
        pod["initContainers"] for pod in (release.pod("verifier"), coder, small)
    )
    assert (coder["image"], coder["resources"]) == (first["image"], first["resources"])
    assert (small["image"], small["resources"]) == ("own", {})
    assert small["startupProbe"] == first["startupProbe"]


def test_each_workload_has_its_own_selector_and_policy(release):
    for component in (*ROLES, *FURTHER, "operator"):
        policy = release.find(["NetworkPolicy"], component)["spec"]
        for selector in (release.workload(component)["selector"], policy["podSelector"]):
            assert release.roles_of(selector["matchLabels"]) == [component]
        anywhere = {p["port"] for r in policy["egress"] if "to" not in r for p in r["ports"]}
        calls_shards = component in ("frontend", "operator")
        assert anywhere & {9443, 7443} == ({9443, 7443} if calls_shards else set())
    for component in FURTHER:
        own, first = (
            release.find(["NetworkPolicy"], name)["spec"] | {"podSelector": None}
            for name in (component, component.partition("-")[0])
        )
        assert own == first
    assert release.find(["NetworkPolicy"], "operator")["spec"]["ingress"] == []


@pytest.mark.parametrize(
    ("values", "restarted"),
    [
        ({"models": {"extra": {"a": {"drafter": {}}}}, "operator": {"enabled": True}}, []),
        ({"models": {"extra": {"a": {"name": "a"}}}}, ["frontend"]),
        ({"verifier": {"triton": {"resources": GPU}}}, ["frontend", "verifier"]),
        ({"shards": SHARDS}, ["frontend"]),
        ({"shards": SHARDS, "drainingShards": ["b"]}, ["frontend"]),
        # As after `helm upgrade --reuse-values` from a chart that had none of these.
        ({"models": {"extra": None}, "shards": None, "operator": None}, []),
    ],
)
def test_an_upgrade_restarts_only_what_it_concerns(values, restarted):
    before, after = Release.of({}), Release.of(values)
    assert [role for role in ROLES if before.workload(role) != after.workload(role)] == restarted
    for role in ROLES:  # Kubernetes refuses a change to these.
        assert after.workload(role)["selector"]["matchLabels"] == {
            "app.kubernetes.io/name": "sdcp",
            "app.kubernetes.io/instance": RELEASE,
            "app.kubernetes.io/component": role,
        }


def test_another_release_admits_these_front_ends_to_its_routers_and_verifiers(release):
    labels = {"app.kubernetes.io/instance": RELEASE}
    peer = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}},
        "podSelector": {"matchLabels": labels},
    }
    assert {"frontend", "operator"} <= set(release.roles_of(labels))
    shard = Release.of(VALUES | {"networkPolicy": {"operatorsFrom": [peer]}})
    for component in ("router", "verifier", "verifier-coder"):
        rules = shard.find(["NetworkPolicy"], component)["spec"]["ingress"]
        assert [rule["ports"] for rule in rules if peer in rule["from"]] == [[{"port": 9443}]]


def test_make_secrets_refuses_a_key_that_the_chart_would(tmp_path):
    done = attempt(MAKE_SECRETS, tmp_path / "pki", RELEASE, NAMESPACE, MODELS="a,b")
    assert (done.returncode, done.stdout) == (1, "")
    assert "a,b is not a key of models.extra" in done.stderr
