"""The scheduler, which decides which sessions a model runs next and which may hold KV memory.

Each drafter and verifier has one. It lives in the gateway, so it serves any engine and runs in the
simulation. The engine only executes the batches that it is sent.

A session asks for a step: one verify or draft request, after whatever prefill that needs. The loop
in `_run` then does what vLLM's does. `Admission` decides which sequences have room in the KV pool,
`Batcher` builds a batch from those that are ready, and `Executor` runs it and applies the replies.
"""

import asyncio
from typing import Any

from sdcp.protocol.wire.problems import SessionClosed
from sdcp.roles.scheduling.admission import Admission
from sdcp.roles.scheduling.batch import Batch
from sdcp.roles.scheduling.batcher import Batcher
from sdcp.roles.scheduling.executor import Executor
from sdcp.roles.scheduling.failures import Failures
from sdcp.roles.scheduling.health import ModelHealth
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp.roles.scheduling.prefill_share import PrefillShare
from sdcp.roles.scheduling.sequence import Step, TokenSequence
from sdcp.roles.scheduling.transfers import PrefixCache, Transfers
from sdcp.runtime.node import Node, Signal, now
from sdcp.runtime.ports import Model
from sdcp_models.interface.messages import InfoReply

_MAX_IN_FLIGHT = 2


class Scheduler:
    def __init__(self, node: Node, model: Model) -> None:
        self._node = node
        self._changed = Signal()
        self._failures = Failures()
        self._in_flight: list[Batch] = []
        self.health = ModelHealth(node, model)
        self.times = PassTimes()
        self.transfers = Transfers(self.health, self._changed.notify)
        self.admission = Admission(self.health, node.timing.stall_s)
        self.prefill_share = PrefillShare(self.admission.running, self._changed.notify)
        self.batcher = Batcher(
            node.limits, self.health, self.times, self.prefill_share, self._failures
        )

    def __len__(self) -> int:
        return len(self.batcher.ready) + len(self.admission.waiting)

    @property
    def info(self) -> InfoReply:
        return self.health.info

    def start(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._executor = Executor(
            self.health, self.times, self.prefill_share, self._failures, cache
        )
        # The loop never returns. `every` only starts it again if a bug makes it raise.
        self._node.every(self._node.timing.check_s, self._run)

    def submit(self, sequence: TokenSequence, step: Step) -> asyncio.Future[Any]:
        """Queue a step for the sequence, in place of any prefill that has not finished."""
        if sequence.released:
            raise SessionClosed("the session has ended")
        if refusal := self._failures.refusal(sequence.session):
            raise refusal
        self.health.require()
        self.batcher.replace_step(sequence, step)
        if sequence in self.admission.running:
            self._make_ready(sequence)
        else:
            self.admission.enqueue(sequence)
        self._changed.notify()
        return step.reply

    def release(self, sequence: TokenSequence) -> None:
        """End the sequence's step, and free its KV."""
        sequence.released = True
        sequence.end_step(SessionClosed("the session has ended"))
        if self.admission.remove(sequence):
            self.batcher.evict(sequence)
        self._changed.notify()

    async def _run(self) -> None:
        while True:
            await self._changed.wait_for(self._has_work, self._node.timing.check_s)
            await asyncio.sleep(0)  # Sessions that were woken together can all submit meanwhile.
            if not self._in_flight:
                self._fit_pool()
                await self._changed.wait_for(self._should_go, self.batcher.wait_s)
                if self.admission.may_admit:
                    self._fit_pool()
            elif not self._can_send_ahead():
                continue
            if self.transfers:
                await self.transfers.run()
            elif batch := self.batcher.build(self._in_flight):
                self._in_flight.append(batch)
                self._node.spawn(self._execute(batch))

    def _has_work(self) -> bool:
        if self._in_flight:
            return self._can_send_ahead()
        return bool(self.transfers) or self.admission.may_admit or self.batcher.has_work()

    def _should_go(self) -> bool:
        return bool(self.transfers) or not self.batcher.should_wait()

    def _can_send_ahead(self) -> bool:
        """Return whether the next batch may be sent while one is running. Page transfers,
        admission and preemption all need the model to be between batches.
        """
        if len(self._in_flight) >= _MAX_IN_FLIGHT or self.transfers or self.admission.may_admit:
            return False
        return self.batcher.decoding_fills_a_pass() and not self.admission.pool_is_outgrown()

    def _fit_pool(self) -> None:
        self.admission.fit(on_preempted=self.batcher.evict, on_admitted=self._make_ready)

    def _make_ready(self, sequence: TokenSequence) -> None:
        """Queue a running sequence's step, after a search of the caches if it has no KV."""
        if not sequence.step or sequence.in_flight or sequence not in self.admission.running:
            return
        sequence.last_used_at = now()
        lacks_kv = not (sequence.num_computed or sequence.fetch or sequence.goes_whole)
        if lacks_kv and self._cache.worth_fetching(sequence):
            sequence.fetch = self._node.spawn(self._cache.fetch(sequence))
            sequence.fetch.add_done_callback(lambda _: self._make_ready(sequence))
        if not sequence.fetch or sequence.fetch.done():
            self.batcher.queue(sequence, sequence.step)
            self._changed.notify()

    async def _execute(self, batch: Batch) -> None:
        try:
            await self._executor.run(batch, runs_alone=len(self._in_flight) == 1)
        finally:
            self._in_flight.remove(batch)
            self.batcher.on_ended(batch)
            for member in batch.members:
                self._make_ready(member.sequence)
            self._changed.notify()
