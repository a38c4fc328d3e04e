"""The scheduler: answers a batch of calls in as few ragged passes as the KV pool allows."""

import time
from collections.abc import Callable, Iterable

import numpy as np

from sdcp_models.calls import Exchange, Info, Positional, Release
from sdcp_models.errors import CallError
from sdcp_models.jobs import Job, job_for
from sdcp_models.runner import LoadedModel, Span, forward_all
from sdcp_models.sessions import PAGE_TOKENS, SessionTable, pages_for


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        self._sessions = SessionTable(model.pages_total)

    def execute(self, exchanges: Iterable[Exchange]) -> None:
        """Fill in every result. The calls of one session take effect in order."""
        self._sessions.release_idle(self._clock())
        wave: dict[str, Job] = {}
        probes = []
        for exchange in exchanges:
            call = exchange.call
            if isinstance(call, Info):
                probes.append(exchange)
            elif call is not None:
                if call.session in wave:
                    self._run(wave)
                if isinstance(call, Release):
                    self._sessions.release(call.session)
                else:
                    self._admit(exchange, call, wave)
        self._run(wave)
        for exchange in probes:
            exchange.result = self._info()

    def _admit(self, exchange: Exchange, call: Positional, wave: dict[str, Job]) -> None:
        try:
            job = job_for(exchange, call, self._model)
        except CallError as error:
            exchange.fail(error)
            return
        pages = sum(pages_for(member.max_length) for member in (job, *wave.values()))
        if pages > self._sessions.pages_total:
            self._run(wave)
        # Only now: the wave that just ran may have evicted this session.
        if self._sessions.holds(call.session, call.keep, call.prefix):
            wave[call.session] = job
        else:
            exchange.result = {"miss": True}

    def _run(self, wave: dict[str, Job]) -> None:
        """Finish and remove the wave's jobs, which fit in the pool together."""
        for job in wave.values():
            self._sessions.roll_back(job.session, job.keep, self._clock())
        while wave:
            self._step(list(wave.values()))
            for job in [job for job in wave.values() if not job.feed]:
                del wave[job.session]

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
                if job.surplus:
                    length = len(session.tokens) - job.surplus
                    self._sessions.roll_back(job.session, length, self._clock())
            else:
                job.exchange.fail(CallError("The model's logits are NaN or infinite."))
                job.feed = []
                self._sessions.release(job.session)

    def _info(self) -> dict[str, int | str]:
        return {
            "model": self._model.weights_digest,
            "tokenizer": self._model.tokenizer_digest,
            "vocab": self._model.vocab,
            "context": self._model.context,
            "sessions": len(self._sessions),
            "pages_used": self._sessions.pages_used,
            "pool_tokens": self._sessions.pages_total * PAGE_TOKENS,
            "pages_total": self._sessions.pages_total,
        }
