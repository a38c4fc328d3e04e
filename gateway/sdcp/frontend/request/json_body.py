"""Parses a request's JSON within limits, and never holds the GIL for long.

Four megabytes can hold a million values, each of which becomes a Python object. So the body's
strings, arrays and objects are first counted, a slice at a time and without being built. A body
that passes goes to the standard library's parser, which calls back into Python for each number and
object. Those callbacks check the other limits, and they are where the event loop's thread can take
the GIL, which faster parsers would keep to the end.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

MAX_BODY_BYTES = 4 << 20
MAX_ITEMS = 1 << 18  # keys, strings, arrays and objects, in the whole body
MAX_KEYS = 1024  # in one object
MAX_DIGITS = 100

_SLICE_BYTES = 32 << 10
_ALL_BUT_BRACES_AND_COLONS = bytes(set(range(256)) - set(b"{}:"))


class _PastALimit(Exception):
    pass


def parse_object(body: bytes, name: str = "The body") -> dict[str, Any]:
    """Parse a JSON object, or raise ValueError with a sentence that starts with `name`."""
    try:
        _check_size(body)
        fields = json.loads(
            body.decode("utf-8-sig"),
            object_pairs_hook=_object,
            parse_int=partial(_number, int),
            parse_float=partial(_number, float),
        )
    except _PastALimit as limit:
        raise ValueError(f"{name} {limit}") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start]).strip("'")
        cause = "Some JSON string was probably cut in the middle of an emoji"
        raise ValueError(f"{name} has the unpaired surrogate {half}. {cause}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{name} must be a JSON object")
    return fields


def _check_size(body: bytes) -> None:
    items = 0
    for syntax, strings in _without_strings(body):
        items += strings + syntax.count(b"[") + syntax.count(b"{")
        if items > MAX_ITEMS:
            raise _PastALimit(f"has over {MAX_ITEMS} keys, strings, arrays and objects")
        # The parser would read a flat object to its end before `_object` could refuse it.
        if b":" * (MAX_KEYS + 1) in syntax.translate(None, _ALL_BUT_BRACES_AND_COLONS):
            raise _too_many_keys()


def _without_strings(body: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield, for each slice of the body, its bytes outside strings and how many strings end."""
    in_string, open_escape = 0, b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = open_escape + body[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        yield b"".join(parts[in_string::2]), (len(parts) - 1 + in_string) // 2
        in_string = (len(parts) - 1 + in_string) % 2


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > MAX_KEYS:
        raise _too_many_keys()
    for pair in pairs:
        _check_strings(pair)
    return dict(pairs)


def _check_strings(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, str):
            value.encode()  # This raises on an unpaired surrogate, which no tokenizer takes.
        elif isinstance(value, list):
            _check_strings(value)


def _number(kind: Callable[[str], float], digits: str) -> float:
    if len(digits) > MAX_DIGITS:
        raise _PastALimit(f"has a number of over {MAX_DIGITS} digits")
    return kind(digits)


def _too_many_keys() -> _PastALimit:
    return _PastALimit(f"has over {MAX_KEYS} keys in one object")
