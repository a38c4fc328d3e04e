"""The encoding of messages as deterministic CBOR (RFC 8949, section 4.2.1), and their parsing."""

import io
from collections import defaultdict
from functools import cache
from typing import Any, TypeVar

import cbor2
from pydantic import ValidationError

from sdcp.protocol.wire.limits import MAX_DEPTH, MAX_ITEMS
from sdcp.protocol.wire.messages import Action, Message
from sdcp.protocol.wire.problems import BadContract, Malformed, TooLarge

MEDIA_TYPE = "application/sdcp+cbor"

M = TypeVar("M", bound=Message)

_SMALL_INTEGERS = [cbor2.dumps(number) for number in range(1024)]
# The head of a map or of a byte string is its size, with the major type in the top three bits.
_MAP_HEADS = [bytes([5 << 5 | size[0], *size[1:]]) for size in _SMALL_INTEGERS]
_BYTES_HEADS = [bytes([2 << 5 | size[0], *size[1:]]) for size in _SMALL_INTEGERS]


def encode(message: Message) -> bytes:
    """Encode a message as a CBOR map of the members that are present.

    `cbor2.dumps(message.model_dump(), canonical=True)` gives the same bytes, but it encodes and
    sorts the keys each time. With cbor2 6.3 it takes twice as long for a verdict or a commit record
    (7.5 against 3.7 microseconds, and 10.8 against 5.5), and each round sends one of each.
    """
    values, members = message.__dict__, []
    for name, key in _keys_in_order(type(message)):
        if (value := values[name]) is None:
            continue
        kind = type(value)
        if kind in (int, Action) and 0 <= value < len(_SMALL_INTEGERS):
            members.append(key + _SMALL_INTEGERS[value])
        elif kind is bytes and len(value) < len(_BYTES_HEADS):
            members.append(key + _BYTES_HEADS[len(value)] + value)
        elif type(kind) is type(Message):  # This is much quicker than pydantic's `isinstance`.
            members.append(key + encode(value))
        else:
            members.append(key + cbor2.dumps(value, canonical=True, default=_encode_nested))
    return _MAP_HEADS[len(members)] + b"".join(members)


@cache
def _keys_in_order(kind: type[Message]) -> list[tuple[str, bytes]]:
    """Return each member's name and its encoded key, sorted by the key's bytes."""
    keys = {name: cbor2.dumps(field.alias or name) for name, field in kind.model_fields.items()}
    return sorted(keys.items(), key=lambda pair: pair[1])


def _encode_nested(encoder: cbor2.CBOREncoder, message: Message) -> None:
    encoder.write(encode(message))


def decode(kind: type[M], data: bytes) -> M:
    return validate(kind, parse(data))


def decode_small(kind: type[M], data: bytes) -> M:
    """Decode what a drafter or a cache sent, after counting its items.

    One byte of CBOR can become a list, and many keys can be made to share a hash, so the size in
    bytes does not bound the cost of parsing.
    """
    if len(data) > MAX_ITEMS and _has_too_many_items(data):
        raise TooLarge(f"the message has over {MAX_ITEMS} CBOR items")
    return decode(kind, data)


def _has_too_many_items(data: bytes) -> bool:
    """Count CBOR items without parsing. However they nest, their heads form one flat series."""
    at = 0
    for _ in range(MAX_ITEMS):
        major, short = divmod(data[at], 32)
        width = 1 << (short - 24) if 24 <= short < 28 else 0
        length = int.from_bytes(data[at + 1 : at + 1 + width]) if short >= 24 else short
        at += 1 + width + (length if major in (2, 3) else 0)
        if at >= len(data):
            return False
    return True


def _opaque(*_: Any) -> object:
    return object()


def parse(data: bytes) -> Any:
    """Read exactly one CBOR item."""
    stream = io.BytesIO(data)
    try:
        item = cbor2.CBORDecoder(
            stream,
            # No member is tagged, so no tag gets to build a big number, a regex or a cycle.
            semantic_decoders=defaultdict(lambda: _opaque),
            max_depth=MAX_DEPTH,
            allow_duplicate_keys=False,
        ).decode()
    except cbor2.CBORDecodeError as error:
        raise Malformed(f"invalid CBOR: {error}") from error
    if stream.tell() != len(data):
        raise Malformed("invalid CBOR: trailing bytes")
    return item


def validate(kind: type[M], item: Any) -> M:
    try:
        return kind.model_validate(item, context={"received": True}, by_name=False)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = first["loc"]
        detail = f"{'.'.join(map(str, place)) or 'message'}: {first['msg']}"[:300]
        in_contract = len(place) > 1 and place[0] == "contract"
        if in_contract and not first["type"].endswith("_type"):
            raise BadContract(detail) from error
        raise Malformed(detail) from error
