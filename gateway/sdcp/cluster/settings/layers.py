"""Settings in layers, so that a fault can be traced to the file, variable or flag that made it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sdcp.errors import UserError

Place = tuple[str | int, ...]
_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Layer:
    values: Mapping[str, Any]
    spell: Callable[[Place], str]
    """A function that names a setting as the user wrote it: a key, a variable or a flag."""

    def depth(self, place: Place) -> int:
        """Count how many leading keys of a setting's path this layer has."""
        table: Any = self.values
        for depth, key in enumerate(place):
            if not isinstance(table, Mapping) or key not in table:
                return depth
            table = table[key]
        return len(place)


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def suggest(word: object, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = get_close_matches(str(word).lower(), names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def setting_places(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (name,)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from ((name, *place) for place in setting_places(kind))


def build(model: type[_Model], layers: Sequence[Layer]) -> _Model:
    """Merge and validate the layers. Later ones override earlier ones, key by key."""
    try:
        return model.model_validate(reduce(_merge, (layer.values for layer in layers), {}))
    except ValidationError as error:
        raise _explain(model, layers, error.errors()) from error


def check_part(model: type[BaseModel], layer: Layer) -> None:
    """Validate one layer alone. Missing settings are no fault, as another layer may have them."""
    try:
        model.model_validate(layer.values)
    except ValidationError as error:
        if faults := [fault for fault in error.errors() if fault["type"] != "missing"]:
            raise _explain(model, [layer], faults) from error


def _merge(lower: Any, upper: Any) -> Any:
    if not (isinstance(lower, Mapping) and isinstance(upper, Mapping)):
        return upper
    return {**lower, **{key: _merge(lower.get(key), value) for key, value in upper.items()}}


def _explain(
    model: type[BaseModel], layers: Sequence[Layer], faults: Sequence[ErrorDetails]
) -> UserError:
    # A misspelt key is also a missing one, and the spelling is the cause.
    misspelt = {fault["loc"][:-1] for fault in faults if fault["type"] == "extra_forbidden"}
    causes = [f for f in faults if f["type"] != "missing" or f["loc"][:-1] not in misspelt]
    return UserError("\n".join(_sentence(model, layers, fault) for fault in causes))


def _sentence(model: type[BaseModel], layers: Sequence[Layer], fault: ErrorDetails) -> str:
    place = fault["loc"]
    source = max(reversed(layers), key=lambda layer: layer.depth(place))
    match fault["type"]:
        case "extra_forbidden":
            reason = f"there is no such setting. {_nearest_setting(model, place)}"
        case "missing":
            reason = "this is needed too."
        case "model_type":
            reason = "expected a table."
        case "literal_error" if choices := re.findall(r"'(\w+)'", fault["ctx"]["expected"]):
            reason = f"{fault['input']!r} is not a choice. {suggest(fault['input'], choices)}"
        case _:
            reason = f"{fault['msg'].removeprefix('Value error, ')}, not {fault['input']!r}."
    return f"{source.spell(place)}: {reason} See docs/configuration.md."


def _nearest_setting(model: type[BaseModel], place: Place) -> str:
    known = list(setting_places(model))
    table_place = tuple(key for key in place[:-1] if isinstance(key, str))
    siblings = [other[-1] for other in known if other[:-1] == table_place]
    siblings += ["instances"] * (len(place) == 1)  # This key is in no pydantic model.
    # A key that follows a table's header belongs to that table, which is easily overlooked.
    elsewhere = [other for other in known if other[-1] == place[-1]]
    if elsewhere and not get_close_matches(str(place[-1]), siblings, cutoff=0.8):
        table = dotted(min(elsewhere, key=len)[:-1])
        return f"It belongs {f'in [{table}]' if table else 'above the first table'}."
    return suggest(place[-1], siblings)
