"""Converts structured-output constraints and JSON schemas to llguidance grammars."""

import json
import re
from typing import Any

from llguidance import grammar_from

from sdcp.frontend.request.body import Json
from sdcp.frontend.request.constraints import StructuredOutputs

MAX_GBNF_RULES = 1024  # Converting GBNF to Lark takes time that grows with the square of this.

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


def grammar_of(constraint: StructuredOutputs) -> Json:
    """Return one entry of llguidance's list of grammars. Raises ValueError for bad GBNF."""
    if constraint.regex is not None:
        regex: Json = json.loads(grammar_from("regex", constraint.regex))["grammars"][0]
        return regex
    if constraint.choice is not None:
        return {"lark_grammar": grammar_from("choice", json.dumps(constraint.choice))}
    if constraint.grammar is not None:
        if constraint.grammar.count("::=") > MAX_GBNF_RULES:
            raise ValueError(f"a grammar in GBNF may have {MAX_GBNF_RULES} rules.")
        return {"lark_grammar": grammar_from("grammar", constraint.grammar)}
    schema = {"type": "object"} if constraint.json_schema is None else constraint.json_schema
    return json_grammar(schema, constraint.whitespace_pattern)


def json_grammar(schema: Json, whitespace: str | None = None, lenient: bool = False) -> Json:
    """With `lenient`, a keyword that llguidance cannot enforce is skipped, and not refused."""
    layout = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
    return {"json_schema": _pruned(schema, lenient) | {"x-guidance": layout | {"lenient": lenient}}}


def _pruned(schema: Any, lenient: bool) -> Any:
    """Copy a schema without the keywords that llguidance would refuse needlessly."""
    if isinstance(schema, list):
        return [_pruned(each, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if (keyword, value) in _CONSTRAIN_NOTHING:
            continue
        if lenient and keyword == "pattern" and _UNSUPPORTED_IN_A_REGEX.search(str(value)):
            continue
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _pruned(each, lenient) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in ("const", "enum") else _pruned(value, lenient)
    return kept
