"""Prepares a JSON schema for llguidance, which compiles it."""

import re
from collections.abc import Collection
from typing import Any

from sdcp.frontend.request.body import Json

# Without free whitespace, a model cannot pad its answer for ever, and the text between two values
# is forced, which makes it free to draft.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Pydantic and Zod write these keywords, which llguidance refuses.
_CONSTRAIN_NOTHING = (
    ("format", "password"),
    ("format", "binary"),
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)
# llguidance has no look-around, word boundaries or back-references.
_UNSUPPORTED_IN_A_REGEX = re.compile(r"\(\?<?[=!]|\\[bB1-9]")

LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# Schemas that are made from typed code have bounds such as -2^63, which overflow llguidance's own
# integers. A tighter bound still allows only valid values. This is the last double below 2^63.
_LARGEST_BOUND = 2**63 - 1024
_LONGEST = 2**31 - 1  # No answer has this many characters or items.


def json_grammar(schema: Json, whitespace: str | None = None, lenient: bool = False) -> Json:
    """Return a JSON schema's grammar. `lenient` skips keywords that llguidance does not know."""
    layout = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
    return {"json_schema": schema | {"x-guidance": layout | {"lenient": lenient}}}


def pruned(schema: Any, lenient: bool = False, without: Collection[str] = ()) -> Any:
    """Copy a schema without the keywords that llguidance would refuse needlessly."""
    if isinstance(schema, list):
        return [pruned(each, lenient, without) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        is_number = isinstance(value, int | float)
        if (keyword, value) in _CONSTRAIN_NOTHING or keyword in without:
            continue
        if (
            keyword in ("maxLength", "maxItems", "maxProperties")
            and is_number
            and value >= _LONGEST
        ):
            continue
        if lenient and keyword == "pattern" and _UNSUPPORTED_IN_A_REGEX.search(str(value)):
            continue
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: pruned(each, lenient, without) for name, each in value.items()}
        elif keyword in LOWER_BOUNDS and is_number:
            kept[keyword] = max(value, -_LARGEST_BOUND)
        elif keyword in UPPER_BOUNDS and is_number:
            kept[keyword] = min(value, _LARGEST_BOUND)
        else:
            is_data = keyword in ("const", "enum")
            kept[keyword] = value if is_data else pruned(value, lenient, without)
    return kept
