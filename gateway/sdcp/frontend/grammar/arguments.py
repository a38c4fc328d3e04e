"""The grammar of one tool's arguments, in its family's syntax.

llguidance compiles a schema only into JSON. Where a family writes keys and values in markup of its
own, we lay those out here, and leave every value that is spelt as in JSON to llguidance.
"""

import json
from typing import Any

from sdcp.frontend.grammar.custom_input import input_through
from sdcp.frontend.grammar.json_schemas import json_grammar
from sdcp.frontend.grammar.lark import ANY, Lark, regex, text
from sdcp.frontend.model_formats.description import Arguments, Calls
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import INPUT, Function, InputFormat
from sdcp.frontend.request.schemas import Resolver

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
_LOOKS_LIKE = {
    "integer": r"/\s*-?[0-9][0-9.eE+-]*\s*/",
    "number": r"/\s*-?[0-9][0-9.eE+-]*\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_NOT_ENFORCED = ("$defs", "definitions", "$id", "description", "title")


def arguments_grammar(lark: Lark, calls: Calls, tool: Function, schema: Json) -> str:
    """Return the expression of a tool's arguments, or raise ValueError with the obstacle."""
    if tool.input_format:
        return _custom_input(lark, calls, tool.input_format)
    if (form := calls.arguments) is None:
        return lark.subgrammar(json_grammar(schema, lenient=not tool.strict))
    layout = _Layout(lark, form, calls.value_breaks, resolver := Resolver(schema), tool.strict)
    objects = [own for own in resolver.branches(schema) if own["type"] == "object"]
    return f"({' | '.join(map(layout.members, objects))})"


def _custom_input(lark: Lark, calls: Calls, allowed: InputFormat) -> str:
    if (form := calls.arguments) is None:
        opening = text(f'{{"{INPUT}": "')
        return f"""{opening} {input_through(lark, allowed, '"', True)} {text("}")}"""
    opening = form.before(INPUT, "string")
    if form.after:
        value = input_through(lark, allowed, form.after, False, calls.value_breaks)
        return f"{lark.markup(opening)} {value}"
    quote = form.quote or '"'
    return f"{lark.markup(opening + quote)} {input_through(lark, allowed, quote, not form.quote)}"


class _Layout:
    def __init__(
        self, lark: Lark, form: Arguments, breaks: list[str], resolver: Resolver, is_strict: bool
    ) -> None:
        self._lark, self._form, self._breaks = lark, form, breaks
        self._resolver, self._is_strict = resolver, is_strict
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
            member = self._member(None, others)
            return f"({member} ({self._between} {member})*)?"
        # `first` starts with a member, and `rest` is what may follow one.
        first = rest = '""'
        for key, own in reversed(declared.items()):
            if not key or "\n" in key or self._form.key.partition("$key")[2][0] in key:
                raise ValueError(f"a parameter cannot be named {key} in this model's format.")
            if member := self._member(key, own):
                is_optional = key not in required
                first = self._lark.rule(f"{member} {rest}" + f" | {first}" * is_optional)
                rest = self._lark.rule(f"({self._between} {member}){'?' * is_optional} {rest}")
        return first

    def _member(self, key: str | None, schema: Any) -> str:
        """Return the expression of one member. Without a `key`, the model chooses that."""
        lark, form = self._lark, self._form
        if not form.after:
            return f"{lark.markup(form.key, key)} {self._literal(schema)}"
        options, branches = [], list(self._resolver.branches(schema))
        # Unless the markup has the type, the parser takes a text such as 1 for the other type.
        tells_types = form.before("", "string") != form.before("", "number")
        others = {_LOOKS_LIKE.get(own["type"]) for own in branches if not tells_types} - {None}
        for own in branches:
            if own["type"] == "string":
                body = " & ".join(
                    [self._text(own), *(f"~{like}" for like in sorted(map(str, others)))]
                )
                value = lark.through(form.after, body, self._breaks)
            else:
                value = f"{self._json(own)} {lark.markup(form.after)}"
            options.append(f"{lark.markup(form.before('$key', own['type']), key)} {value}")
        return lark.rule(" | ".join(options)) if options else ""

    def _literal(self, schema: Any) -> str:
        if not self._form.quote:
            return self._json(schema if isinstance(schema, dict) else {})
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = name = self._lark.new_name()
            options = map(self._quoted, self._resolver.branches(schema))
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
        whole = self._on_its_own(schema)
        value = self._lark.subgrammar(json_grammar(whole, lenient=not self._is_strict))
        # Several chat templates write a boolean as Python does, and so do their models.
        is_free = whole.get("type") == "boolean" and not whole.keys() & {"const", "enum"}
        return f'({value} | "True" | "False")' if is_free and not self._form.quote else value

    def _on_its_own(self, part: Json) -> Json:
        """Make a whole schema of a part, with a copy of each other part that it refers to."""
        names: dict[str, str] = {}
        definitions: Json = {}

        def copied(schema: Any, is_a_part: bool = False) -> Any:
            if isinstance(schema, list):
                return list(map(copied, schema))
            if not isinstance(schema, dict):
                return schema
            left_out = _NOT_ENFORCED if is_a_part else ()
            own = {key: copied(value) for key, value in schema.items() if key not in left_out}
            if isinstance(reference := own.get("$ref"), str):
                if reference not in names:
                    if (referred_to := self._resolver.referred_to(reference)) is None:
                        raise ValueError(f"the reference {reference} leads nowhere.")
                    name = names[reference] = f"d{len(names)}"
                    definitions[name] = copied(referred_to, is_a_part=True)
                own["$ref"] = f"#/$defs/{names[reference]}"
            return own

        whole: Json = copied(part, is_a_part=True)
        return whole | ({"$defs": definitions} if definitions else {})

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
