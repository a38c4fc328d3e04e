"""The catalogue, which maps each served model name to its weights and its tokenizer.

The whole catalogue is one value in the store. Whoever changes it raises its revision by one, and a
router refuses any other revision, so of two changes that are made at once, one has to start over.
"""

from collections.abc import Iterable
from typing import Annotated, Final, Literal, Self

from pydantic import Field

from sdcp.protocol.stored.records import Stored
from sdcp.protocol.wire.messages import Hash32, Message, Positive, Uint
from sdcp.protocol.wire.problems import TooLarge

MAX_NAMES: Final = 128
MAX_NAME_CHARACTERS: Final = 1024
EARLIER_VERSIONS: Final = 2
MAX_TOKENIZERS: Final = 64

# A version that takes no new requests needs neither text, and they may be long.
_NO_TEXTS: Final = {"chat_template": None, "model_format": None}


class Version(Message):
    model: Hash32
    identity: Hash32 | None = None
    """The model's identity. A stored entry without one stands for the configuration at `source`."""
    tokenizer: Hash32
    vocabulary: Hash32 | None = None
    source: str
    """The folder or hub name from which a front end reads the tokenizer and the chat template."""
    created: Uint
    max_model_len: Positive | None = None
    chat_template: str | None = None
    """A Jinja chat template that replaces the model's own."""
    model_format: str | None = None
    """The operator's description, in TOML, of how the model writes reasoning and tool calls."""
    generation_config: bool = True


class Named(Message):
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
    current: Version | None = None
    """The version being served, or None for a removed name, which overrides the settings too."""
    earlier: Annotated[list[Version], Field(max_length=EARLIER_VERSIONS)] = Field(default=[])
    """The name's former versions, newest first, whose answers may still run or be fetched."""
    drafters: list[Hash32] | None = None
    """The digests of the draft models that this name may use, or None if any may do."""

    @property
    def versions(self) -> list[Version]:
        return [self.current, *self.earlier] if self.current else self.earlier

    def moved_to(self, version: Version | None, drafters: list[bytes] | None) -> Self:
        """Point the model name at a version. A removed name keeps its drafters reserved."""
        members: dict[str, object] = {"drafters": drafters} if version else {}
        if version != self.current:
            earlier = [own.model_copy(update=_NO_TEXTS) for own in self.versions]
            members |= {"current": version, "earlier": earlier[:EARLIER_VERSIONS]}
        return self.model_copy(update=members)


class Catalogue(Stored):
    v: Literal[1, 2] = 2  # type: ignore[assignment]
    """The format version. Version 2 adds `removed`, `tokenizers` and each name's `drafters`."""
    revision: Uint = 0
    models: Annotated[list[Named], Field(max_length=MAX_NAMES)] = Field(default=[])
    removed: list[str] | None = None
    """The removed names that no longer fit in `models`."""
    tokenizers: Annotated[list[Version], Field(max_length=MAX_TOKENIZERS)] | None = None
    """One unnamed model version for each tokenizer, newest first, with which to render stored
    answers after their own versions have left `models`.
    """

    @property
    def versions(self) -> list[Version]:
        return [version for named in self.models for version in named.versions]

    def versions_with(self, tokenizer: bytes) -> list[Version]:
        known = (*self.versions, *(self.tokenizers or ()))
        return [version for version in known if version.tokenizer == tokenizer]

    def with_tokenizers_of(self, versions: Iterable[Version]) -> Self:
        newest: dict[bytes, Version] = {}
        for own in sorted([*versions, *(self.tokenizers or ())], key=lambda own: -own.created):
            newest.setdefault(own.tokenizer, own.model_copy(update=_NO_TEXTS))
        kept = list(newest.values())[:MAX_TOKENIZERS]
        return self.model_copy(update={"v": 2, "tokenizers": kept or None})

    def find(self, name: str) -> Named | None:
        absent = Named(name=name) if name in (self.removed or ()) else None
        return next((named for named in self.models if named.name == name), absent)

    def with_version(
        self, name: str, version: Version | None, drafters: list[bytes] | None = None
    ) -> Self:
        """Point a model name at a version, or remove it with None, leaving `revision` as it is."""
        before = self.find(name)
        named = (before or Named(name=name)).moved_to(version, drafters)
        if named == before:
            return self
        models = [named if other is before else other for other in self.models]
        if before not in self.models:
            models.append(named)
        removed = [other for other in self.removed or () if other != name]
        if len(models) > MAX_NAMES:
            if not (oldest := next((own for own in models if own.current is None), None)):
                raise TooLarge(f"the catalogue holds at most {MAX_NAMES} names")
            models.remove(oldest)
            removed.append(oldest.name)
        new = self.model_copy(update={"v": 2, "models": models, "removed": removed or None})
        named_still = {own.tokenizer for own in new.versions}
        return new.with_tokenizers_of(v for v in self.versions if v.tokenizer not in named_still)

    def drafters_for(self, target: bytes) -> list[bytes] | None:
        """Return the draft models allowed for these target weights, or None if any is allowed."""
        lists = [own.drafters for own in self.models if target in (v.model for v in own.versions)]
        if not lists or None in lists:
            return None
        return [digest for digests in lists for digest in digests or ()]
