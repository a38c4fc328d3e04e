"""The catalogue's limits, and what earlier releases stored. Never regenerate catalogue_v1."""

from pathlib import Path

import pytest

from sdcp.protocol.stored.catalogue import MAX_NAMES, MAX_TOKENIZERS, Catalogue, Version
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import TooLarge

VERSION = Version(model=bytes(32), tokenizer=bytes(32), source="folder", created=1)


def test_a_version_1_catalogue_opens_whole_and_is_changed_into_version_2():
    stored = Path(__file__).with_name("catalogue_v1").read_bytes()
    old = codec.decode(Catalogue, stored)
    assert codec.encode(old) == stored
    moved, gone = old.models
    assert [version.source for version in moved.versions] == ["b", "a"]
    assert (moved.current.chat_template, moved.drafters, gone.current) == ("t", None, None)
    new = codec.decode(Catalogue, codec.encode(old.with_version("new", VERSION)))
    assert (new.v, new.models[:2]) == (2, old.models)


def test_a_full_catalogue_refuses_another_model_and_remembers_every_removal():
    full = Catalogue()
    for number in range(MAX_NAMES):
        full = full.with_version(str(number), VERSION)
    with pytest.raises(TooLarge):
        full.with_version("more", VERSION)
    changed = full.with_version("own", None).with_version("7", None).with_version("more", VERSION)
    changed = codec.decode(Catalogue, codec.encode(changed))
    assert [changed.find(name).current for name in ("own", "7", "more")] == [None, None, VERSION]
    assert changed.with_version("7", None) == changed
    assert changed.find("never") is None


def family(number):
    return VERSION.model_copy(update={"tokenizer": number.to_bytes(32), "created": number})


def test_a_name_that_gives_up_its_place_leaves_its_tokenizer():
    catalogue = Catalogue().with_version("gone", family(1)).with_version("gone", None)
    for number in range(MAX_NAMES):
        catalogue = catalogue.with_version(str(number), VERSION)
    assert catalogue.find("gone").versions == []
    assert catalogue.versions_with(family(1).tokenizer) == [family(1)]


def test_the_newest_version_of_each_of_the_newest_tokenizers_is_kept():
    catalogue = Catalogue()
    for number in range(2 * MAX_TOKENIZERS):
        for source in ("old", "new"):
            version = family(number).model_copy(update={"source": source, "chat_template": "t"})
            catalogue = catalogue.with_version("name", version)
    kept = codec.decode(Catalogue, codec.encode(catalogue)).tokenizers
    newest = range(2 * MAX_TOKENIZERS - 3, 0, -1)[:MAX_TOKENIZERS]  # The name has two.
    assert [version.created for version in kept] == list(newest)
    assert {(version.source, version.chat_template) for version in kept} == {("new", None)}
