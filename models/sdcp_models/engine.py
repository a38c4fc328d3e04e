"""The scheduler: answers a batch of calls in as few ragged passes as the KV pool allows."""

import time
from collections.abc import Callable, Iterable

from torch import Tensor

from sdcp_models.calls import Adopt, Exchange, Info, Positional, Release, ReleaseAll, Save
from sdcp_models.decisions import Answer, Decisions, collect
from sdcp_models.errors import CallError
from sdcp_models.jobs import Job, job_for
from sdcp_models.pages import PAGE_TOKENS, pages_for
from sdcp_models.runner import LoadedModel, Span, forward_all
from sdcp_models.sessions import SessionTable

_Row = tuple[Job, int]


class Engine:
    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model = model
        self._clock = clock
        self._sessions = SessionTable(model.pages_total)

    def execute(self, exchanges: Iterable[Exchange]) -> None:
        """Fill in every result. The calls of one session take effect in order."""
        self._sessions.release_idle(self._clock())
        wave: dict[str, Job] = {}
        saves, infos = [], []
        for exchange in exchanges:
            call = exchange.call
            if isinstance(call, Info):
                infos.append(exchange)
            elif isinstance(call, Save):
                saves.append((exchange, bytes.fromhex(call.page)))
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
        if saves:
            self._save(saves)
        for exchange in infos:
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
        table = self._sessions
        table.reserve(
            {j.session: len(table[j.session].tokens) + len(j.feed) + j.steps_ahead for j in jobs}
        )
        for job, answers in self._answer(jobs).items():
            if all(answer["usable"] for answer in answers):
                fed_back = [int(answer["token"]) for answer in answers[: job.steps_ahead]]
                tokens = table[job.session].tokens
                tokens.extend(job.feed + fed_back)
                job.advance(answers)
                table.roll_back(job.session, len(tokens) - job.surplus)
                table.share(job.session, job.committed)
            else:
                job.exchange.fail(CallError("The model's logits are NaN or infinite."))
                job.feed = []
                table.release(job.session)

    def _answer(self, jobs: list[Job]) -> dict[Job, list[Answer]]:
        """Queue the pass over the jobs' feeds and every step ahead of it, and then wait once."""
        model = self._model

        def queue(spans: list[Span], rows: list[_Row], drawn: Tensor | None = None) -> Decisions:
            logits = forward_all(model.runner, spans, drawn)[:, : model.vocab]
            owners.extend(job for job, _ in rows)
            return Decisions(logits, [job.question(row) for job, row in rows])

        def span(job: Job, tokens: list[int], after: int, logit_rows: int) -> Span:
            session = self._sessions[job.session]
            return Span(tokens, len(session.tokens) + after, session.pages, logit_rows)

        owners: list[Job] = []
        rows = [(job, row) for job in jobs for row in range(job.logit_rows)]
        passes = [queue([span(job, job.feed, 0, job.logit_rows) for job in jobs], rows)]
        while going := [i for i, (job, row) in enumerate(rows) if row < job.steps_ahead]:
            rows = [(rows[i][0], rows[i][1] + 1) for i in going]
            spans = [span(job, [0], len(job.feed) + row - 1, 1) for job, row in rows]
            passes.append(queue(spans, rows, passes[-1].tokens(going)))
        answers: dict[Job, list[Answer]] = {job: [] for job in jobs}
        for job, answer in zip(owners, collect(passes, model.device), strict=True):
            answers[job].append(answer)
        return answers

    # Pages to and from the other levels of the cache

    def _adopt(self, exchange: Exchange, call: Adopt) -> None:
        table, name = self._sessions, call.session
        table.open(name, call.keep, call.scope, self._clock())
        session = table[name]
        if brought := call.kv_bytes // self._model.page_bytes:
            table.reserve({name: call.keep + brought * PAGE_TOKENS})
            self._model.pool.write(session.pages[-brought:], exchange.kv_in)
            session.tokens.extend(call.tokens[: brought * PAGE_TOKENS])
        reused = table.share(name, len(session.tokens), call.tokens[brought * PAGE_TOKENS :])
        exchange.result = {"held": len(session.tokens), "reused": reused}

    def _save(self, saves: list[tuple[Exchange, bytes]]) -> None:
        pages = [self._sessions.pages.find(name) for _, name in saves]
        contents = iter(self._model.pool.read([page for page in pages if page is not None]))
        for (exchange, _), page in zip(saves, pages, strict=True):
            if page is not None:
                exchange.kv_out = next(contents)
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
            "device": str(model.device),
            "runs_ahead": model.runs_ahead,
        }
