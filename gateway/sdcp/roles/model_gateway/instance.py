"""The base of the drafter and the verifier: a model, status reports (section 6.1) and draining."""

import asyncio
from abc import ABC, abstractmethod
from functools import lru_cache, partial
from typing import ClassVar

from sdcp.protocol.extensions.resources import Usage
from sdcp.protocol.wire.identifiers import Peer
from sdcp.protocol.wire.messages import MAX_DRAFTER_NAME, Cost, Event, Status, StatusRole
from sdcp.protocol.wire.problems import Problem
from sdcp.roles.cache_client.caches import Caches
from sdcp.roles.cache_client.objects import Objects
from sdcp.roles.cache_client.page_publisher import PagePublisher
from sdcp.roles.cache_client.prefix_cache import SharedPrefixCache
from sdcp.roles.cache_client.stored_pages import StoredPages
from sdcp.roles.scheduling.scheduler import Scheduler
from sdcp.rpc.peers import RouterClient, Routers
from sdcp.rpc.resources import Call, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Model, Request, Response
from sdcp.speculation.head import HeadGain, HeadPlan

_REPORTS_PER_TTL = 4
_EVENT_PAUSES_S = (0.05, 0.25, 1)


@lru_cache(maxsize=1)  # Every round of a batch asks for the same cost.
def _cost(floor_s: float, row_s: float, sessions: int) -> Cost:
    return Cost(pass_us=round(1e6 * floor_s), row_us=round(1e6 * row_s), sessions=sessions)


class Instance(ABC):
    role: ClassVar[StatusRole]
    resources: Resources

    def __init__(self, node: Node, model: Model) -> None:
        self.node = node
        self.scheduler = Scheduler(node, model)
        self.caches = Caches(node)
        self.objects = Objects(node, self.caches)
        self.stored = StoredPages(node, self.caches, self.scheduler)
        self.publisher = PagePublisher(node, self.stored, self.sessions)
        self.prefix_cache = SharedPrefixCache(node, self.stored, self.publisher)
        self.routers = Routers(node.transport, node.routers, node.timing.call_timeout_s)
        self.head = HeadGain()
        self.self_decoding = 0
        """The number of sessions that are decoding without a drafter."""
        self.draining = False
        self._boot_id = node.rng.randbytes(16)
        self._registered_at = dict.fromkeys(node.routers, False)

    @abstractmethod
    def sessions(self) -> int:
        """Return the number of unfinished sessions at this instance."""

    @abstractmethod
    def features(self) -> list[str]:
        """Return the features that the instance lists in its status: its engine's, and its own."""

    def accept_milli(self) -> int | None:
        return None

    def fit(self) -> bool:
        """Return whether routers should count on this instance."""
        return self.scheduler.health.healthy and not self.draining

    def set_gauges(self) -> None:
        metrics.session_limit.set(self.node.limits.sessions)
        waiting = min(self.sessions(), len(self.scheduler.admission.waiting))
        metrics.running.set(self.sessions() - waiting)
        metrics.waiting.set(waiting)
        metrics.model_up.set(self.scheduler.health.healthy)
        if info := self.scheduler.health.latest:
            metrics.kv_usage.set(info.pages_used * info.page_tokens / info.pool_tokens)

    def load(self) -> int:
        return min(100, 100 * self.sessions() // self.node.limits.sessions)

    def cost(self) -> Cost | None:
        """Return a forward pass's cost, by which drafters and routers plan. With `limits.back_off`
        unset, return None, so that they speculate whether or not it pays.
        """
        if not self.node.limits.back_off:
            return None
        cost, head = self.measured_cost(), self.head_plan()
        return cost.model_copy(update={"head_us": round(1e6 * head.token_s)}) if head.m else cost

    def head_plan(self) -> HeadPlan:
        """Plan the drafts of the model's own head. With `limits.back_off` unset, they are whole."""
        info = self.scheduler.info
        if not (info.head_tokens and self.node.limits.back_off):
            return HeadPlan(info.head_tokens)
        return self.head.plan(self.measured_cost(), info.head_tokens, info.head_s, now())

    def measured_cost(self) -> Cost:
        times = self.scheduler.times
        return _cost(times.floor_s, times.row_s, self.sessions())

    def status(self) -> Status:
        info = self.scheduler.info
        return Status(
            instance=self.node.uri,
            role=self.role,
            load=self.load(),
            queue=len(self.scheduler),
            accept_milli=self.accept_milli(),
            cache_mbps=self.stored.mbps,
            ttl_ms=round(1000 * self.node.timing.status_ttl_s) if self.fit() else 0,
            model=info.model,
            tokenizer=info.tokenizer,
            vocabulary=bytes.fromhex(info.vocabulary) or None,
            name=info.name[:MAX_DRAFTER_NAME] or None,
            context=info.context,
            boot_id=self._boot_id,
            capacity=self.node.limits.sessions,
            features=self.features(),
        )

    def start(self) -> None:
        period_s = self.node.timing.status_ttl_s / _REPORTS_PER_TTL
        self.scheduler.start(self.prefix_cache)
        self.node.every(period_s, self._probe)
        self.node.every(period_s, self.scheduler.health.notice_hang)
        self.node.every(self.node.timing.check_s, self.routers.try_failed_by_notifying)
        for router in self.node.routers:
            self.node.every(period_s, partial(self._report, router))

    async def _probe(self) -> None:
        """Probe the model, and report to the routers at once if it has just come up."""
        was_fit = self.fit()
        await self.scheduler.health.probe()
        if self.fit() and not was_fit:
            self._report_now()

    def _report_now(self) -> list[asyncio.Task[None]]:
        return [self.node.spawn(self._report(router)) for router in self.node.routers]

    async def handle(self, peer: Peer, request: Request) -> Response:
        return await self.resources.handle(peer, request)

    async def drain(self) -> None:
        """Withdraw the status, and keep serving until the routers have moved every session."""
        self.draining = True
        reports = self._report_now()
        deadline = now() + self.node.timing.drain_s
        while now() < deadline and (self.sessions() or not all(r.done() for r in reports)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def usage(self, _: Call) -> Usage:
        info = self.scheduler.info
        return Usage(
            load=self.load(),
            sessions=self.sessions(),
            model=info.model,
            tokenizer=info.tokenizer,
            vocab=info.vocab,
            device=info.device,
            kv_pages=info.pages_used,
            levels=[self.prefix_cache.level_1()] if info.page_bytes else [],
            cache_faults=self.caches.faults,
            cache_mbps=self.stored.mbps,
            unpublished_pages=len(self.publisher),
        )

    def announce(self, event: Event) -> None:
        self.node.spawn(self._send_event(event))

    async def _send_event(self, event: Event) -> None:
        # Events are hints. If these tries fail, a router's next check finds the same state.
        for pause_s in _EVENT_PAUSES_S:
            try:
                await self.routers.notify(event)
                return
            except Problem as problem:
                if not problem.transient:
                    raise
                await asyncio.sleep(pause_s)

    async def _report(self, router: str) -> None:
        # An unfit instance sends one status that has already expired, then stays silent.
        if self.fit() or self._registered_at[router]:
            self._registered_at[router] = self.fit()
            timeout_s = self.node.timing.status_ttl_s / 2
            await RouterClient(self.node.transport, router, timeout_s).report(self.status())
