"""Runs the batch of requests that a gateway's scheduler has chosen, on any `Runner`.

The engine decides nothing about who runs when. It checks each request's position against the
session's block table, and makes the request a piece of `Work`. One loop then schedules the work
that has no reply yet, runs one ragged forward pass over all of it, samples the logits, and lets
each piece post-process its own rows. Prefills and verifications end after the first pass, and
drafts and decodes go round again. A request whose grammar is slow to give its masks is left out,
and its caller sends it again.

A batch from our scheduler always runs whole. One from another caller may name a session twice, or
not fit in the KV pool, and is then run in parts, in order.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from sdcp_models.backends.runner import LoadedModel, SessionRunner, forward_all
from sdcp_models.engine.checks import checked_length
from sdcp_models.engine.decoding import Decoding
from sdcp_models.engine.drafting import Drafting, usable_hint
from sdcp_models.engine.info import info_of
from sdcp_models.engine.page_transfer import adopt_pages, read_pages
from sdcp_models.engine.session_pass import run_sessions
from sdcp_models.engine.verifying import Verifying
from sdcp_models.engine.work import Work
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import (
    AdoptRequest,
    DecodeRequest,
    Done,
    DraftRequest,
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
    VerifyRequest,
)
from sdcp_models.kv.block_tables import BlockTable, KvCache
from sdcp_models.kv.pages import PageAllocator, pages_for
from sdcp_models.sampling.grammar.threads import MaskThreads
from sdcp_models.sampling.processors import Preparations, Prepared, Processor
from sdcp_models.sampling.sampler import Samples, fetch, sample


class Executor(Protocol):
    """Anything that answers a batch of requests: an `Engine`, or a translator in front of one."""

    def execute(self, requests: Sequence[Request | Refusal]) -> list[Reply]: ...


@dataclass(slots=True)
class _Waiting:
    """The work that will share the next passes, by session, and the KV pages that it needs."""

    work: dict[str, Work] = field(default_factory=dict)
    pages: int = 0


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        pages, runner = PageAllocator(model.pages_total, model.on_discard), model.runner
        self._kv = (
            KvCache(pages, runner.release) if isinstance(runner, SessionRunner) else KvCache(pages)
        )
        self._mask_threads = MaskThreads()
        self._preparations = Preparations(model.grammars)

    def execute(self, requests: Sequence[Request | Refusal]) -> list[Reply]:
        """Answer each request. Those of one session take effect in order, and `save` and `info`
        see the result of all the others. A refusal stands for a request that could not be read.
        """
        model, kv, waiting = self._model, self._kv, _Waiting()
        kv.release_idle(self._clock())
        outcomes = [self._accept(request, waiting) for request in requests]
        self._run(waiting)
        saved = read_pages([r.page for r in requests if isinstance(r, SaveRequest)], model, kv)

        def reply(outcome: Work | SaveRequest | InfoRequest | Reply) -> Reply:
            if isinstance(outcome, Work):
                assert outcome.reply is not None
                return outcome.reply
            if isinstance(outcome, SaveRequest):
                return SaveReply(saved.get(outcome.page, b""))
            return info_of(model, kv) if isinstance(outcome, InfoRequest) else outcome

        return list(map(reply, outcomes))

    def has_session(self, name: str) -> bool:
        return name in self._kv

    def _accept(
        self, request: Request | Refusal, waiting: _Waiting
    ) -> Work | SaveRequest | InfoRequest | Reply:
        """Return a request's reply or, if that needs a forward pass first, the pending work."""
        try:
            if isinstance(request, PassRequest):
                return self._add(request, waiting)
            match request:
                case PrepareRequest(name, params):
                    return Done() if self._preparations.prepare(name, params) else Unprepared()
                case ReleaseRequest(session):
                    if session in waiting.work:
                        self._run(waiting)
                    self._kv.release(session)
                    return Done()
                case ReleaseAllRequest(starting_with):
                    self._run(waiting)
                    self._kv.release_all(starting_with)
                    return Done()
                case AdoptRequest():
                    self._run(waiting)
                    return adopt_pages(request, self._model, self._kv, self._clock())
        except BadRequest as error:
            return Refusal(str(error))
        return request

    def _add(self, request: PassRequest, waiting: _Waiting) -> Work | Miss | Unprepared:
        """Add the request to the waiting work, running that first if they cannot share a pass."""
        length, prepared = checked_length(request, self._model), None
        name = request.processors if isinstance(request, Processed) else None
        if name is not None and (prepared := self._preparations.find(name)) is None:
            return Unprepared()
        pages = pages_for(length)
        if request.session in waiting.work or waiting.pages + pages > self._model.pages_total:
            self._run(waiting)
        # This check comes last, because the work that just ran may have evicted the session.
        if not self._kv.holds(request):
            return Miss()
        table = self._kv.open(request.session, request.scope, self._clock())
        processor = self._processor(request, prepared, table) if prepared else None
        work: Work
        if isinstance(request, DraftRequest):
            hint = usable_hint(request, self._model)
            work = Drafting(request, table, length, processor, hint=hint)
        elif isinstance(request, DecodeRequest):
            work = Decoding(request, table, length, processor)
        else:
            kind = Verifying if isinstance(request, VerifyRequest) else Work
            work = kind(request, table, length, processor)
        waiting.work[request.session] = work
        waiting.pages += pages
        return work

    def _processor(self, request: PassRequest, prepared: Prepared, table: BlockTable) -> Processor:
        """Return the session's logits processor, brought up to the request's tokens."""
        assert isinstance(request, Processed)
        processor, keep, start = table.processor, request.keep, request.prompt_tokens or 0
        fits = processor and processor.prepared is prepared and len(processor.prompt) == start
        if not (processor and fits and min(keep, table.prompt_checked) == start):
            prompt = (table.tokens[:keep] + request.tokens)[:start]
            if not (processor and fits and processor.prompt == prompt):
                processor = Processor(prepared, prompt, self._model.vocab, self._mask_threads)
            table.prompt_checked = min(keep, start)
        processor.follow(table.tokens[start:keep] + request.tokens[max(0, start - keep) :])
        table.processor = processor
        return processor

    def _run(self, waiting: _Waiting) -> None:
        """Give a reply to all the waiting work, and leave none waiting."""
        batch = list(waiting.work.values())
        waiting.work, waiting.pages = {}, 0
        if not batch:
            return
        self._mask_threads.begin_batch(len(self._kv))
        for work in batch:
            work.ask_for_masks()
        batch = sorted((work for work in batch if work.await_masks()), key=lambda work: work.order)
        for work in batch:
            work.start(self._kv)
        self._kv.reserve({work.request.session: work.max_length for work in batch})
        # A logits processor runs on the host, and so must wait for each drafted token.
        runs_ahead = self._model.runs_ahead and not any(
            isinstance(work, Drafting) and work.processor for work in batch
        )
        with ExitStack() as lent_pages:
            for work in batch:
                if isinstance(work, Verifying) and work.request.branches:
                    lent_pages.enter_context(work.branch_pages(self._kv.pages))
            while running := [work for work in batch if work.schedule()]:
                if isinstance(self._model.runner, SessionRunner):
                    running = run_sessions(self._model.runner, running, self._kv)
                else:
                    queued = [self._forward(running)]
                    if runs_ahead:
                        self._run_ahead(running, queued)
                    fetch(queued, self._model.device)
                for work in running:
                    work.post_process()
            for work in batch:
                work.finish(self._kv)

    def _run_ahead(self, running: list[Work], queued: list[Samples]) -> None:
        """Add to `queued` all the further passes that the drafts could need.

        On a GPU, waiting for each drafted token would cost more than a pass. So each pass takes its
        tokens from the last one on the device, and the drafts are cut to length afterwards.
        """
        drafts = [work for work in running if isinstance(work, Drafting)]
        while drafts := [work for work in drafts if work.can_run_ahead]:
            drawn = queued[-1].last_tokens([work.rows for work in drafts])
            for work in drafts:
                work.run_ahead()
            queued.append(self._forward(drafts, drawn))

    def _forward(self, running: Sequence[Work], drawn: Tensor | None = None) -> Samples:
        """Queue one forward pass and the sampling of its logits. Branches come last in the pass."""
        trees = [work for work in running if isinstance(work, Verifying) and work.branches]
        branches = [span for tree in trees for span in tree.branches.values()]
        logits = forward_all(
            self._model.logits_runner, [work.span for work in running] + branches, drawn
        )
        counts = [len(logits) - len(branches), *(len(tree.branches) for tree in trees)]
        logits, *of_trees = logits[:, : self._model.vocab].split_with_sizes(counts)
        for tree, own in zip(trees, of_trees, strict=True):
            tree.branch_logits = own
        return sample(logits, [work.rows for work in running if work.rows])
