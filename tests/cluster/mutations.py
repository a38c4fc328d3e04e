"""Seeded damage to a message: to its values and structure, or to its bytes."""

import json
import math

import cbor2

NUMBERS = [0, 1, 2, 3, 5, 64, 65, 100, 101, 255, 1001, 65280, 2**31, 2**32, 2**63, 2**64 - 1]
NUMBERS += [-1, -(2**63), 2**64, 10**40, 0.5, 1e-300, 1e308, math.inf, math.nan]
TEXTS = ["", " ", "\0", "\r\n", "../..", "%00", "{{0}}", "<|im_end|>", "é\u2028😀", "x" * 3000]
JSON_VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [0] * 70, {"": {}}]
CBOR_VALUES = [*JSON_VALUES, b"", bytes(16), bytes(32), b"\xff" * 33, cbor2.undefined]
CBOR_VALUES += [cbor2.CBORTag(tag, inner) for tag in (0, 2, 28, 29, 35, 258) for inner in (0, b"1")]

CBOR_PIECES = [
    *(bytes([head]) + b"\xff" * 8 for head in (0x1B, 0x5B, 0x7B, 0x9B, 0xBB, 0xDB)),  # vast lengths
    *(bytes([head]) + b"\x7f\xff\xff\xff" for head in (0x5A, 0x7A, 0x9A, 0xBA)),
    *(bytes([head]) * 500 for head in (0x5F, 0x7F, 0x81, 0x9F, 0xA1, 0xBF, 0xC1)),  # deep nesting
    *(b"\xff", b"\x1c", b"\xf8\x00", b"\x62\xc3\x28", b"\xa1\x80\x00", b"\xa1\xa0\x00"),
]
JSON_PIECES = [b"[" * 5000, b'{"a":' * 5000, b'"\\ud800"', b"9" * 5000, b"1e999", b"\xff", b"\0"]


def mutated_cbor(rng, message):
    return _mutated(rng, message, cbor2.dumps, CBOR_VALUES, CBOR_PIECES)


def mutated_json(rng, message):
    return _mutated(rng, message, lambda m: json.dumps(m).encode(), JSON_VALUES, JSON_PIECES)


def mutated_bytes(rng, body, pieces=CBOR_PIECES):
    at, size = rng.randint(0, len(body)), rng.choice([0, 1, 1, 4, 40])
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in body[at : at + size])
    inserted = rng.choice([b"", flipped, flipped, rng.randbytes(size), rng.choice(pieces), body])
    return body[:at] + inserted + (body[at + size :] if rng.random() < 0.9 else b"")


def _mutated(rng, message, encode, values, pieces):
    if rng.random() < 0.25:
        return mutated_bytes(rng, encode(message), pieces)
    root = [_copy(message)]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        places = list(_places(root))
        parent, key = rng.choice(places)
        choice = rng.random()
        if choice < 0.5:
            parent[key] = _like(rng, parent[key])
        elif choice < 0.6 and parent is not root:
            del parent[key]
        elif choice < 0.7 and isinstance(parent, dict):
            other, name = rng.choice(places)
            parent[rng.choice([name, rng.choice(TEXTS)])] = _copy(other[name])
        else:
            parent[key] = _copy(rng.choice(values))
    return encode(root[0])


def _copy(node):
    """`copy.deepcopy` refuses tags."""
    if isinstance(node, dict):
        return {key: _copy(value) for key, value in node.items()}
    return list(map(_copy, node)) if isinstance(node, list) else node


def _places(node):
    for key in list(node)[:40] if isinstance(node, dict) else range(min(len(node), 3)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _like(rng, value):
    """Of the same type, so that it gets past the decoder and into the logic."""
    match value:
        case bool():
            return not value
        case int() | float():
            return rng.choice([value + 1, value - 1, rng.choice(NUMBERS[:16])])
        case bytes():
            return rng.choice([rng.randbytes(len(value)), mutated_bytes(rng, value)])
        case str():
            return rng.choice([value[:-1], value + rng.choice(TEXTS), rng.choice(TEXTS)])
        case list():
            return (value * rng.choice([0, 2, 30, 3000]))[:9000] if len(str(value)) < 99 else []
    return {}
