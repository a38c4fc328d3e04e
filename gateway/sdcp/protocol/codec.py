"""Messages to and from deterministic CBOR (RFC 8949, section 4.2.1)."""

import io
from collections import defaultdict
from typing import Any, TypeVar

import cbor2
from pydantic import ValidationError

from sdcp.protocol.messages import Message
from sdcp.protocol.problems import BadContract, Malformed

MEDIA_TYPE = "application/sdcp+cbor"
MAX_DEPTH = 16

M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    return cbor2.dumps(message.model_dump(exclude_none=True, by_alias=True), canonical=True)


def decode(kind: type[M], data: bytes) -> M:
    return validate(kind, parse(data))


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
