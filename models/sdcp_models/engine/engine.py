"""Runs the batch of requests that a gateway's scheduler has chosen, on any `Runner`.

It decides nothing about who runs when. For each request it checks the position against the
session's block table and rolls back the rest. Then one ragged forward pass covers all the requests,
whether they prefill, verify or draft, and further passes of one row a session finish the drafts.
A request whose grammar is slow to give its masks is left out, and its caller sends it again.

A batch from our scheduler always runs whole. One from another caller may name a session twice, or
not fit in the KV pool, and is then run in parts, in order.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from sdcp_models.backends.runner import LoadedModel, Span, forward_all
from sdcp_models.engine import trees, verifying
from sdcp_models.engine.drafting import Drafts, draft_limit, usable_hint
from sdcp_models.errors import BadRequest
from sdcp_models.interface import as_arrays
from sdcp_models.interface.features import (
    DRAFT_TREES,
    GRAMMAR,
    LOGPROBS,
    PROCESSORS,
    PROMPT_LOGPROBS,
    rule_feature,
)
from sdcp_models.interface.messages import (
    AdoptReply,
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    ExtendRequest,
    InfoReply,
    InfoRequest,
    Miss,
    PassRequest,
    PrepareRequest,
    Processed,
    Refusal,
    ReleaseAllRequest,
    ReleaseRequest,
    Reply,
    Request,
    SaveReply,
    SaveRequest,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)
from sdcp_models.kv.block_tables import BlockTable, KvCache
from sdcp_models.kv.pages import PAGE_TOKENS, PageAllocator, pages_for
from sdcp_models.sampling.grammar.threads import MaskThreads
from sdcp_models.sampling.processors import Preparations, Prepared, Processor
from sdcp_models.sampling.sampler import Decisions, Indices, Results, collect

_FEATURES = (*map(rule_feature, verifying.METHOD_OF_RULE), LOGPROBS, PROMPT_LOGPROBS, PROCESSORS)

_Outcome = Done | VerifyReply | DraftReply | Refusal


@dataclass(slots=True)
class _Entry:
    """One request's share of a forward pass."""

    index: int
    request: PassRequest
    guesses: list[int]
    """The tokens that follow the request's own in the first pass: a draft, or guesses at one."""
    max_length: int
    """The most tokens that the session will hold while the request runs."""
    prepared: Prepared | None = None
    processor: Processor | None = None

    @property
    def logit_rows(self) -> int:
        return 0 if isinstance(self.request, ExtendRequest) else len(self.guesses) + 1

    @property
    def committed(self) -> int:
        return self.request.keep + len(self.request.tokens)


def _why_not_now(entry: _Entry) -> Unprepared | Refusal | None:
    try:
        return Unprepared() if entry.processor and not entry.processor.is_ready() else None
    except BadRequest as error:
        return Refusal(str(error))


class Executor(Protocol):
    def execute(self, requests: Sequence[Request | Refusal]) -> list[Reply]: ...


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        self._kv = KvCache(PageAllocator(model.pages_total, model.on_discard))
        self._mask_threads = MaskThreads()
        self._preparations = Preparations(model.grammars)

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
                    if (entry := self._entry(index, request)) is None:
                        replies[index] = Unprepared()
                        continue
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
                elif isinstance(request, PrepareRequest):
                    ready = self._preparations.prepare(request.name, request.params)
                    replies[index] = Done() if ready else Unprepared()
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

    def has_session(self, name: str) -> bool:
        return name in self._kv

    def _entry(self, index: int, request: PassRequest) -> _Entry | None:
        """None if the request's processors are not prepared."""
        length = request.keep + len(request.tokens)
        if isinstance(request, VerifyRequest):
            entry = _Entry(index, request, request.draft, length + len(request.draft))
        elif isinstance(request, DraftRequest):
            limit = draft_limit(request, self._model)
            entry = _Entry(index, request, usable_hint(request, self._model), length + limit - 1)
        else:
            entry = _Entry(index, request, [], length)
        self._check(request.tokens + entry.guesses, entry.max_length)
        if isinstance(request, VerifyRequest):
            verifying.check_q(request)
            if request.branches:
                if not self._model.runs_branches:
                    raise BadRequest("This engine takes no branches.")
                self._check([token for _, token in request.branches], entry.max_length)
        if isinstance(request, Processed) and request.processors is not None:
            if request.prompt_tokens is None or request.prompt_tokens > length:
                raise BadRequest("processors needs prompt_tokens, of at most the session's length.")
            entry.prepared = self._preparations.find(request.processors)
            return entry if entry.prepared else None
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
        now_s = self._clock()
        tables = {
            e.index: self._kv.open(e.request.session, e.request.scope, now_s) for e in entries
        }
        self._mask_threads.begin_batch(len(self._kv))
        for entry in entries:
            entry.processor = self._processor(entry, tables[entry.index])
            self._ask_for_masks(entry)
        replies = {entry.index: reply for entry in entries if (reply := _why_not_now(entry))}
        ready = [entry for entry in entries if entry.index not in replies]
        return replies | (self._run_passes(ready, tables) if ready else {})

    def _ask_for_masks(self, entry: _Entry) -> None:
        request, processor = entry.request, entry.processor
        if processor and isinstance(request, VerifyRequest):
            branches = [[*request.draft[:place], token] for place, token in request.branches]
            processor.ask([], [request.draft, *branches])
        elif processor and isinstance(request, DraftRequest):
            # The draft's last token is never fed back, so it is not guessed.
            processor.ask([], [entry.guesses], draft_limit(request, self._model) - 1)

    def _run_passes(self, entries: list[_Entry], opened: dict[int, BlockTable]) -> dict[int, Reply]:
        verifies = [entry for entry in entries if isinstance(entry.request, VerifyRequest)]
        drafting = [entry for entry in entries if isinstance(entry.request, DraftRequest)]
        extends = [entry for entry in entries if isinstance(entry.request, ExtendRequest)]
        entries = verifies + drafting + extends
        tables = [opened[entry.index] for entry in entries]
        drafts = None
        if requests := [e.request for e in drafting if isinstance(e.request, DraftRequest)]:
            drafts = Drafts(requests, [entry.processor for entry in drafting], self._model)
            for line, entry in enumerate(drafting):
                entry.guesses = drafts.guesses(line)
        spans = list(map(self._first_span, entries, tables))
        self._kv.reserve({entry.request.session: entry.max_length for entry in entries})

        own = slice(len(verifies), len(verifies) + len(drafting))
        starts = spans[own]
        judged = [e.request for e in verifies if isinstance(e.request, VerifyRequest)]
        outcomes: list[_Outcome] = []
        winners: dict[int, Span] = {}
        with trees.branches_of(judged, tables[: len(judged)], self._kv.pages) as branches:
            # An extend request has nothing to compute if the pool had all of its pages.
            if computing := [span for span in spans if span.tokens]:
                logits = self._logits(computing + [branch.span for branch in branches])
                first_branch = len(logits) - len(branches)
                outcomes += self._decide(logits[:first_branch], verifies, drafts, starts)
                winners = self._follow(branches, logits[first_branch:], verifies, outcomes)
            outcomes += [Done() for _ in extends]
            results = enumerate(zip(entries, tables, spans, outcomes, strict=True))
            return {
                entry.index: self._finish(entry, table, span, outcome, winners.get(line))
                for line, (entry, table, span, outcome) in results
            }

    def _processor(self, entry: _Entry, table: BlockTable) -> Processor | None:
        """The session's logits processor, brought up to the request's tokens."""
        request, model, processor = entry.request, self._model, table.processor
        if not (entry.prepared and isinstance(request, Processed)):
            return None
        tokens = table.tokens[: request.keep] + request.tokens
        prompt = tokens[: request.prompt_tokens]
        if not (processor and processor.prepared is entry.prepared and processor.prompt == prompt):
            processor = Processor(
                entry.prepared, prompt, model.vocab, model.grammars, self._mask_threads
            )
        processor.follow(tokens[len(prompt) :])
        table.processor = processor
        return processor

    def _first_span(self, entry: _Entry, table: BlockTable) -> Span:
        """Roll the session back, and leave out of the pass the tokens whose pages the pool has."""
        tokens = (
            self._kv.roll_back(table, entry.request.keep) + entry.request.tokens + entry.guesses
        )
        found = self._kv.share(table, len(table.tokens), tokens[: len(tokens) - entry.logit_rows])
        start, rows = len(table.tokens), entry.logit_rows
        return Span(tokens[found:], start, table.pages, rows, request=entry.request)

    def _decide(
        self,
        logits: Tensor,
        verifies: list[_Entry],
        drafts: Drafts | None,
        starts: list[Span],
    ) -> list[_Outcome]:
        """Judge the first pass's rows, and run the passes that finish the drafts.

        `starts` has each draft's span in the first pass.
        """
        model = self._model
        requests = [e.request for e in verifies if isinstance(e.request, VerifyRequest)]
        processors = [entry.processor for entry in verifies]
        table = verifying.row_table(requests, model.vocab)
        judged, logits = logits[: len(table.rows)], logits[len(table.rows) :]
        verdicts = Decisions(judged, table, verifying.processed(requests, processors, judged))
        if drafts is None:
            return [*verifying.replies(requests, processors, collect([verdicts], model.device)[0])]

        def decide(logits: Tensor, lines: Indices, places: Indices) -> Decisions:
            return Decisions(logits, drafts.table(lines, places), drafts.processed(lines, logits))

        def span(line: int, place: int, tokens: list[int]) -> Span:
            """The tokens that lead to a draft's logits from `place` on."""
            first = starts[line]
            start = first.start + len(first.tokens) - first.logit_rows + place
            return Span(tokens, start, first.pages, len(tokens), request=first.request)

        lines, places = drafts.next_rows()
        queued = [(lines, places, decide(logits, lines, places))]
        # On a GPU, waiting for each token would cost more than a pass, so all passes are queued at
        # once. Each takes its tokens from the last on the device, and the drafts are cut later.
        # A processor runs on the host, and so needs that wait.
        runs_ahead = model.runs_ahead and not drafts.has_processors
        while runs_ahead and len(going := np.flatnonzero(places + 1 < drafts.limits[lines])):
            lines, places = lines[going], places[going] + 1
            spans = [span(*row, [0]) for row in zip(lines.tolist(), places.tolist(), strict=True)]
            logits = self._logits(spans, queued[-1][2].tokens(going))
            queued.append((lines, places, decide(logits, lines, places)))
        results: list[Results] = collect([verdicts, *(one for *_, one in queued)], model.device)
        for (lines, places, _), result in zip(queued, results[1:], strict=True):
            going = drafts.record(lines, places, result)
        while len(going):
            spans = [
                span(line, int(drafts.lengths[line]), [token, *drafts.guesses(line)])
                for line, token in zip(going.tolist(), drafts.last_tokens(going), strict=True)
            ]
            lines, places = drafts.next_rows()
            decisions = decide(self._logits(spans), lines, places)
            going = drafts.record(lines, places, collect([decisions], model.device)[0])
        return [*verifying.replies(requests, processors, results[0]), *drafts.replies()]

    def _follow(
        self,
        branches: list[trees.Branch],
        logits: Tensor,
        verifies: list[_Entry],
        outcomes: list[_Outcome],
    ) -> dict[int, Span]:
        """Extend the replies whose branch wins, and return those branches' spans by line."""
        winners = {}
        for branch, row in zip(branches, logits, strict=True):
            entry, reply = verifies[branch.line], outcomes[branch.line]
            if isinstance(reply, VerifyReply) and isinstance(entry.request, VerifyRequest):
                trees.follow(branch, row[None], entry.request, entry.processor, reply)
                if reply.branch == branch.number:
                    winners[branch.line] = branch.span
        return winners

    def _logits(self, spans: list[Span], drawn: Tensor | None = None) -> Tensor:
        return forward_all(self._model.runner, spans, drawn)[:, : self._model.vocab]

    def _finish(
        self, entry: _Entry, table: BlockTable, span: Span, reply: _Outcome, branch: Span | None
    ) -> Reply:
        """Record what the passes left in the KV. Until here the block table lists none of it, so
        a pass that raises leaves the session at its `keep`, and the request can be sent again.
        """
        if isinstance(reply, Refusal):
            self._kv.release(entry.request.session)
            return reply
        table.tokens += span.tokens
        if branch:
            self._kv.take_branch(table, branch.start, branch.tokens[0], branch.pages[-1])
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
        pages, rest = divmod(len(request.kv), self._model.page_bytes or len(request.kv) + 1)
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
        model.check()
        optional = {GRAMMAR: model.grammars, DRAFT_TREES: model.runs_branches}
        return InfoReply(
            model=bytes.fromhex(model.weights_digest),
            tokenizer=bytes.fromhex(model.tokenizer_digest),
            vocabulary=model.vocabulary_digest,
            configuration=model.configuration_digest,
            arithmetic=" ".join(model.arithmetic),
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
            device=model.runs_on or str(model.device),
            runs_ahead=model.runs_ahead,
            features=(*_FEATURES, *(name for name, is_offered in optional.items() if is_offered)),
            batch_tokens=model.runner.max_rows,
            array_formats=(as_arrays.VERSION,),
            plain_step_s=model.plain_step_s,
            recompute_s=model.recompute_s,
        )
