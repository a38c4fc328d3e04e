"""A cluster's file, and what is said of a wrong setting."""

import re
from pathlib import Path

import pytest

from sdcp.cluster.admin.instances import described_in
from sdcp.cluster.settings import loading
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

GUIDE = (Path(__file__).parents[4] / "docs/deployment.md").read_text()
(EXAMPLE,) = re.findall(r"```toml\n(version = 1.*?)```", GUIDE, re.DOTALL)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "cluster.toml"
    path.write_text(EXAMPLE, encoding="utf-8-sig", newline="\r\n")
    return path


def test_the_guides_file_gives_each_instance_what_its_role_needs(file):
    instances = {instance.name: instance for instance in described_in(file)}
    for instance in instances.values():
        instance.config.check_needs(instance.role)
        assert instance.config.routers == ["https://10.0.0.1:9001", "https://10.0.0.2:9001"]
        assert instance.config.caches == ["https://10.0.0.3:9004"]
    assert list(instances["verifier-1"].config.mutual_tls()) == ["gateway", "etcd", "triton"]
    assert list(instances["drafter-1"].config.mutual_tls()) == ["gateway", "triton"]
    assert instances["cache-1"].config.store.location == "s3://sdcp/pages/cache-1"
    assert instances["cache-1"].config.store.answers == "s3://sdcp/pages"


@pytest.mark.parametrize("role", [Role.VERIFIER, Role.DRAFTER])
def test_a_triton_on_another_machine_needs_tls_or_the_operators_word(file, role):
    file.write_text(re.sub(r"(?m)^(triton\.)?tls = .*(target|draft)/ca\.pem.*$", "", EXAMPLE))

    def check(**triton):
        load_config(file, {"triton": triton}, role, f"{role}-1").check_needs(role)

    for remote in ("10.0.0.1:8001", "triton:8001", "127.0.0.1.example:8001"):
        with pytest.raises(UserError, match=r"triton\.tls.*triton\.allow_plaintext"):
            check(address=remote)
        check(address=remote, allow_plaintext=True)
    for own in ("127.0.0.1:8001", "[::1]:8001", "localhost:8001"):
        check(address=own)


def test_a_draining_shard_must_be_a_listed_one(file):
    flags = {"shards": {"b": ["https://b:1"]}, "draining_shards": ["b"]}
    load_config(file, flags, Role.FRONTEND).check_needs(Role.FRONTEND)
    misspelt = load_config(file, flags | {"draining_shards": ["B"]}, Role.FRONTEND)
    with pytest.raises(UserError, match="draining_shards names 'B'"):
        misspelt.check_needs(Role.FRONTEND)


def test_flags_beat_variables_which_beat_a_table_which_beats_the_shared_settings(file, monkeypatch):
    shared = "[limits]\nsessions = 1\nrequests = 1\nchoices = 1\ncache_mb = 1\n"
    own = "[instances.router-2.limits]\nrequests = 2\nchoices = 2\ncache_mb = 2\n"
    file.write_text(EXAMPLE + shared + own)
    monkeypatch.setenv("SDCP_LIMITS", '{"choices": 3, "cache_mb": 3}')
    limits = load_config(file, {"limits": {"cache_mb": 4}}, Role.ROUTER, "router-2").limits
    assert (limits.sessions, limits.requests, limits.choices, limits.cache_mb) == (1, 2, 3, 4)


def test_a_flag_may_give_what_a_table_lacks(file):
    file.write_text(EXAMPLE.replace('triton = { address = "10.0.0.1:8001" }', ""))
    with pytest.raises(UserError, match=r"instances\.verifier-1\.triton\.address: this is needed"):
        load_config(file, {}, Role.VERIFIER, "verifier-1")
    triton = load_config(file, {"triton": {"address": "a:1"}}, Role.VERIFIER, "verifier-1").triton
    assert (triton.address, str(triton.tls.ca)) == ("a:1", "target/ca.pem")
    assert str(load_config(file, {}, Role.DRAFTER, "drafter-1").triton.tls.ca) == "draft/ca.pem"


def test_an_origin_is_read_as_a_browser_would_send_it(file):
    typed = ["HTTPS://App.Example/", " https://app.example:443", "http://localhost:443", "*"]
    file.write_text(EXAMPLE.replace("[api]", f"[api]\ncors_origins = {typed}"))
    origins = load_config(file, {}, Role.FRONTEND).api.cors_origins
    assert origins == ["https://app.example", "https://app.example", "http://localhost:443", "*"]


def test_a_drafter_by_lookup_inherits_no_triton(file):
    table = 'role = "drafter"\nuri = "https://a"\nlookup_tokenizer = "m"\ntls = {cert="c", key="k"}'
    file.write_text(f"{EXAMPLE}[instances.quoter]\n{table}")
    assert load_config(file, {}, Role.DRAFTER, "quoter").triton is None


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("endpoints =", "endpionts =", "etcd.endpionts: there is no such .* mean endpoints"),
        ("{ address", "{ adress", "instances.verifier-1.triton.adress: .* mean address"),
        ('"drafter"', '"draftr"', "instances.drafter-1.role: .* mean drafter"),
        ('role = "cache"', "", "instances.cache-1.role: this is needed"),
        ("[api]", "[api]\ncache_scope = 'keys'", "api.cache_scope: .* mean key"),
        ("[api]", "[api]\nsessions = 3", r"api.sessions: .* belongs in \[limits\]"),
        ("[api]", "[api]\ncors_origins = ['a.example']", "api.cors_origins.0: .* form https://"),
        ("[api]", "[api]\nport = 'eighty'", "api.port: .* integer, not 'eighty'"),
        ("https://10.0.0.2:9001", "https://10.0.0.1:9001", "instances.router-2.uri: router-1 has"),
        ("https://10.0.0.2:9001", "10.0.0.2:9001", "instances.router-2.uri: a base URI"),
        ("[instances.operator]", "[instance.operator]", "instance: .* mean instances"),
    ],
)
def test_a_fault_anywhere_in_the_file_is_placed(file, old, new, words):
    file.write_text(EXAMPLE.replace(old, new, 1))
    with pytest.raises(UserError, match=f"cluster.toml, {words}"):
        load_config(file, {}, Role.FRONTEND)


def test_every_fault_is_reported_at_once(file, monkeypatch):
    text = EXAMPLE.replace("[api]", "[api]\nport = 'eighty'\nhots = 'a'")
    file.write_text(text.replace('"drafter"', '"draftr"').replace("{ address", "{ adress", 1))
    monkeypatch.setenv("SDCP_LIMITS__SESIONS", "3")
    with pytest.raises(UserError) as refusal:
        load_config(file, {"routers": ["r"]}, Role.FRONTEND)
    places = {line.split(": ")[0].split(", ")[-1] for line in str(refusal.value).splitlines()}
    assert places == {
        *("api.port", "api.hots", "instances.drafter-1.role", "instances.verifier-1.triton.adress"),
        *("SDCP_LIMITS__SESIONS", "--router"),
    }


def test_a_fault_in_a_variable_or_a_flag_is_not_blamed_on_the_file(file, monkeypatch, caplog):
    with pytest.raises(UserError, match=r"^--router: a base URI"):
        load_config(file, {"routers": ["r"]}, Role.CACHE)
    with pytest.raises(UserError, match=r"^--tls-key: this is needed"):
        load_config(None, {"api.tls.cert": "c"})
    monkeypatch.setenv("SDCP_LIMITS__SESIONS", "3")
    monkeypatch.setenv("SDCP_ROUTRES", "[]")
    monkeypatch.setenv("SDCP_ROUTER_SERVICE_HOST", "set by Kubernetes")
    loading._warn_of_misspelt_variables.cache_clear()
    with pytest.raises(UserError, match=r"^SDCP_LIMITS__SESIONS: .* mean sessions"):
        load_config(file, {}, Role.CACHE)
    assert caplog.messages == ["SDCP_ROUTRES is not a setting. Did you mean SDCP_ROUTERS?"]
    monkeypatch.setenv("SDCP_CACHES", "https://a")
    with pytest.raises(UserError, match=r"^SDCP_CACHES: .* JSON"):
        load_config(None)


@pytest.mark.parametrize(
    ("name", "words"),
    [(None, "--instance: verifier-1, verifier-2"), ("verifer-2", "Did you mean verifier-2")],
)
def test_an_instance_is_never_guessed(file, name, words):
    with pytest.raises(UserError, match=words):
        load_config(file, {}, Role.VERIFIER, name)
