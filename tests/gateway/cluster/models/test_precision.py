"""What the commands make of `--precision`, short of starting a cluster."""

from types import SimpleNamespace

import pytest

from sdcp.cluster.models.advice import precision_note
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp_models.hardware import Cpu

ZEN_3 = Cpu("znver3", frozenset({"avx2"}))
ZEN_4 = Cpu("znver4", frozenset({"avx2", "avx512f", "avx512bf16", "avx512vnni"}))


def servers(precision, device="cpu", weight_bytes=3 << 30):
    local = {"target": "big", "drafts": ["small"], "precision": precision, "devices": [device]}
    checkpoint = SimpleNamespace(
        name="big",
        weight_bytes=lambda: weight_bytes,
        is_gguf=lambda: False,
        head_method=lambda: None,
        config=dict,
    )
    return model_servers(
        load_config(None, {"local": local}).local, dict.fromkeys(["big", "small"], checkpoint)
    )


def test_a_precision_is_the_targets_alone_and_puts_it_on_the_cpu():
    chosen = [(server.precision, server.device) for server in servers("int8", "auto")]
    assert chosen == [("int8", "cpu"), ("exact", "auto")]


@pytest.mark.parametrize(
    ("precision", "device", "words"),
    [("int8", "cuda:1", "int8 is for a CPU"), ("int4", "cpu", "bf16")],
)
def test_a_precision_that_cannot_be_had_is_refused(precision, device, words):
    with pytest.raises(UserError, match=words):
        servers(precision, device)


@pytest.mark.parametrize(
    ("precision", "cpu", "words"),
    [
        ("exact", ZEN_3, "int8 would be much faster"),
        ("bf16", ZEN_3, "no bfloat16 dot products"),
        ("int8", ZEN_3, "no VNNI"),
    ],
)
def test_advice(precision, cpu, words):
    assert words in precision_note(servers(precision)[0], cpu)


def test_there_is_no_advice_where_nothing_would_be_gained():
    assert precision_note(servers("int8")[0], ZEN_4) is None
    assert precision_note(servers("exact", "cuda")[0], ZEN_4) is None
    assert precision_note(servers("exact", weight_bytes=1 << 20)[0], ZEN_4) is None
