"""Which weights each model name stands for, and where front ends find their vocabulary.

The whole catalogue is one value in the store. Whoever changes it raises its revision by one, and a
router refuses any other revision, so of two changes that are made at once, one has to start over.
"""

from typing import Annotated, Final, Self

from pydantic import Field

from sdcp.protocol.messages import Hash32, Message, Positive, Uint
from sdcp.protocol.problems import TooLarge
from sdcp.protocol.records import Stored

MAX_NAMES: Final = 128
MAX_NAME_CHARACTERS: Final = 1024
EARLIER_VERSIONS: Final = 2


class Version(Message):
    model: Hash32
    tokenizer: Hash32
    vocabulary: Hash32 | None = None
    source: str
    """The folder or hub name from which a front end reads the tokenizer and the chat template."""
    created: Uint
    max_model_len: Positive | None = None
    chat_template: str | None = None
    """Jinja text, in place of the model's own."""
    generation_config: bool = True


class Named(Message):
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
    current: Version | None = None
    """None once the name is removed, which also hides a model of that name in the settings."""
    earlier: Annotated[list[Version], Field(max_length=EARLIER_VERSIONS)] = Field(default=[])
    """The newest first. Their answers may still be running, or be fetched."""

    @property
    def versions(self) -> list[Version]:
        return [self.current, *self.earlier] if self.current else self.earlier


class Catalogue(Stored):
    revision: Uint = 0
    models: Annotated[list[Named], Field(max_length=MAX_NAMES)] = Field(default=[])

    def find(self, name: str) -> Named | None:
        return next((named for named in self.models if named.name == name), None)

    def with_version(self, name: str, version: Version | None) -> Self:
        """Add or move a name or, with None, remove it. The revision stays."""
        before = self.find(name) or Named(name=name)
        if before.current == version and before in self.models:
            return self
        earlier = [own.model_copy(update={"chat_template": None}) for own in before.versions]
        named = Named(name=name, current=version, earlier=earlier[:EARLIER_VERSIONS])
        models = [named if other is before else other for other in self.models]
        if before not in self.models:
            models.append(named)
        if len(models) > MAX_NAMES:
            if not (removed := [other for other in models[:-1] if other.current is None]):
                raise TooLarge(f"the catalogue holds at most {MAX_NAMES} names")
            models.remove(removed[0])
        return self.model_copy(update={"models": models})
