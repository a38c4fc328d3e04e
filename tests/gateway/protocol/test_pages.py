"""A stored page opens only as what it was sealed as."""

import json
from pathlib import Path

import pytest

from sdcp.protocol.stored.pages import Seal
from sdcp.protocol.wire.problems import Malformed
from sdcp_models.interface.hashes import extend_page_hashes

TERMS = {"secret": b"secret", "model": b"model", "kv_format": "format"}
SEAL, PAGE, CONTENT = Seal(**TERMS), b"name", bytes(range(64))
BODY = SEAL.close(PAGE, CONTENT)


def test_a_version_1_page_is_found_and_opens():
    """Never regenerate the file."""
    names = []
    extend_page_hashes(names, "scope", range(40), 16)
    stored = Path(__file__).with_name("page_v1") / SEAL.object_name(names[1])
    assert SEAL.open(names[1], stored.read_bytes()) == CONTENT


def test_no_damage_yields_other_content():
    flipped = (BODY[:at] + bytes([BODY[at] ^ 1]) + BODY[at + 1 :] for at in range(len(BODY)))
    for damaged in (*flipped, *(BODY[:at] for at in range(len(BODY)))):
        with pytest.raises(Malformed):
            SEAL.open(PAGE, damaged)


def test_a_shape_that_no_array_can_have_is_only_malformed():
    header = json.dumps({"kv": {"dtype": "U8", "shape": [1] * 70, "data_offsets": [0, 1]}}).encode()
    with pytest.raises(Malformed):
        SEAL.open(PAGE, len(header).to_bytes(8, "little") + header + b"x")


def test_a_page_cannot_stand_in_for_another():
    with pytest.raises(Malformed, match="digest"):
        SEAL.open(b"other", BODY)


@pytest.mark.parametrize("change", [{"secret": b""}, {"model": b"other"}, {"kv_format": "other"}])
def test_another_secret_model_or_format_neither_finds_nor_forges_it(change):
    other = Seal(**TERMS | change)
    assert other.object_name(PAGE) != SEAL.object_name(PAGE)
    with pytest.raises(Malformed, match="digest"):
        SEAL.open(PAGE, other.close(PAGE, CONTENT))
