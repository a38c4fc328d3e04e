"""The scheduler: answers a batch of calls in as few ragged passes as the KV pool allows."""

import time
from collections.abc import Callable, Iterable

import numpy as np

from sdcp_models.calls import Adopt, Exchange, Info, Positional, Release, ReleaseAll, Save
from sdcp_models.errors import CallError
from sdcp_models.jobs import Job, job_for
from sdcp_models.pages import PAGE_TOKENS, pages_for
from sdcp_models.runner import LoadedModel, Span, forward_all
from sdcp_models.sessions import SessionTable


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        self._sessions = SessionTable(model.pages_total)

    def execute(self, exchanges: Iterable[Exchange]) -> None:
        """Fill in every result. The calls of one session take effect in order."""
        self._sessions.release_idle(self._clock())
        wave: dict[str, Job] = {}
        last = []
        for exchange in exchanges:
            call = exchange.call
            if isinstance(call, Info | Save):
                last.append(exchange)
            elif isinstance(call, ReleaseAll):
                self._run(wave)
                self._sessions.release_all(call.starting_with)
            elif call is not None:
                if call.session in wave:
                    self._run(wave)
                if isinstance(call, Release):
                    self._sessions.release(call.session)
                else:
                    self._admit(exchange, call, wave)
        self._run(wave)
        for exchange in last:
            if isinstance(exchange.call, Save):
                self._save(exchange, exchange.call)
            else:
                exchange.result = self._info()

    def _admit(self, exchange: Exchange, call: Positional, wave: dict[str, Job]) -> None:
        try:
            job = job_for(exchange, call, self._model)
        except CallError as error:
            exchange.fail(error)
            return
        pages = sum(pages_for(member.max_length) for member in (job, *wave.values()))
        if pages > self._model.pages_total or isinstance(call, Adopt):
            self._run(wave)
        # Only now: the wave that just ran may have evicted this session.
        if not self._sessions.holds(call.session, call.keep, call.prefix, call.scope):
            exchange.result = {"miss": True}
        elif isinstance(call, Adopt):
            self._adopt(exchange, call)
        else:
            wave[call.session] = job

    def _run(self, wave: dict[str, Job]) -> None:
        """Finish and remove the wave's jobs, which fit in the pool together."""
        reused = {job.session: self._begin(job) for job in wave.values()}
        while wave:
            if jobs := [job for job in wave.values() if job.feed]:
                self._step(jobs)
            for job in [job for job in wave.values() if not job.feed]:
                del wave[job.session]
                if reused[job.session] and "error" not in job.exchange.result:
                    job.exchange.result["reused"] = reused[job.session]

    def _begin(self, job: Job) -> int:
        """Take out of the job's feed the tokens whose pages exist. Returns their number."""
        again = self._sessions.open(job.session, job.keep, job.scope, self._clock())
        feed = again + job.feed
        without_logits = feed[: len(feed) - job.logit_rows]
        skipped = self._sessions.share(job.session, job.keep - len(again), without_logits)
        job.feed = feed[skipped:]
        return max(0, skipped - len(again))

    def _step(self, jobs: list[Job]) -> None:
        sessions = [self._sessions[job.session] for job in jobs]
        self._sessions.reserve(
            {job.session: len(self._sessions[job.session].tokens) + len(job.feed) for job in jobs}
        )
        spans = [
            Span(job.feed, len(session.tokens), session.pages, job.logit_rows)
            for job, session in zip(jobs, sessions, strict=True)
        ]
        logits = forward_all(self._model.runner, spans)[:, : self._model.vocab]
        usable = np.isfinite(logits.max(axis=1))
        first = 0
        for job, session in zip(jobs, sessions, strict=True):
            rows = slice(first, first + job.logit_rows)
            first = rows.stop
            if usable[rows].all():
                session.tokens.extend(job.feed)
                job.advance(logits[rows])
                self._sessions.roll_back(job.session, len(session.tokens) - job.surplus)
                self._sessions.share(job.session, job.committed)
            else:
                job.exchange.fail(CallError("The model's logits are NaN or infinite."))
                job.feed = []
                self._sessions.release(job.session)

    # Pages to and from the other levels of the cache

    def _adopt(self, exchange: Exchange, call: Adopt) -> None:
        table, name = self._sessions, call.session
        table.open(name, call.keep, call.scope, self._clock())
        session = table[name]
        if brought := call.kv_bytes // self._model.page_bytes:
            table.reserve({name: call.keep + brought * PAGE_TOKENS})
            for page, content in zip(
                session.pages[-brought:], np.split(exchange.kv_in, brought), strict=True
            ):
                self._model.runner.write_page(page, content)
            session.tokens.extend(call.tokens[: brought * PAGE_TOKENS])
        reused = table.share(name, len(session.tokens), call.tokens[brought * PAGE_TOKENS :])
        exchange.result = {"held": len(session.tokens), "reused": reused}

    def _save(self, exchange: Exchange, call: Save) -> None:
        if (page := self._sessions.pages.find(bytes.fromhex(call.page))) is not None:
            exchange.kv_out = self._model.runner.read_page(page)
        exchange.result = {"kv_bytes": len(exchange.kv_out)}

    def _info(self) -> dict[str, int | str]:
        model, pages = self._model, self._sessions.pages
        return {
            "model": model.weights_digest,
            "tokenizer": model.tokenizer_digest,
            "vocab": model.vocab,
            "context": model.context,
            "sessions": len(self._sessions),
            "pages_used": pages.held,
            "pages_spare": pages.spare,
            "pages_total": pages.total,
            "pool_tokens": pages.total * PAGE_TOKENS,
            "page_tokens": PAGE_TOKENS,
            "page_bytes": model.page_bytes,
            "kv_format": model.kv_format,
        }
