"""Gathers the sessions' model calls into batches, and knows whether the model is well."""

import asyncio
import logging
from dataclasses import dataclass

from sdcp.ports import Model, ModelMessage, NoAnswer
from sdcp.protocol.problems import Problem, Unavailable
from sdcp.roles.common.node import Node, Signal, now

log = logging.getLogger(__name__)

# Sessions that a batch has just answered often call again at once. Waiting for them, for this
# share of the batch's time, keeps them in one pass instead of two that take turns.
_REGROUP_SHARE = 0.03


class ModelRefused(Problem):
    """The model rejected this call, and would reject it again."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    model: bytes
    tokenizer: bytes
    vocab: int
    context: int


@dataclass(frozen=True, slots=True)
class _Waiting:
    call: ModelMessage
    prefill_tokens: int
    result: asyncio.Future[ModelMessage]


class ModelQueue:
    def __init__(self, node: Node, model: Model) -> None:
        self.healthy = False
        self.pages_used = 0
        self._node = node
        self._model = model
        self._info: ModelInfo | None = None
        self._waiting: list[_Waiting] = []
        self._arrival = Signal()
        self._pumping = False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def info(self) -> ModelInfo:
        if self._info is None:
            raise Unavailable("the model has not loaded yet")
        return self._info

    async def probe(self) -> None:
        """An inference, because Triton can report healthy after its Python process died."""
        fields = (await self._enqueue(ModelMessage({"op": "info"}), 0)).fields
        digests = bytes.fromhex(fields["model"]), bytes.fromhex(fields["tokenizer"])
        info = ModelInfo(*digests, fields["vocab"], fields["context"])
        self._info = self._info or info
        self.pages_used = fields["pages_used"]
        self.healthy = info == self._info
        if not self.healthy:
            log.error("Triton now serves another model; restart this gateway to use it")

    async def call(self, call: ModelMessage, prefill_tokens: int = 0) -> ModelMessage:
        if not self.healthy:
            raise NoAnswer("the model is not answering")
        result = await self._enqueue(call, prefill_tokens)
        if "error" in result.fields:
            raise ModelRefused(result.fields["error"])
        return result

    def _enqueue(self, call: ModelMessage, prefill_tokens: int) -> asyncio.Future[ModelMessage]:
        waiting = _Waiting(call, prefill_tokens, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._arrival.notify()
        if not self._pumping:
            self._pumping = True
            self._node.spawn(self._pump())
        return waiting.result

    async def _pump(self) -> None:
        try:
            while batch := self._take_batch():
                started = now()
                await self._run(batch)
                await self._regroup(len(batch), _REGROUP_SHARE * (now() - started))
        finally:
            self._pumping = False

    async def _regroup(self, answered: int, timeout_s: float) -> None:
        expected = len(self._waiting) + answered
        await self._arrival.wait_for(lambda: len(self._waiting) >= expected, timeout_s)

    def _take_batch(self) -> list[_Waiting]:
        """Every decoding step, and one chunk's worth of prefill, so that no stream stalls."""
        batch, later, prefill = [], [], 0
        for waiting in self._waiting:
            if waiting.result.cancelled():
                continue
            if waiting.prefill_tokens and prefill >= self._node.limits.prefill_chunk:
                later.append(waiting)
            else:
                batch.append(waiting)
                prefill += waiting.prefill_tokens
        self._waiting = later
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        try:
            results = await self._model.run([waiting.call for waiting in batch])
        except NoAnswer as error:
            if self.healthy:
                log.warning("the model stopped answering: %s", error)
            self.healthy = False
            for waiting in batch:
                if not waiting.result.cancelled():
                    waiting.result.set_exception(NoAnswer(str(error)))
        else:
            for waiting, result in zip(batch, results, strict=True):
                if not waiting.result.cancelled():
                    waiting.result.set_result(result)
