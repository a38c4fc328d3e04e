"""A second start skips transformers and the weights' digest, and gives the same model."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from sdcp_models.backends.cpu import loading as cpu
from sdcp_models.backends.cpu.weights.llama_weights import LlamaWeights
from sdcp_models.checkpoints import start_cache
from sdcp_models.checkpoints.checkpoint import file_digest
from sdcp_models.checkpoints.derived import derived_path
from sdcp_models.checkpoints.start_cache import StartCache
from sdcp_models.loading import load as loading
from tests import tiny_models
from tests.models.backends.test_runners import LLAMA_SHAPED, logits_of, random_tokens
from tests.models.client import Client


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads a model, and says whether transformers read it."""
    reads, read = [], cpu.read_model
    monkeypatch.setattr(cpu, "read_model", lambda *args: reads.append(1) or read(*args))

    def start(folder, **options):
        reads.clear()
        options = {"kv_mb": 1, "start_cache": str(tmp_path / "cache")} | options
        return loading.load(str(folder), **options), bool(reads)

    return start


def assert_same(one, other):
    assert Client(one).info() == Client(other).info()
    assert torch.equal(*(logits_of(model, random_tokens(100)) for model in (one, other)))


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"quantize": True}], ids=str)
@pytest.mark.parametrize("name", LLAMA_SHAPED)
def test_a_second_start_gives_the_same_model(tiny, start, name, options):
    architecture, shape = LLAMA_SHAPED[name]
    (first, was_slow), (second, is_slow) = (
        start(tiny(architecture, **shape), **options) for _ in range(2)
    )
    assert (was_slow, is_slow) == (True, False)
    assert_same(first, second)


def test_a_second_start_never_imports_transformers(tiny, start, tmp_path):
    start(tiny())
    code = "import sys; from sdcp_models.loading.load import load; "
    code += "load(sys.argv[1], kv_mb=1, start_cache=sys.argv[2]); "
    code += "print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tiny(), tmp_path / "cache"]) == (
        b"False\n"
    )


def change_weights_in_place(folder):
    file = folder / "model.safetensors"
    before, tensors = file.stat(), load_file(file)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.embed_tokens.weight"][200] += 1
    save_file(tensors, folder / "changed", {"format": "pt"})
    file.write_bytes((folder / "changed").read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def widen_the_window(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"sliding_window": 40', '"sliding_window": 80'))


@pytest.mark.parametrize("change", [change_weights_in_place, widen_the_window])
def test_a_changed_checkpoint_is_tried_and_named_anew(tmp_path, start, monkeypatch, change):
    monkeypatch.setattr(start_cache, "_SETTLED_S", 0)
    folder = tiny_models.build(tmp_path / "model", "mistral", sliding_window=40)
    start(folder)
    change(folder)
    model, is_slow = start(folder)
    assert is_slow
    assert_same(model, loading.load(str(folder), kv_mb=1))


def test_a_runner_whose_logits_differ_is_not_used(tiny, start, monkeypatch):
    first, _ = start(tiny())
    right = LlamaWeights.of_checkpoint
    monkeypatch.setattr(LlamaWeights, "of_checkpoint", lambda *a: right(*a[:3], 0.1, *a[4:]))
    second, is_slow = start(tiny())
    assert is_slow
    assert_same(first, second)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
def test_a_damaged_entry_is_written_again(tiny, start, tmp_path, damage):
    start(tiny())
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert [start(tiny())[1] for _ in range(2)] == [True, False]


def test_a_model_starts_without_a_usable_folder_or_the_fused_runner(tiny, start):
    assert start(tiny(), start_cache="/dev/null/cache")[1]
    assert [start(tiny("gpt2"))[1] for _ in range(2)] == [True, True]


def test_a_digest_is_kept_only_once_its_file_has_settled(tiny, tmp_path, monkeypatch):
    file, hashed = tmp_path / "weights", []
    shutil.copy(f"{tiny()}/model.safetensors", file)
    monkeypatch.setattr(start_cache, "file_digest", lambda f: hashed.append(f) or file_digest(f))
    for settled_s, expected in ((3600, 2), (0, 3)):
        monkeypatch.setattr(start_cache, "_SETTLED_S", settled_s)
        digests = {StartCache(tmp_path / "cache").file_digest(file) for _ in range(2)}
        assert (digests, len(hashed)) == ({file_digest(file)}, expected)


def test_a_folder_is_derived_again_from_a_file_replaced_by_one_of_its_size_and_time(tmp_path):
    folders = []
    for content in (b"first", b"other"):
        (new := tmp_path / "new").write_bytes(content)
        os.utime(new, (0, 0))
        folders.append(derived_path("lora", 1, [new.replace(tmp_path / "adapter")]))
    assert folders[0] != folders[1]
