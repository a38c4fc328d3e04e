"""The native engine: runs the batch of requests that a gateway's scheduler has chosen.

It decides nothing about who runs when. For each request it checks the position against the
session's block table and rolls back the rest. Then one ragged forward pass covers all the requests,
whether they prefill, verify or draft, and further passes of one row a session finish the drafts.

A batch from our scheduler always runs whole. One from another caller may name a session twice, or
not fit in the KV pool, and is then run in parts, in order.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sdcp_models import verifying
from sdcp_models.decisions import Decisions, Indices, Results, collect
from sdcp_models.drafting import Drafts, draft_limit, usable_hint
from sdcp_models.errors import BadRequest
from sdcp_models.interface import as_arrays
from sdcp_models.interface.features import LOGPROBS, rule_feature
from sdcp_models.interface.messages import (
    AdoptReply,
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    InfoReply,
    InfoRequest,
    Miss,
    PassRequest,
    Refusal,
    ReleaseAllRequest,
    ReleaseRequest,
    Reply,
    Request,
    SaveReply,
    SaveRequest,
    VerifyReply,
    VerifyRequest,
)
from sdcp_models.kv_cache import BlockTable, KvCache
from sdcp_models.pages import PAGE_TOKENS, pages_for
from sdcp_models.runner import LoadedModel, Span, forward_all

_FEATURES = (*map(rule_feature, verifying.METHOD_OF_RULE), LOGPROBS)


@dataclass(slots=True)
class _Entry:
    """One request's share of a forward pass."""

    index: int
    request: PassRequest
    guesses: list[int]
    """The tokens that follow the request's own in the first pass: a draft, or a hint."""
    logit_rows: int
    max_length: int
    """The most tokens that the session will hold while the request runs."""

    @property
    def committed(self) -> int:
        return self.request.keep + len(self.request.tokens)


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        self._kv = KvCache(model.pages_total)

    def execute(self, requests: Sequence[Request | Refusal]) -> list[Reply]:
        """Answer each request. Those of one session take effect in order, and `save` and `info`
        see the result of all the others. A refusal stands for a request that could not be read.
        """
        self._kv.release_idle(self._clock())
        replies: dict[int, Reply] = {}
        batch: dict[str, _Entry] = {}
        batch_pages = 0

        def run_batch() -> None:
            nonlocal batch_pages
            replies.update(self._run(list(batch.values())) if batch else {})
            batch.clear()
            batch_pages = 0

        for index, request in enumerate(requests):
            try:
                if isinstance(request, PassRequest):
                    entry = self._entry(index, request)
                    pages = pages_for(entry.max_length)
                    if request.session in batch or batch_pages + pages > self._model.pages_total:
                        run_batch()
                    # This check comes last, because the part that just ran may have evicted it.
                    if self._kv.holds(request):
                        batch[request.session] = entry
                        batch_pages += pages
                    else:
                        replies[index] = Miss()
                elif isinstance(request, Refusal):
                    replies[index] = request
                elif not isinstance(request, InfoRequest | SaveRequest):
                    if not isinstance(request, ReleaseRequest) or request.session in batch:
                        run_batch()
                    replies[index] = self._change_pool(request)
            except BadRequest as error:
                replies[index] = Refusal(str(error))
        run_batch()
        replies |= self._save({i: r for i, r in enumerate(requests) if isinstance(r, SaveRequest)})
        replies |= {i: self._info() for i, r in enumerate(requests) if isinstance(r, InfoRequest)}
        return [replies[index] for index in range(len(requests))]

    def _entry(self, index: int, request: PassRequest) -> _Entry:
        length = request.keep + len(request.tokens)
        if isinstance(request, VerifyRequest):
            m = len(request.draft)
            entry = _Entry(index, request, request.draft, m + 1, length + m)
        elif isinstance(request, DraftRequest):
            hint, limit = usable_hint(request, self._model), draft_limit(request, self._model)
            entry = _Entry(index, request, hint, len(hint) + 1, length + limit - 1)
        else:
            entry = _Entry(index, request, [], 0, length)
        self._check(request.tokens + entry.guesses, entry.max_length)
        if isinstance(request, VerifyRequest):
            verifying.check_q(request)
        return entry

    def _check(self, tokens: list[int], length: int) -> None:
        model = self._model
        if max(tokens) >= model.vocab:
            raise BadRequest(f"Token {max(tokens)} is outside the vocabulary of {model.vocab}.")
        if length > model.context:
            raise BadRequest(f"{length} tokens exceed the context of {model.context}.")

    # Forward passes

    def _run(self, entries: list[_Entry]) -> dict[int, Reply]:
        """Answer requests of different sessions that fit in the pool together."""
        verifies = [entry for entry in entries if isinstance(entry.request, VerifyRequest)]
        drafts = [entry for entry in entries if isinstance(entry.request, DraftRequest)]
        extends = [entry for entry in entries if not entry.logit_rows]
        entries = verifies + drafts + extends
        now_s = self._clock()
        tables = [self._kv.open(e.request.session, e.request.scope, now_s) for e in entries]
        spans = list(map(self._first_span, entries, tables))
        self._kv.reserve({entry.request.session: entry.max_length for entry in entries})

        outcomes: list[Done | VerifyReply | DraftReply | None] = [*self._forward(entries, spans)]
        outcomes += [Done() for _ in extends]
        return {
            entry.index: self._finish(entry, table, span, outcome)
            for entry, table, span, outcome in zip(entries, tables, spans, outcomes, strict=True)
        }

    def _first_span(self, entry: _Entry, table: BlockTable) -> Span:
        """Roll the session back, and leave out of the pass the tokens whose pages the pool has."""
        tokens = (
            self._kv.roll_back(table, entry.request.keep) + entry.request.tokens + entry.guesses
        )
        found = self._kv.share(table, len(table.tokens), tokens[: len(tokens) - entry.logit_rows])
        return Span(tokens[found:], len(table.tokens), table.pages, entry.logit_rows)

    def _forward(
        self, entries: list[_Entry], spans: list[Span]
    ) -> list[VerifyReply | DraftReply | None]:
        """Run the passes. `entries` has the verify requests first, and then the draft requests."""
        model = self._model
        verifies = [e.request for e in entries if isinstance(e.request, VerifyRequest)]
        requests = [e.request for e in entries if isinstance(e.request, DraftRequest)]
        # An extend request has nothing to compute if the pool had all of its pages.
        if not (computing := [span for span in spans if span.tokens]):
            return []
        logits = self._logits(computing)
        table = verifying.row_table(verifies, model.vocab)
        verdicts = Decisions(logits[: len(table.rows)], table)
        if not requests:
            return [*verifying.replies(verifies, collect([verdicts], model.device)[0])]

        drafts = Drafts(requests, model)
        own = slice(len(verifies), len(verifies) + len(requests))
        starts = [
            (e.committed, span.pages) for e, span in zip(entries[own], spans[own], strict=True)
        ]

        def step(lines: Indices, places: Indices, drawn: Tensor | None = None) -> Decisions:
            """One more pass, in which each of these drafts is fed its last token."""
            tokens = drafts.last_tokens(lines) if drawn is None else [0] * len(lines)
            steps = [
                Span([token], starts[line][0] + place - 1, starts[line][1], 1)
                for token, line, place in zip(tokens, lines.tolist(), places.tolist(), strict=True)
            ]
            return Decisions(self._logits(steps, drawn), drafts.table(lines, places))

        lines, places = drafts.first_rows()
        queued = [
            (lines, places, Decisions(logits[len(table.rows) :], drafts.table(lines, places)))
        ]
        # On a GPU, waiting for each token would cost more than a pass, so all passes are queued at
        # once. Each takes its tokens from the last on the device, and the drafts are cut later.
        while model.runs_ahead and len(going := np.flatnonzero(places + 1 < drafts.limits[lines])):
            lines, places = lines[going], places[going] + 1
            queued.append((lines, places, step(lines, places, queued[-1][2].tokens(going))))
        results: list[Results] = collect([verdicts, *(one for *_, one in queued)], model.device)
        for (lines, places, _), result in zip(queued, results[1:], strict=True):
            going = drafts.record(lines, places, result)
        while len(going):
            places = drafts.lengths[going]
            going = drafts.record(going, places, collect([step(going, places)], model.device)[0])
        return [*verifying.replies(verifies, results[0]), *drafts.replies()]

    def _logits(self, spans: list[Span], drawn: Tensor | None = None) -> Tensor:
        return forward_all(self._model.runner, spans, drawn)[:, : self._model.vocab]

    def _finish(
        self,
        entry: _Entry,
        table: BlockTable,
        span: Span,
        reply: Done | VerifyReply | DraftReply | None,
    ) -> Reply:
        """Record what the passes left in the KV. Until here the block table lists none of it, so
        a pass that raises leaves the session at its `keep`, and the request can be sent again.
        """
        if reply is None:
            self._kv.release(entry.request.session)
            return Refusal("The model's logits are NaN or infinite.")
        table.tokens += span.tokens
        if isinstance(reply, DraftReply):
            table.tokens[entry.committed :] = reply.tokens[:-1]
            self._kv.roll_back(table, len(table.tokens))  # frees the pages of a draft cut short
        self._kv.share(table, entry.committed)
        reply.reused = max(0, span.start - entry.request.keep)
        return reply

    # Requests that need no forward pass

    def _change_pool(self, request: ReleaseRequest | ReleaseAllRequest | AdoptRequest) -> Reply:
        if isinstance(request, AdoptRequest):
            return self._adopt(request)
        if isinstance(request, ReleaseRequest):
            self._kv.release(request.session)
        else:
            self._kv.release_all(request.starting_with)
        return Done()

    def _adopt(self, request: AdoptRequest) -> AdoptReply | Miss:
        pages, rest = divmod(len(request.kv), self._model.page_bytes)
        brought = pages * PAGE_TOKENS
        if rest or request.keep % PAGE_TOKENS or brought > len(request.tokens):
            raise BadRequest("Pages are adopted whole, after whole pages, and with their tokens.")
        self._check(request.tokens, request.keep + len(request.tokens))
        if not self._kv.holds(request):
            return Miss()
        table = self._kv.open(request.session, request.scope, self._clock())
        self._kv.roll_back(table, request.keep)
        if pages:
            self._kv.reserve({request.session: request.keep + brought})
            self._model.pool.write(table.pages[-pages:], np.frombuffer(request.kv, np.uint8))
            table.tokens += request.tokens[:brought]
        reused = self._kv.share(table, len(table.tokens), request.tokens[brought:])
        return AdoptReply(len(table.tokens), reused)

    def _save(self, requests: dict[int, SaveRequest]) -> dict[int, Reply]:
        pages = {i: self._kv.pages.find(bytes.fromhex(r.page)) for i, r in requests.items()}
        found = [page for page in pages.values() if page is not None]
        contents = iter(self._model.pool.read(found) if found else ())
        return {i: SaveReply(b"" if p is None else next(contents).data) for i, p in pages.items()}

    def _info(self) -> InfoReply:
        model, pages = self._model, self._kv.pages
        return InfoReply(
            model=bytes.fromhex(model.weights_digest),
            tokenizer=bytes.fromhex(model.tokenizer_digest),
            vocab=model.vocab,
            context=model.context,
            page_tokens=PAGE_TOKENS,
            page_bytes=model.page_bytes,
            kv_format=model.kv_format,
            pool_tokens=pages.total * PAGE_TOKENS,
            pages_used=pages.held,
            pages_spare=pages.spare,
            pages_total=pages.total,
            sessions=len(self._kv),
            device=str(model.device),
            runs_ahead=model.runs_ahead,
            features=_FEATURES,
            batch_tokens=model.runner.max_rows,
            array_formats=(as_arrays.VERSION,),
        )
