"""Finds the JSON types that a schema allows, which a format with bare values does not show."""

from collections.abc import Iterator
from typing import Any

from sdcp.frontend.request.body import Json

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_VISITS = 256  # References that refer to each other could multiply without end.


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def branches(schema: Any, root: Json) -> Iterator[Json]:
    """Split a schema into alternatives that have one `type` each, following its references.

    An alternative keeps the keywords that could not be resolved, such as an `allOf` of several.
    """
    waiting = [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return
        if (own := waiting.pop(0)) is False:
            continue
        own = own if isinstance(own, dict) else {}
        if (parts := _parts(own, root)) is not None:
            waiting += parts
            continue
        values = [own["const"]] if "const" in own else own.get("enum")
        values = values if isinstance(values, list) else None
        kinds = own.get("type") or list(dict.fromkeys(map(type_of, values or ()))) or _ALL_TYPES
        for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
            yield own | {"type": str(kind)}


def _parts(schema: Json, root: Json) -> list[Any] | None:
    """Return the schemas that a reference or a union stands for, or None if this is neither."""
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        if (parts := schema.get(keyword)) is None:
            continue
        if keyword == "$ref":
            parts = [_referred_to(str(parts), root)]
        if isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1):
            rest = {key: value for key, value in schema.items() if key != keyword}
            if all(isinstance(part, dict) and _agree(rest, part) for part in parts):
                return [rest | part for part in parts]
    return None


def _agree(outer: Json, inner: Json) -> bool:
    shared = (outer.keys() & inner.keys()) - {"description", "title", "default"}
    return all(outer[keyword] == inner[keyword] for keyword in shared)


def _referred_to(reference: str, root: Json) -> Any:
    place: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        place = place.get(name) if isinstance(place, dict) else None
    return place


def parameter_types(schema: Json) -> dict[str, str]:
    """Map each parameter of a tool to its types, joined by spaces."""
    kinds: dict[str, dict[str, None]] = {}
    for branch in branches(schema, schema):
        if isinstance(properties := branch.get("properties"), dict):
            for name, own in properties.items():
                found = (each["type"] for each in branches(own, schema))
                kinds.setdefault(name, {}).update(dict.fromkeys(found))
    return {name: " ".join(own) for name, own in kinds.items()}
