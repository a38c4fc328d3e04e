"""Seeded JSON schemas and regexes. All are bounded, so that a model of random weights ends."""


def schema(rng, depth=2):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "boolean"]},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 300)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.choice([2, 5, 7])},
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
        {"type": "string", "pattern": f"^{regex(rng, 0)}$"},
        {"type": "string", "format": rng.choice(["date", "ipv4"])},
        {"enum": rng.sample(["a", "ab", 'q"\\', "é🙂", 1.5, None, [1], {"k": 0}], 3)},
    ]
    if not depth:
        return rng.choice(leaves)
    names = rng.sample(["id", "name", "näme", "a b", "x"], rng.randint(1, 3))
    members = {name: schema(rng, rng.randrange(depth)) for name in names}
    parts = list(members.values())
    return rng.choice(
        [
            {"type": "object", "properties": members, "additionalProperties": False}
            | {"required": rng.sample(names, rng.randint(0, len(names)))},
            {"type": "object", "properties": members, "additionalProperties": False}
            | {"required": names},
            {"type": "array", "items": parts[0], "minItems": rng.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": parts, "items": False},
            {"anyOf": parts},
        ]
    )


def schema_with_a_reference(rng):
    items = {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2}
    return items | {"$defs": {"item": schema(rng, 1)}}


def regex(rng, depth=2):
    atoms = ["[a-f]", "[0-9]", "[A-Zé]", "x", r"\.", "(ab|a)", "(yes|no)", "[ _-]", "日本"]
    pieces = []
    for _ in range(rng.randint(1, 3)):
        nested = depth and rng.random() < 0.4
        atom = f"({regex(rng, depth - 1)}|{regex(rng, 0)})" if nested else rng.choice(atoms)
        pieces.append(atom + rng.choice(["", "", "?", "{2}", "{1,3}"]))
    return "".join(pieces)
