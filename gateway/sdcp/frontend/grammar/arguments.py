"""The grammar of one tool's arguments, in its family's syntax.

llguidance compiles a schema only into JSON. Where a family writes keys and values in markup of its
own, we lay those out here, and leave every value that is spelt as in JSON to llguidance.
"""

import json
from typing import Any

from sdcp.frontend.grammar.custom_input import input_through
from sdcp.frontend.grammar.json_schemas import json_grammar
from sdcp.frontend.grammar.lark import ANY, Lark, regex, text
from sdcp.frontend.model_formats.description import PLACEHOLDER, Arguments
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import INPUT, Function, InputFormat
from sdcp.frontend.request.schemas import branches

# These keywords restrict a value of their type in a way that only llguidance's JSON can express.
_OF_ANY_TYPE = ("$ref", "allOf", "anyOf", "oneOf", "not", "if")
_ONLY_IN_JSON = {
    "string": (*_OF_ANY_TYPE, "format"),
    "array": (*_OF_ANY_TYPE, "const", "enum", "prefixItems", "uniqueItems", "contains"),
    "object": (
        *(*_OF_ANY_TYPE, "const", "enum", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    ),
}
_MAX_LAID_OUT = 4096  # schemas in one tool


def arguments_grammar(lark: Lark, form: Arguments | None, tool: Function, schema: Json) -> str:
    """Return the expression of a tool's arguments, or raise ValueError with the obstacle."""
    if tool.input_format:
        return _custom_input(lark, form, tool.input_format)
    if form is None:
        return lark.subgrammar(json_grammar(schema, lenient=not tool.strict))
    layout = _Layout(lark, form, schema, tool.strict)
    objects = [own for own in branches(schema, schema) if own["type"] == "object"]
    return f"({' | '.join(map(layout.members, objects))})"


def _custom_input(lark: Lark, form: Arguments | None, allowed: InputFormat) -> str:
    if form is None:
        opening = text(f'{{"{INPUT}": "')
        return f"""{opening} {input_through(lark, allowed, '"', True)} {text("}")}"""
    opening = form.before(INPUT, "string")
    if form.after:
        return f"{lark.markup(opening)} {input_through(lark, allowed, form.after, False)}"
    quote = form.quote or '"'
    return f"{lark.markup(opening + quote)} {input_through(lark, allowed, quote, not form.quote)}"


class _Layout:
    def __init__(self, lark: Lark, form: Arguments, root: Json, is_strict: bool) -> None:
        self._lark, self._form, self._root, self._is_strict = lark, form, root, is_strict
        self._between = lark.markup(form.between)
        self._values: dict[str, str] = {}

    def members(self, schema: Json) -> str:
        """Return the expression of an object's members, in the order of its properties."""
        self._check(schema)
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise ValueError("properties must be an object, and required a list.")
        others = schema.get("additionalProperties", True)
        declared = properties | {str(key): others for key in required if str(key) not in properties}
        if not declared and others is not False:
            member = self._member("$key", others)
            return f"({member} ({self._between} {member})*)?"
        # `first` starts with a member, and `rest` is what may follow one.
        first = rest = '""'
        for key, own in reversed(declared.items()):
            if PLACEHOLDER.search(key):
                raise ValueError(f"a parameter cannot be named {key} in this model's format.")
            if member := self._member(key, own):
                is_optional = key not in required
                first = self._lark.rule(f"{member} {rest}" + f" | {first}" * is_optional)
                rest = self._lark.rule(f"({self._between} {member}){'?' * is_optional} {rest}")
        return first

    def _member(self, key: str, schema: Any) -> str:
        lark, form = self._lark, self._form
        if not form.after:
            return f"{lark.markup(form.before(key, ''))} {self._literal(schema)}"
        options = []
        for own in branches(schema, self._root):
            if own["type"] == "string":
                value = lark.through(form.after, self._text(own))
            else:
                value = f"{self._json(own)} {lark.markup(form.after)}"
            options.append(f"{lark.markup(form.before(key, own['type']))} {value}")
        return lark.rule(" | ".join(options)) if options else ""

    def _literal(self, schema: Any) -> str:
        if not self._form.quote:
            return self._json(schema if isinstance(schema, dict) else {})
        if (key := json.dumps(schema)) not in self._values:
            if len(self._values) >= _MAX_LAID_OUT:
                raise ValueError(f"it has over {_MAX_LAID_OUT} parts.")
            self._values[key] = name = self._lark.new_name()
            options = map(self._quoted, branches(schema, self._root))
            self._lark.define(f"{name}: {' | '.join(options)}")
        return self._values[key]

    def _quoted(self, schema: Json) -> str:
        """Return the expression of a value in a format whose strings have its own quotes."""
        lark, quote = self._lark, self._form.quote or ""
        match schema["type"]:
            case "string":
                return f"{lark.markup(quote)} {lark.through(quote, self._text(schema))}"
            case "object":
                return f'"{{" {self.members(schema)} "}}"'
            case "array":
                self._check(schema)
                least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
                if most == 0 or schema.get("items") is False:
                    return '"[" "]"'
                item = self._literal(schema.get("items", {}))
                times = f"{{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
                more = "" if most == 1 else f"({self._between} {item}){times}"
                return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._json(schema)

    def _json(self, schema: Json) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        whole = (shared if '"$ref"' in json.dumps(schema) else {}) | schema
        whole = {key: value for key, value in whole.items() if key not in ("description", "title")}
        value = self._lark.subgrammar(json_grammar(whole, lenient=not self._is_strict))
        # Several chat templates write a boolean as Python does, and so do their models.
        is_free = whole.get("type") == "boolean" and not whole.keys() & {"const", "enum"}
        return f'({value} | "True" | "False")' if is_free and not self._form.quote else value

    def _text(self, schema: Json) -> str:
        """Return the terminal expression of a string that has no escapes."""
        self._check(schema)
        terms = []
        if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
            terms.append(f"({' | '.join(text(own) for own in values if isinstance(own, str))})")
        if (pattern := schema.get("pattern")) is not None:
            starts, ends = str(pattern).startswith("^"), str(pattern).endswith("$")
            ends &= not str(pattern).endswith(r"\$")
            inside = regex(str(pattern)[starts : -1 if ends else None])
            terms.append(f"({'' if starts else ANY} {inside} {'' if ends else ANY})")
        if schema.keys() & {"minLength", "maxLength"}:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            terms.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
        return " & ".join(terms) or ANY

    def _check(self, schema: Json) -> None:
        for keyword in _ONLY_IN_JSON[schema["type"]]:
            if self._is_strict and keyword in schema:
                raise ValueError(f"{keyword} is not supported there in this model's format.")
