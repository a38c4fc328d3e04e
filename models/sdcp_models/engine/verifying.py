"""The verify requests of one batch: from requests to a table of rows, and from results to replies.

A request with M drafted tokens has M + 1 rows of logits. Row i judges drafted token i as if all
before it had been accepted, and the last row has no drafted token, so it never stands. The reply
comes from a request's first row that does not stand.

A drafted token that a logits processor forbids has a probability of 0, so every rule rejects it.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sdcp_models.errors import BAD_LOGITS, BadRequest
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    GREEDY,
    SAMPLING,
    SHARED_NOISE,
    Refusal,
    SamplingParams,
    VerifyReply,
    VerifyRequest,
)
from sdcp_models.sampling.acceptance import NO_DRAFT
from sdcp_models.sampling.processors import Processor
from sdcp_models.sampling.sampler import ROW, Method, Results, Rows, RowTable, row_for

METHOD_OF_RULE = {
    GREEDY: Method.VERIFY_GREEDILY,
    SAMPLING: Method.VERIFY_BY_SAMPLING,
    SHARED_NOISE: Method.VERIFY_WITH_NOISE,
}
_METHODS = METHOD_OF_RULE | {ACCEPT_ALL: Method.ACCEPT_ALL}


def check_q(request: VerifyRequest) -> None:
    """Under rule 2, each drafted token must be one that its q row could have yielded."""
    if request.rule != SAMPLING or (q := request.q) is None:
        return
    m = len(request.draft)
    row = np.repeat(np.arange(m), q.lengths)
    invalid = np.bincount(row, ~np.isfinite(q.probs) | (q.probs < 0), m)
    possible = np.bincount(row, (q.ids == np.array(request.draft)[row]) & (q.probs > 0), m)
    if len(bad := np.flatnonzero((invalid > 0) | (possible == 0))):
        token = request.draft[bad[0]]
        raise BadRequest(
            f"The q row of draft token {token} is not a distribution that can yield it."
        )


def row_table(requests: Sequence[VerifyRequest], vocab: int) -> RowTable:
    common = [row_for(_METHODS[r.rule], r.sampling, vocab, r.logprobs) for r in requests]
    rows = np.array(common, ROW).repeat([len(request.draft) + 1 for request in requests])
    rows["draft"] = list(chain.from_iterable((*request.draft, NO_DRAFT) for request in requests))
    if noisy := [request.noise_keys for request in requests if request.rule == SHARED_NOISE]:
        keys = np.array(list(chain.from_iterable(noisy)), np.uint64)
        rows["noise_key"][rows["method"] == Method.VERIFY_WITH_NOISE] = keys
    if sampled := [request for request in requests if request.rule == SAMPLING]:
        return _with_draws_and_q(rows, sampled, vocab)
    return RowTable(rows)


def _with_draws_and_q(rows: Rows, requests: list[VerifyRequest], vocab: int) -> RowTable:
    sampled = rows["method"] == Method.VERIFY_BY_SAMPLING
    rows["draw"][sampled] = list(chain.from_iterable(r.token_draws for r in requests))
    if not (qs := [request.q for request in requests if request.q]):
        return RowTable(rows)
    judging = np.flatnonzero(sampled & (rows["draft"] != NO_DRAFT))
    rows["accept_draw"][judging] = list(chain.from_iterable(r.accept_draws for r in requests))

    row = judging.repeat(list(chain.from_iterable(q.lengths for q in qs)))
    ids = np.concatenate([q.ids for q in qs], dtype=np.int64)
    probs = np.concatenate([q.probs for q in qs], dtype=np.float64)
    probs /= np.bincount(row, probs)[row]
    rows["q_of_draft"] = np.bincount(row, probs * (ids == rows["draft"][row]), len(rows))
    # An id outside the vocabulary must never index a tensor. It can be dropped, since p is 0 there.
    known = (ids >= 0) & (ids < vocab)
    rows["q_length"] = np.bincount(row[known], minlength=len(rows))
    rows["q_start"] = rows["q_length"].cumsum() - rows["q_length"]
    return RowTable(rows, ids[known], probs[known])


def processed(
    requests: Sequence[VerifyRequest], processors: Sequence[Processor | None], logits: Tensor
) -> Tensor | None:
    """A copy of the logits with each request's processor applied, or None if none has one."""
    if not any(processors):
        return None
    copy = logits.clone()
    rows = torch.split(copy, [len(request.draft) + 1 for request in requests])
    for request, processor, own in zip(requests, processors, rows, strict=True):
        if processor:
            processor.apply(own, [], request.draft, request.sampling or SamplingParams())
    return copy


def replies(
    requests: Sequence[VerifyRequest], processors: Sequence[Processor | None], results: Results
) -> list[VerifyReply | Refusal]:
    if not requests:
        return []
    counts = np.array([len(request.draft) + 1 for request in requests])
    starts = counts.cumsum() - counts
    empty = results.get("empty", np.zeros(len(results["stands"]), bool))
    falls = np.flatnonzero(~results["stands"] | empty)
    ends = falls[np.searchsorted(falls, starts)]
    # The text may end before an empty row, at a stop token or at its length. So the tokens up to
    # there go out, and it is an error only when a request's first row is empty.
    ends -= empty[ends] & (ends > starts)
    verdicts = list(map(VerifyReply, (ends - starts).tolist(), results["token"][ends].tolist()))
    if "logprob_ids" in results:
        for request, verdict, start, end in zip(requests, verdicts, starts, ends, strict=True):
            if request.logprobs is not None:
                own = np.s_[start : end + 1, : request.logprobs + 1]
                verdict.logprob_ids = results["logprob_ids"][own].ravel().tolist()
                verdict.logprob_values = results["logprob_values"][own].ravel().tolist()
    usable = np.logical_and.reduceat(results["usable"], starts).tolist()
    outcomes = [
        v if sound else Refusal(BAD_LOGITS) for v, sound in zip(verdicts, usable, strict=True)
    ]
    for index in np.flatnonzero(empty[ends]).tolist():
        processor = processors[index]
        outcomes[index] = processor.why_no_token() if processor else Refusal(BAD_LOGITS)
    return outcomes
