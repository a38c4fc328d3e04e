"""Which models `sdcp up` starts after `sdcp model` has changed those of an earlier run."""

import pytest

from sdcp.cluster.local.saved_models import SavedModels, recall, settings_for
from sdcp.cluster.settings.config import DEFAULT_TARGET, LocalModel
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "models.json"


@pytest.fixture
def up(file):
    """A function that starts with these settings, makes the changes, and gives what it started."""

    def up(changes=None, name=None, **local):
        settings = load_config(None, {"local": local} | ({"api.name": name} if name else {}))
        saved, note = recall(file, settings)
        started = {m.served_name: m for m in settings_for(saved, settings).local_models()}
        for own, target in (changes or {}).items():
            saved = saved.with_change(own, target and LocalModel(name=own, target=target))
        saved.write(file)
        return started, note

    return up


def targets(started):
    return {name: model.target for name, model in started.items()}


FIRST = {"target": "a", "precision": "int8", "models": [{"target": "b"}, {"target": "c"}]}


@pytest.mark.parametrize("settings", [FIRST, {}])
def test_changes_hold_under_the_same_settings_or_none(up, settings):
    up({"b": "b2", "c": None, "d": "d"}, **FIRST)
    for _ in range(2):
        started, note = up(**settings)
        assert targets(started) == {"a": "a", "b": "b2", "d": "d"}
        assert [model.precision for model in started.values()] == ["int8", "exact", "exact"]
        assert "keeps the model b (b2) and the removal of c and the model d (d)." in note


@pytest.mark.parametrize("others", [{"target": "z"}, {"target": "a", "name": "z"}, {"name": "z"}])
def test_settings_that_name_other_models_win_and_say_what_is_dropped(up, others):
    up({"a": None, "b": "b2"}, target="a")
    started, note = up(**others)
    assert list(started) == ["z"]
    assert "drops the removal of a and the model b (b2)." in note
    started, note = up()
    assert (list(started), note) == ([DEFAULT_TARGET], "")


@pytest.mark.parametrize("changes", [{"b": "b"}, {"a": "a2", "b": "b"}, {"b": "b", "a": None}])
def test_a_new_flag_is_honoured_beside_the_changes(up, changes):
    up(changes, target="a")
    started, _ = up(verifiers=3, devices=["cpu"])
    assert targets(started) == {name: own for name, own in ({"a": "a"} | changes).items() if own}
    assert next(iter(started.values())).verifiers == 3
    assert {tuple(model.devices) for model in started.values()} == {("cpu",)}


def test_an_unchanged_flag_does_not_override_a_later_change(up):
    up({"a": "a2"}, target="a", precision="int8")
    assert up(target="a", precision="int8")[0]["a"].precision == "exact"


def test_the_next_start_may_be_in_another_folder(up, tmp_path, monkeypatch):
    (folder := tmp_path / "here/a").mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    up({"b": "b"}, target="a")
    monkeypatch.chdir(tmp_path)
    assert targets(up()[0]) == {"a": str(folder), "b": "b"}


def test_a_file_of_a_later_version_is_refused_by_name(up, file):
    up({"b": "b"})
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match=r"models\.json is damaged, or from a later release"):
        SavedModels.read(file)
