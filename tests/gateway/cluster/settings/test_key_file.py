"""The file of API keys, as it changes under a front end."""

import threading
from types import SimpleNamespace

import pytest

from sdcp.cluster.admin.instances import Instance
from sdcp.cluster.doctor.gateway import check_files
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.settings import key_file
from sdcp.cluster.settings.api_security import read_keys
from sdcp.cluster.settings.config import Api, Config
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime import metrics
from sdcp.tenancy.tenants import parse_key_list


@pytest.fixture
def followed(tmp_path, monkeypatch):
    """Time passes only in `wait`, which looks at the file twice a second."""
    state = SimpleNamespace(s=0.0, file=tmp_path / "keys")
    monkeypatch.setattr(key_file, "keep_looking", lambda _: None)
    monkeypatch.setattr(key_file, "time", SimpleNamespace(monotonic=lambda: state.s))
    state.file.write_text("gone\nkept\nlimited requests_per_minute=60\n")
    keys = key_file.FollowedKeys(state.file, lambda tenants: setattr(state, "keys", tenants))

    def wait(seconds):
        for _ in range(round(2 * seconds)):
            state.s += 0.5
            keys.look()
        return sorted(state.keys)

    state.wait = wait
    return state


def faulty_lines():
    (family,) = metrics.api_keys_fault.collect()
    return [sample.labels["line"] for sample in family.samples if sample.value]


@pytest.mark.parametrize(
    "bad",
    [
        b"limited requests_per_minut=60",
        b"limited models=caf\xe9",
        b"limited operator=yes",
        b"limited\0",
        b"models=",
    ],
)
def test_a_bad_line_grants_nothing_and_stops_no_removal(followed, bad):
    followed.file.write_bytes(b"kept # caf\xe9\n" + bad + b"\nnew\n")
    assert (followed.wait(1), faulty_lines()) == (["kept", "new"], ["2"])
    followed.file.write_text("kept\n")
    assert (followed.wait(1), faulty_lines()) == (["kept"], [])


@pytest.mark.parametrize("second", ["a models=x", "a modls=x"])
def test_a_key_whose_lines_disagree_gets_the_rights_of_neither(followed, second):
    followed.file.write_text(f"a\n{second}\nkept\n")
    assert (followed.wait(1), faulty_lines()) == (["kept"], ["2"])


@pytest.mark.parametrize("fate", ["emptied", "deleted"])
def test_a_file_with_nothing_to_read_revokes_every_key(followed, fate):
    followed.file.write_text("") if fate == "emptied" else followed.file.unlink()
    assert (followed.wait(6), faulty_lines()) == ([], ["all"])
    followed.file.write_text("kept\n")
    assert (followed.wait(1), faulty_lines()) == (["kept"], [])


def test_a_rewrite_locks_nobody_out_and_lifts_no_limit(followed):
    before = followed.keys
    for text, seconds in (("", 3), ("gone\nkept\nlimited", 0.5)):
        followed.file.write_text(text)
        followed.wait(seconds)
        assert followed.keys == before


def test_a_thread_follows_the_file(tmp_path):
    (file := tmp_path / "keys").write_text("gone\n")
    changed = threading.Event()
    keys = key_file.FollowedKeys(file, lambda tenants: "new" in tenants and changed.set())
    file.write_text("new\n")
    assert changed.wait(10), keys


def test_doctor_names_each_bad_line_and_a_front_end_can_still_restart(tmp_path):
    (file := tmp_path / "keys").write_text("kept\nsecret nme=x\n\nsecret2 name=\n")
    config, report = Config(api=Api(keys_file=file)), Report()
    check_files(report, Instance("front", Role.FRONTEND, config, surely_here=True))
    (text,) = (f.text for f in report.findings if f.level == "FAULT" and str(file) in f.text)
    assert ("line 2:" in text, "line 4:" in text, "secret" in text) == (True, True, False)
    assert list(read_keys(config.api)) == ["kept"]


@pytest.mark.parametrize("field", ["name=x", "models=m", "concurrent_requests=1"])
def test_a_key_with_a_name_or_a_limit_is_no_operators_unless_it_says_so(field):
    keys = (
        parse_key_list(f"a {field}\nb").tenants.values(),
        parse_key_list(f"a {field} operator=true").tenants.values(),
    )
    assert [tenant.is_operator for own in keys for tenant in own] == [False, True, True]
