"""Draft distributions (section 5.2), in the spec's dense form and in our sparse one."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sdcp.protocol.wire import codec
from sdcp.protocol.wire.limits import MAX_OBJECT_BYTES
from sdcp.protocol.wire.messages import M_LIMIT, Message, Positive
from sdcp.protocol.wire.problems import BadProposal, Malformed, TooLarge

DENSE_MEDIA_TYPE = "application/octet-stream"
SPARSE_MEDIA_TYPE = "application/sdcp-sparse-q+cbor"
SUM_TOLERANCE = 1e-3


class _Sparse(Message):
    v: Literal[1] = 1
    vocab: Annotated[int, Field(ge=1, lt=2**31)]
    lengths: Annotated[list[Positive], Field(max_length=M_LIMIT)]
    ids: bytes  # The token ids are little-endian int32.
    probs: bytes  # The probabilities are little-endian binary32.


@dataclass(frozen=True, slots=True)
class QRows:
    """A proposal's draft distributions, as the non-zero entries of one row after another."""

    vocab: int
    lengths: list[int]
    ids: NDArray[np.int32]
    probs: NDArray[np.float32]

    @classmethod
    def from_dense(cls, data: bytes, vocab: int) -> Self:
        if len(data) % (4 * vocab) or len(data) > 4 * vocab * M_LIMIT:
            raise BadProposal(f"q_rows must hold up to {M_LIMIT} rows of {vocab} binary32 values")
        dense = np.frombuffer(data, "<f4").reshape(-1, vocab)
        rows, ids = np.nonzero(dense)
        lengths = np.bincount(rows, minlength=len(dense)).tolist()
        return cls(vocab, lengths, ids.astype(np.int32), dense[rows, ids])

    @classmethod
    def from_sparse(cls, data: bytes) -> Self:
        try:
            sparse = codec.decode_small(_Sparse, data)
        except (Malformed, TooLarge) as error:
            raise BadProposal(f"q_rows: {error}") from error
        if not len(sparse.ids) == len(sparse.probs) == 4 * sum(sparse.lengths):
            raise BadProposal("q_rows: the lengths do not match the entries")
        if 4 * sparse.vocab * len(sparse.lengths) > MAX_OBJECT_BYTES:
            raise TooLarge(f"the dense form of these rows is over {MAX_OBJECT_BYTES} bytes")
        ids, probs = np.frombuffer(sparse.ids, "<i4"), np.frombuffer(sparse.probs, "<f4")
        rows = cls(sparse.vocab, sparse.lengths, ids, probs)
        if ((ids < 0) | (ids >= sparse.vocab)).any():
            raise BadProposal("q_rows: a token is outside the vocabulary")
        named = np.zeros((len(sparse.lengths), sparse.vocab), bool)
        named[rows._row_numbers(), ids] = True
        if np.count_nonzero(named) != len(ids):
            raise BadProposal("q_rows: a row names a token twice")
        return rows

    def to_dense(self) -> bytes:
        dense = np.zeros((len(self.lengths), self.vocab), "<f4")
        dense[self._row_numbers(), self.ids] = self.probs
        return dense.tobytes()

    def to_sparse(self) -> bytes:
        ids, probs = self.ids.astype("<i4").tobytes(), self.probs.astype("<f4").tobytes()
        return codec.encode(_Sparse(vocab=self.vocab, lengths=self.lengths, ids=ids, probs=probs))

    def head(self, rows: int) -> "QRows":
        entries = sum(self.lengths[:rows])
        return QRows(self.vocab, self.lengths[:rows], self.ids[:entries], self.probs[:entries])

    def check(self, tokens: list[int], vocab: int) -> None:
        """Check that each proposed token could have been sampled from its row (section 6.3)."""
        if self.vocab != vocab or len(self.lengths) != len(tokens):
            raise BadProposal(f"q_rows must hold {len(tokens)} rows of {vocab} values")
        if not (np.isfinite(self.probs) & (self.probs >= 0)).all():
            raise BadProposal("q_rows must be finite and not negative")
        for token, length, end in zip(tokens, self.lengths, accumulate(self.lengths), strict=True):
            ids, probs = self.ids[end - length : end], self.probs[end - length : end]
            if abs(probs.sum(dtype=np.float64) - 1) > SUM_TOLERANCE:
                raise BadProposal("each row of q_rows must sum to 1")
            if not probs[ids == token].any():
                raise BadProposal(f"token {token} has no probability in its row of q_rows")

    def _row_numbers(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int64), self.lengths)
