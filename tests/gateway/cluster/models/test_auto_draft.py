"""`--draft auto`, with a tiny model in place of the known siblings."""

import pytest

from sdcp.cluster.models import auto_draft
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.settings.config import Local
from tests import own_models, tiny_models

LARGE = {"num_hidden_layers": 5}


@pytest.fixture
def sibling(tmp_path, monkeypatch):
    folder = str(tiny_models.build(tmp_path / "sibling"))
    monkeypatch.setattr(auto_draft, "_SIBLINGS", {("llama", tiny_models.VOCAB): folder})
    return folder


def test_a_fine_tune_of_any_name_gets_its_familys_small_model(sibling, tmp_path):
    base = tiny_models.build(tmp_path / "base", **LARGE)
    models = check_models(Local(target=str(own_models.saved_again(base, tmp_path / "mine"))))
    assert models.local.drafts == [sibling]
    assert models.notes == [f"Drafting with {sibling}, a small model of the target's family."]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architecture": "qwen2"} | LARGE, "no small model of the target's family is known"),
        ({}, "not much smaller than the target"),
        (LARGE, "it has another vocabulary"),
    ],
)
def test_any_other_target_drafts_from_the_suffix_index(sibling, tmp_path, options, reason):
    target = tiny_models.build(tmp_path / "target", **options)
    if "vocabulary" in reason:
        target = own_models.with_ids_reversed(target, tmp_path / "other")
    models = check_models(Local(target=str(target)))
    assert models.local.drafts == ["lookup"]
    assert reason in models.notes[0]
