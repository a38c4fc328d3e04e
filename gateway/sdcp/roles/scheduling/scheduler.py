"""Gathers the sessions' model calls into batches, and knows whether the model is well."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sdcp import metrics
from sdcp.ports import Model, ModelMessage, NoAnswer
from sdcp.protocol.extensions import Level
from sdcp.protocol.problems import Problem, SessionClosed, Unavailable
from sdcp.roles.node import Node, Signal, now
from sdcp.roles.scheduling.kv_budget import KvBudget
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp_models.interface.features import FIRST_RELEASE_FEATURES

log = logging.getLogger(__name__)

# A pass waits for the sessions that the last one answered, if they usually come back within this
# share of a pass. That keeps them in one pass instead of two that take turns.
_REGROUP_SHARE = 0.7
# Triton passes a request through shared memory, of which a container has 64 MB by default.
MAX_TRANSFER_BYTES = 24 << 20


class ModelRefused(Problem):
    """The model rejected this call, and would reject it again."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    model: bytes
    tokenizer: bytes
    vocab: int
    context: int
    page_tokens: int
    page_bytes: int
    kv_format: str
    device: str = "cpu"
    runs_ahead: bool = False
    features: tuple[str, ...] = FIRST_RELEASE_FEATURES


@dataclass(frozen=True, slots=True, eq=False)
class _Waiting:
    call: ModelMessage
    prefill_tokens: int
    came_back_soon: bool
    result: asyncio.Future[ModelMessage]

    @property
    def session(self) -> str:
        return str(self.call.fields.get("session", ""))

    @property
    def is_transfer(self) -> bool:
        return self.call.fields["op"] in ("adopt", "save")

    @property
    def needs_pages(self) -> bool:
        return "tokens" in self.call.fields

    @property
    def q_bytes(self) -> int:
        return q.ids.nbytes + q.probs.nbytes if (q := self.call.q) else 0

    @property
    def rows(self) -> int:
        if self.is_transfer:
            return 0
        return len(self.call.fields.get("tokens", ())) + len(self.call.fields.get("draft", ()))


class Scheduler:
    def __init__(self, node: Node, model: Model) -> None:
        self.healthy = False
        self.pages_used = 0
        self._pages_filled = 0
        self._reused_tokens = self._brought_tokens = 0  # of prompts: from level 1, and not
        self.times = PassTimes()
        self._node = node
        self._model = model
        self._owner = f"{node.uri} "
        self._info: ModelInfo | None = None
        self._waiting: list[_Waiting] = []
        self._arrival = Signal()
        self._arrivals = 0
        self._budget = KvBudget(idle_s=node.timing.stall_s)
        self._pool_tokens = 0
        self._pumping = False
        self._answered_at: dict[str, float] = {}  # by session, until its next call
        self._awaited: set[str] = set()
        self._parked: set[str] = set()  # for want of KV pages

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def info(self) -> ModelInfo:
        if self._info is None:
            raise Unavailable("the model has not loaded yet")
        return self._info

    def new_session(self) -> str:
        """Unique, so that releasing an earlier cursor of a session cannot hit a later one."""
        return self._owner + self._node.rng.randbytes(12).hex()

    async def probe(self) -> None:
        """An inference, because Triton can report healthy after its Python process died."""
        if self._info is None:  # if this gateway was killed, its sessions still hold their pages
            leftovers = {"op": "release_all", "starting_with": self._owner}
            await self._enqueue(ModelMessage(leftovers), 0)
        fields = (await self._enqueue(ModelMessage({"op": "info"}), 0)).fields
        digests = bytes.fromhex(fields["model"]), bytes.fromhex(fields["tokenizer"])
        others: tuple[str, ...] = ("vocab", "context", "page_tokens", "page_bytes", "kv_format")
        others += ("device", "runs_ahead")  # which an older model repository does not report
        info = ModelInfo(*digests, **{name: fields[name] for name in others if name in fields})
        self._info = self._info or info
        self.pages_used, self._pool_tokens = fields["pages_used"], fields["pool_tokens"]
        self._pages_filled = self.pages_used + fields["pages_spare"]
        self.healthy = info == self._info
        if not self.healthy:
            log.error("Triton now serves another model; restart this gateway to use it")

    def set_gauges(self, sessions: int) -> None:
        waiting = min(sessions, len(self._parked))
        metrics.running.set(sessions - waiting)
        metrics.waiting.set(waiting)
        metrics.model_up.set(self.healthy)
        if self._pool_tokens:
            metrics.kv_usage.set(self.pages_used * self.info.page_tokens / self._pool_tokens)

    def level_1(self) -> Level:
        tokens, size = self.info.page_tokens, self.info.page_bytes
        return Level(
            level=1,
            used_bytes=self._pages_filled * size,
            budget_bytes=self._pool_tokens // tokens * size,
            hits=self._reused_tokens // tokens,
            misses=self._brought_tokens // tokens,
        )

    async def save(self, page: bytes) -> bytes:
        """The page's content, or nothing if the model no longer has it."""
        if not self.healthy:
            raise NoAnswer("the model is not answering")
        return (await self._enqueue(ModelMessage({"op": "save", "page": page.hex()}), 0)).kv

    async def release(self, session: str) -> None:
        self._budget.release(session)
        for waiting in self._waiting:
            if waiting.session == session and not waiting.result.done():
                waiting.result.set_exception(SessionClosed("the session has ended"))
        if self.healthy:  # otherwise the model drops it once it has been idle
            await self._enqueue(ModelMessage({"op": "release", "session": session}), 0)

    async def call(
        self, call: ModelMessage, length: int, pages: Sequence[bytes], prefill_tokens: int
    ) -> ModelMessage:
        """`length` and `pages` are the whole session's, even if this call carries only a chunk."""
        if not self.healthy:
            raise NoAnswer("the model is not answering")
        self._budget.claim(call.fields["session"], length, pages, now())
        result = await self._enqueue(call, prefill_tokens)
        if "error" in result.fields:
            raise ModelRefused(result.fields["error"])
        if prefill_tokens and not result.fields.get("miss"):
            reused, keep = result.fields.get("reused", 0), call.fields["keep"]
            added = result.fields.get("held", keep + prefill_tokens) - keep
            metrics.prefix_queries.inc(added)
            metrics.prefix_hits.inc(reused)
            self._reused_tokens += reused
            self._brought_tokens += added - reused
        return result

    def _enqueue(self, call: ModelMessage, prefill_tokens: int) -> asyncio.Future[ModelMessage]:
        session = call.fields.get("session", "")
        soon = now() - self._answered_at.pop(session, now()) <= _REGROUP_SHARE * self.times.floor_s
        waiting = _Waiting(call, prefill_tokens, soon, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._awaited.discard(session)
        self._arrivals += 1
        self._arrival.notify()
        if not self._pumping:
            self._pumping = True
            self._node.spawn(self._pump())
        return waiting.result

    async def _pump(self) -> None:
        try:
            while self._waiting:
                await self._regroup()
                if batch := self._take_batch():
                    await self._run(batch)
                elif self._waiting:
                    await self._wait_for_room()
        finally:
            self._pumping = False

    async def _wait_for_room(self) -> None:
        seen = self._arrivals
        await self._arrival.wait_for(lambda: self._arrivals > seen, self._node.timing.check_s)

    async def _regroup(self) -> None:
        counted = rows = 0

        def worth_running() -> bool:
            nonlocal counted, rows
            new = [w for w in self._waiting[counted:] if w.session not in self._parked]
            if any(waiting.is_transfer for waiting in new):
                return True
            counted, rows = len(self._waiting), rows + sum(waiting.rows for waiting in new)
            # Once arithmetic is the limit, more rows would not ride for free.
            return not (self._awaited and rows) or rows * times.row_s >= 2 * times.floor_s

        times = self.times
        await asyncio.sleep(0)
        await self._arrival.wait_for(worth_running, _REGROUP_SHARE * times.floor_s)

    def _take_batch(self) -> list[_Waiting]:
        """Every decoding step, and one chunk's worth of prefill, so that no stream stalls."""
        sessions = {waiting.session for waiting in self._waiting if waiting.needs_pages}
        if sessions:
            pool = self._pool_tokens, self.info.page_tokens
            sessions -= self._budget.admit(*pool, sessions, now())
        self._parked = sessions
        if transfers := self._take_transfers():
            return transfers
        batch, later, prefill, q_bytes = [], [], 0, 0
        for waiting in self._waiting:
            if waiting.result.done():
                continue
            chunk_is_full = waiting.prefill_tokens and prefill >= self._node.limits.prefill_chunk
            too_large = q_bytes and q_bytes + waiting.q_bytes > MAX_TRANSFER_BYTES
            parked = waiting.needs_pages and waiting.session in self._parked
            if chunk_is_full or too_large or parked:
                later.append(waiting)
            else:
                batch.append(waiting)
                prefill += waiting.prefill_tokens
                q_bytes += waiting.q_bytes
        self._waiting = later
        return batch

    def _take_transfers(self) -> list[_Waiting]:
        """Apart from passes, whose times they would blur, and first, since they take far less."""
        batch: list[_Waiting] = []
        size = 0
        for waiting in self._waiting:
            if waiting.is_transfer and not (
                waiting.session in self._parked or waiting.result.done()
            ):
                size += len(waiting.call.kv) if waiting.needs_pages else self.info.page_bytes
                if batch and size > MAX_TRANSFER_BYTES:
                    break
                batch.append(waiting)
        self._waiting = [waiting for waiting in self._waiting if waiting not in batch]
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        started = now()
        try:
            results = await self._model.run([waiting.call for waiting in batch])
            answers = list(zip(batch, results, strict=True))
        except Exception as error:  # whatever it is, the callers must not wait for ever
            if self.healthy:
                log.warning("the model stopped answering: %r", error)
            self.healthy = False
            self._answered_at.clear()  # no release will come for them
            for waiting in batch:
                if not waiting.result.done():
                    waiting.result.set_exception(NoAnswer(str(error)))
        else:
            if not any(result.fields.get("miss") for result in results):
                reused = sum(result.fields.get("reused", 0) for result in results)
                steps = [waiting for waiting in batch if waiting.rows]
                self._note_pass(steps, reused, now() - started)
            for waiting, result in answers:
                if not waiting.result.done():
                    waiting.result.set_result(result)

    def _note_pass(self, steps: list[_Waiting], reused: int, seconds: float) -> None:
        if (rows := sum(step.rows for step in steps) - reused) <= 0:
            return
        self.times.record(rows, seconds)
        metrics.pass_rows.observe(rows)
        back = {waiting.session for waiting in self._waiting}
        self._awaited.clear()
        for step in steps:
            if (session := step.session) not in back:
                self._answered_at[session] = now()
                if step.came_back_soon:
                    self._awaited.add(session)
