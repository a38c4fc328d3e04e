"""Finds the JSON types that a schema allows, which a format with bare values does not show."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sdcp.frontend.request.body import Json

OTHER_PARAMETERS = ""
"""The key in `parameter_types` for the parameters that a schema does not name."""

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_VISITS = 8192  # References let a small schema stand for a huge one.


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


class Resolver:
    """Follows the references and unions in one schema, and raises ValueError if that takes long."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._visits = 0

    def branches(self, schema: Any) -> Iterator[Json]:
        """Split a part of the schema into alternatives that have one `type` each.

        An alternative keeps the keywords that could not be resolved, such as an `allOf` of several.
        """
        waiting = deque([schema])
        while waiting:
            if (own := waiting.popleft()) is False:
                continue
            own = own if isinstance(own, dict) else {}
            if (parts := self._parts(own)) is not None:
                waiting += parts
                continue
            values = [own["const"]] if "const" in own else own.get("enum")
            self._visit(len(values) // 16 if isinstance(values, list) else 0)
            found = dict.fromkeys(map(type_of, values if isinstance(values, list) else ()))
            kinds = own.get("type") or list(found) or _ALL_TYPES
            for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
                self._visit(1 + len(own) // 16)
                yield own | {"type": str(kind)}

    def referred_to(self, reference: str) -> Any:
        self._visit(1)
        place: Any = self._root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            place = place.get(name) if isinstance(place, dict) else None
        return place

    def _parts(self, schema: Json) -> list[Any] | None:
        """Return the schemas that a reference or a union stands for, or None if this is neither."""
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            if (parts := schema.get(keyword)) is None:
                continue
            if keyword == "$ref":
                parts = [self.referred_to(str(parts))]
            if isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1):
                self._visit(len(parts) * (1 + len(schema) // 16))
                rest = {key: value for key, value in schema.items() if key != keyword}
                if all(isinstance(part, dict) and _agree(rest, part) for part in parts):
                    return [rest | part for part in parts]
        return None

    def _visit(self, count: int) -> None:
        self._visits += count
        if self._visits > _MAX_VISITS:
            raise ValueError(f"its references and unions have over {_MAX_VISITS} parts.")


def _agree(outer: Json, inner: Json) -> bool:
    shared = (outer.keys() & inner.keys()) - {"description", "title", "default"}
    return all(outer[keyword] == inner[keyword] for keyword in shared)


def parameter_types(schema: Json) -> dict[str, str]:
    """Map each parameter of a tool to its types, joined by spaces, as far as they can be found."""
    kinds: dict[str, dict[str, None]] = {}
    resolver = Resolver(schema)
    with suppress(ValueError):
        for branch in resolver.branches(schema):
            properties, others = branch.get("properties"), branch.get("additionalProperties")
            properties = properties if isinstance(properties, dict) else {}
            unnamed = {OTHER_PARAMETERS: others} if others and isinstance(others, dict) else {}
            for name, own in (properties | unnamed).items():
                found = dict.fromkeys(each["type"] for each in resolver.branches(own))
                kinds.setdefault(name, {}).update(found)
    return {name: " ".join(own) for name, own in kinds.items()}
