"""Several records of a commit log in one stored value. docs/storage.md gives the format.

Most of a round's record repeats the one before it, or can be computed from the tokens. So a packed
value leaves out each verdict's session, round, count and digest, and compresses the rest. It keeps
the count and the digest of its last round, against which an audit checks all the tokens.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import cbor2

from sdcp.protocol.stored.records import Failure, Opening, Record, Round, Stored, validate_record
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.messages import CLOSED, Hash32, Uint
from sdcp.protocol.wire.problems import Malformed


class Packed(Stored):
    kind: Literal["packed"] = "packed"
    records: bytes
    committed: Uint
    digest: Hash32
    ended: bool
    opening: Opening | None = None
    """The log's opening record, which is present only if this value is a whole folded log."""


class Packer:
    def __init__(self) -> None:
        self._compressor = zlib.compressobj()
        self._compressed = bytearray()

    def add(self, value: bytes) -> None:
        """Add the log's next stored value, which may itself be packed."""
        item = codec.parse(value)
        if item["kind"] == "round":
            for name in ("session", "round", "committed", "digest"):
                del item["verdict"][name]
        plain = zlib.decompress(item["records"]) if item["kind"] == "packed" else cbor2.dumps(item)
        self._compressed += self._compressor.compress(plain)

    def finish(self, committed: int, digest: bytes, ended: bool) -> Packed:
        records = bytes(self._compressed + self._compressor.flush())
        return Packed(records=records, committed=committed, digest=digest, ended=ended)


def decode_value(value: bytes) -> Record | Packed:
    item = codec.parse(value)
    is_packed = isinstance(item, dict) and item.get("kind") == "packed"
    return codec.validate(Packed, item) if is_packed else validate_record(item)


def ends_the_session(last: Record | Packed) -> bool:
    if isinstance(last, Round):
        return last.verdict.action in CLOSED
    return last.ended if isinstance(last, Packed) else isinstance(last, Failure)


def unpack(session: bytes, opening: Opening, values: Iterable[Record | Packed]) -> list[Record]:
    """Return the records that a log's values stand for, as they were before any was packed."""
    records: list[Record] = []
    position = 0, 0, prompt_digest(opening.contract, opening.prompt)
    for value in values:
        for record in _expand(session, value, *position) if isinstance(value, Packed) else [value]:
            records.append(record)
            if isinstance(record, Round):
                position = record.verdict.round, record.verdict.committed, record.verdict.digest
    return records


def _expand(
    session: bytes, packed: Packed, round_: int, committed: int, digest: bytes
) -> Iterator[Record]:
    try:
        # The items follow one another, and these two bytes make one array of them.
        items: list[Any] = codec.parse(b"\x9f" + zlib.decompress(packed.records) + b"\xff")
        verdicts = [item["verdict"] for item in items if item["kind"] == "round"]
        for number, verdict in enumerate(verdicts, round_ + 1):
            committed += len(verdict["emitted"])
            digest = extend_digest(digest, verdict["emitted"])
            verdict.update(session=session, round=number, committed=committed, digest=digest)
    except (zlib.error, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise Malformed(f"damaged packed records: {error!r}") from error
    if verdicts:
        verdicts[-1].update(committed=packed.committed, digest=packed.digest)
    return map(validate_record, items)
