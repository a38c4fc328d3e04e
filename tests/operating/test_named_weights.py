"""Which weights a front end's settings name."""

import shutil
from hashlib import sha256

from sdcp.cluster import repository
from sdcp.cluster.config import Api, Local
from sdcp.cluster.named_weights import named_digest
from sdcp_models.interface.checkpoint import Checkpoint


def test_the_digest_comes_from_the_setting_the_manifest_or_the_weights(tmp_path):
    def named(folder, **settings):
        return named_digest(Api(**settings), Checkpoint.locate(str(folder), weights=False))

    model, built, digest = tmp_path / "model", tmp_path / "built", sha256(b"{}").digest()
    model.mkdir()
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        (model / file).write_text("{}")
    repository.build(built, Local(target=str(model), drafts=["lookup"], devices=["cpu"]))
    copy = shutil.copytree(built / repository.TOKENIZER, tmp_path / repository.TOKENIZER)

    assert named(model) == named(built / repository.TOKENIZER) == digest
    assert named(copy) is named(model, name="a-fine-tune") is None
    assert (
        named(copy, model_digest="ab" * 32) == named(model, model_digest="ab" * 32) == b"\xab" * 32
    )
