"""What is particular to GGUF files and llama.cpp."""

import importlib.metadata
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from sdcp.cluster.models import repository
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp_models.backends.llamacpp import library, repacking
from sdcp_models.backends.runner import LoadOptions, Span
from sdcp_models.checkpoints.checkpoint import file_digest
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.engines import models
from tests.engines.test_contract import TEXT, scoring
from tests.models.client import Client, verify

pytestmark = pytest.mark.xdist_group("llamacpp")


def test_the_tokenizer_template_and_stop_tokens_come_from_the_file(tiny):
    """Its vocabulary is padded, and it still suits a drafter in another format."""
    file = str(models.to_gguf(tiny(padded_vocab=320)))
    checkpoint = check_models(Local(target=file, drafts=[str(tiny())])).checkpoints[file]
    ours, original = Vocabulary(checkpoint.folder), Vocabulary(tiny())
    text = "<|im_start|>caf\u00e9  12<|im_end|>"
    assert (ours.size, ours.encode(text)) == (original.size, original.encode(text))
    assert ours.stop_tokens == [tiny_models.EOS - 2, tiny_models.EOS]
    assert (checkpoint.folder / "chat_template.jinja").read_text() == tiny_models.CHAT_TEMPLATE


def test_a_split_file_is_served_whole_from_a_built_repository(tmp_path):
    folder = models.build(tmp_path / "model")
    models.to_gguf(folder, split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    local = Local(target=str(second), drafts=["lookup"], engine_args="-ctk q8_0")
    manifest = repository.build(tmp_path / "built", local)
    first.unlink()
    with pytest.raises(UserError, match=f"its part {first.name} is missing"):
        check_models(local)
    model = load(str(tmp_path / "built/target/1/checkpoint"), kv_mb=1, engine_args="-ctk q8_0")
    built = manifest.models["target"]
    assert (model.weights_digest, model.tokenizer_digest) == (built.model, built.tokenizer)
    tiny_models.assert_greedy(folder, [1], [Client(model).call(verify("s", [], [1]))["token"]])
    assert "llama-cpp-python==" in (tmp_path / "built/requirements.txt").read_text()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda raw: b"<html>", "llama.cpp cannot load it .*magic"),
        (lambda raw: raw[: len(raw) // 2], "llama.cpp cannot load it .*(corrupt|incomplete)"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tiny, tmp_path, damage, reason):
    (file := tmp_path / "model.gguf").write_bytes(damage(models.to_gguf(tiny()).read_bytes()))
    with pytest.raises(ModelError, match=reason):
        load(str(file), kv_mb=1)


def test_a_replaced_file_is_read_again(tiny, tmp_path):
    file = tmp_path / "Model.GGUF"
    for source in (models.to_gguf(tiny()), models.to_gguf(tiny(), "Q8_0")):
        shutil.copyfile(source, file)
        assert find_checkpoint(str(file)).weights_digest() == file_digest(source)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"engine_args": "--ctx-size 9"}, "unrecognized arguments: --ctx-size"),
        ({"engine_args": "-ngl 9"}, "a GPU needs"),
        ({"device": "cuda"}, "a GPU needs"),
        ({"precision": "int8"}, "the precision int8 is the native engine's"),
        ({"engine": "native"}, "needs the engine llamacpp"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, options, reason):
    with pytest.raises(ModelError, match=reason):
        load(str(models.to_gguf(tiny())), kv_mb=1, **options)


def test_a_pool_that_would_change_the_rotary_factors_is_refused(tiny):
    file = str(models.to_gguf(tiny(longrope_from=1024)))
    with pytest.raises(ModelError, match="longrope, so kv_mb must be at least 1"):
        load(file, kv_mb=0.25)
    assert load(file, kv_mb=1).context > 1024


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.3.16")
    with pytest.raises(ModelError, match=r"needs llama-cpp-python 0\.3\.38, and not 0\.3\.16"):
        library.library.__wrapped__()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_a_quantised_row_is_the_same_in_a_round_and_alone(tiny, kind):
    runner = load(str(models.to_gguf(tiny(), kind)), kv_mb=1, threads=1).runner

    def rows(size):
        spans = [Span(TEXT[at : at + size], at, range(4), size) for at in range(0, 60, size)]
        return np.concatenate([runner.forward([span]) for span in spans])

    np.testing.assert_array_equal(rows(1), rows(5))


def test_pages_that_left_a_sliding_window_still_serve_a_rollback(tiny):
    """Other sessions take every cell that llama.cpp is willing to reuse."""
    file = models.to_gguf(tiny("gemma2", sliding_window=20, tie_word_embeddings=True))
    client = Client(load(str(file), kv_mb=1, threads=1))
    call = scoring("s", TEXT[:40], TEXT[40:41], [1, 2])
    client.call(verify("s", [], TEXT[:40]))
    expected = client.call(call)["logprobs"]
    client.call(verify("s", TEXT[:41], TEXT[41:200]))
    for other in range(20):
        client.call(verify("other", [], TEXT[other:][:200]))
    for row, again in zip(expected, client.call(call)["logprobs"], strict=True):
        np.testing.assert_allclose(again["values"], row["values"], atol=0.02)


@pytest.mark.parametrize(
    ("status", "difference", "is_draft", "repacks"),
    [(0, 0.0, False, True), (0, 1e-6, False, False), (0, 1.3, True, True), (-4, "", True, False)],
)
def test_weights_are_repacked_only_where_that_is_harmless(
    monkeypatch, status, difference, is_draft, repacks
):
    trial = SimpleNamespace(returncode=status, stdout=str(difference))
    monkeypatch.setattr(repacking, "run_module", lambda *_: trial)
    assert repacking.is_harmless("file", LoadOptions(1, quantize=is_draft)) == repacks
