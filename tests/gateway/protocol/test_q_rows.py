"""Section 5.2 and step 5 of section 6.3."""

import numpy as np
import pytest

from sdcp.protocol.wire.problems import BadProposal
from sdcp.protocol.wire.q_rows import QRows


def dense(*rows):
    return np.array(rows, "<f4").tobytes()


def test_the_sparse_form_holds_the_same_rows():
    body = dense([0.25, 0, 0.75], [0, 1, 0])
    rows = QRows.from_sparse(QRows.from_dense(body, 3).to_sparse())
    rows.check([2, 1], 3)
    assert rows.to_dense() == body
    assert rows.head(1).to_dense() == body[:12]


@pytest.mark.parametrize(
    "body",
    [
        dense([1, 0, 0]),
        dense([0, 1]),
        dense([0, 1, 0], [0, 1, 0]),
        dense([0, 0.99, 0]),
        dense([-0.5, 1.5, 0]),
        dense([np.nan, 1, 0]),
        dense([0, np.inf, 0]),
        b"",
    ],
    ids=["zero", "short", "extra row", "sum", "negative", "nan", "infinite", "empty"],
)
def test_rows_that_cannot_have_given_the_token(body):
    with pytest.raises(BadProposal):
        QRows.from_dense(body, 3).check([1], 3)


@pytest.mark.parametrize(
    ("lengths", "ids"), [([2], [1, 1]), ([2], [1, 3]), ([2], [-1, 1]), ([3], [0, 1])]
)
def test_inconsistent_sparse_rows(lengths, ids):
    body = QRows(3, lengths, np.array(ids), np.array([0.5, 0.5])).to_sparse()
    with pytest.raises(BadProposal):
        QRows.from_sparse(body)
