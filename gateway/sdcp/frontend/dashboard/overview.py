"""The live page's view of the instances that work for one model.

Routers list the instances, and each verifier reports running totals of its work. The difference
between two samples of those totals is one point of the history. The cluster is sampled only when
someone asks, and at most once a second however many ask.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sdcp.frontend.dashboard.payoff import judge
from sdcp.frontend.request.body import Json
from sdcp.protocol.extensions.activity import Activity
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp.protocol.wire.problems import Problem
from sdcp.rpc.peers import RouterClient, VerifierClient
from sdcp.runtime.node import Node, now

PERIOD_S = 1
HISTORY_S = 120
JUDGED_S = 10


@dataclass(slots=True)
class _Interval:
    start: float
    end: float
    totals: Counter[str] = field(default_factory=Counter)
    alone: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class _Instance:
    status: Status
    listed_at: float
    state: str = "up"
    activity: Activity | None = None
    measured_at: float = 0
    tokens_per_s: float = 0


class Overview:
    def __init__(
        self, node: Node, routers: Sequence[str], is_shown: Callable[[Status], bool]
    ) -> None:
        self._node = node
        self._router_uris = routers
        self._is_shown = is_shown
        self._timeout_s = node.timing.call_timeout_s / 2
        self._routers: dict[str, bool] = {}  # whether each router answered
        self._instances: dict[str, _Instance] = {}
        self._history: deque[_Interval] = deque()
        self._sampling: asyncio.Task[Json] | None = None
        self._began_at = self._sampled_at = self._taken_over_at = -float("inf")
        self._changed_at = -float("inf")
        """The time at which an instance was last seen to come or go."""

    async def current(self) -> Json:
        if not self._sampling or (self._sampling.done() and now() - self._began_at >= PERIOD_S):
            self._began_at, self._sampling = now(), self._node.spawn(self._sample())
        return await asyncio.shield(self._sampling)

    async def _sample(self) -> Json:
        if now() - self._sampled_at > HISTORY_S:
            self._instances.clear()
            self._history.clear()
        living = self._living()
        await self._list_instances()
        interval = _Interval(self._sampled_at, now())
        if self._living() != living:
            self._changed_at = interval.end
        verifiers = [i for i in self._instances.values() if i.status.role == StatusRole.VERIFIER]
        await asyncio.gather(*(self._measure(verifier, interval) for verifier in verifiers))
        if interval.end - interval.start <= HISTORY_S:
            self._history.append(interval)
        self._sampled_at = interval.end
        while self._history and self._history[0].end < interval.end - HISTORY_S:
            self._history.popleft()
        return {
            "routers": [
                {"uri": uri, "state": "up" if answered else "silent"}
                for uri, answered in self._routers.items()
            ],
            "instances": [_describe(self._instances[uri]) for uri in sorted(self._instances)],
            "history_s": HISTORY_S,
            "history": list(map(self._point, self._history)),
            "payoff": self._payoff(),
            "work": self._work(verifiers),
        }

    def _living(self) -> set[str]:
        return {uri for uri, instance in self._instances.items() if instance.state != "gone"}

    async def _list_instances(self) -> None:
        """Merge the routers' lists. If no router answers, the instances that we know are kept."""

        async def ask(uri: str) -> list[Status] | None:
            with suppress(Problem):
                return await RouterClient(self._node.transport, uri, self._timeout_s).instances()
            return None

        routers = self._router_uris
        lists = await asyncio.gather(*map(ask, routers))
        self._routers = {uri: found is not None for uri, found in zip(routers, lists, strict=True)}
        listed = {s.instance: s for found in lists for s in found or () if self._is_shown(s)}
        for uri, status in listed.items():
            instance = self._instances.setdefault(uri, _Instance(status, now()))
            instance.status, instance.listed_at = status, now()
        for uri, instance in list(self._instances.items()):
            if not any(self._routers.values()):
                instance.state = "gone" if instance.state == "gone" else "unknown"
            elif now() - instance.listed_at > HISTORY_S:
                del self._instances[uri]
            else:
                instance.state = "up" if uri in listed else "gone"

    async def _measure(self, verifier: _Instance, interval: _Interval) -> None:
        verifier.tokens_per_s = 0
        if verifier.state == "gone":
            return
        client = VerifierClient(self._node.transport, verifier.status.instance, self._timeout_s)
        try:
            activity = await client.activity()
        except Problem as problem:
            if problem.transient:  # Any other problem means that it reports no activity.
                verifier.state = "silent"
            return
        before, verifier.activity, verifier.state = verifier.activity, activity, "up"
        verifier.measured_at = interval.end
        totals, alone = Counter(dict(activity.totals)), Counter(activity.alone)
        if before and before.boot_id == activity.boot_id:
            totals, alone = totals - Counter(dict(before.totals)), alone - Counter(before.alone)
        if totals["takeovers"]:
            self._taken_over_at = interval.end
        if before is None:
            return
        interval.totals += totals
        interval.alone += alone
        verifier.tokens_per_s = totals["tokens"] / (interval.end - interval.start)

    def _point(self, interval: _Interval) -> Json:
        counts = ("tokens", "proposed", "accepted", "takeovers")
        return {
            "ago_s": round(self._sampled_at - interval.end, 2),
            "seconds": round(interval.end - interval.start, 3),
        } | {name: interval.totals[name] for name in counts}

    def _payoff(self) -> Json:
        """Judge whether speculation paid in the `JUDGED_S` seconds up to the last decoded token.

        Work from before an instance came or went is left out, since its cause may no longer hold.
        """
        busy = [i for i in self._history if i.totals["tokens"] and i.start >= self._changed_at]
        last = busy[-1].end if busy else self._sampled_at
        recent = [interval for interval in busy if interval.end > last - JUDGED_S]
        totals = sum((interval.totals for interval in recent), Counter[str]())
        alone = sum((interval.alone for interval in recent), Counter[str]())
        return judge(totals, alone) | {"ago_s": round(self._sampled_at - last)}

    def _work(self, verifiers: list[_Instance]) -> str:
        """Say whether answers are running, or are interrupted by the loss of their verifier."""
        holders = [v for v in verifiers if v.activity and v.activity.sessions]
        if any(verifier.state == "up" for verifier in holders):
            return "running"
        # A lost verifier's sessions wait until they are taken over or abandoned.
        settled_at = max(now() - self._node.timing.abandon_s, self._taken_over_at)
        return "interrupted" if any(v.measured_at > settled_at for v in holders) else "none"


def _describe(instance: _Instance) -> Json:
    status = instance.status
    facts: Json = {"uri": status.instance, "role": StatusRole(status.role).name.lower()}
    facts["state"] = instance.state
    facts["model"] = status.name or (status.model.hex()[:12] if status.model else None)
    if instance.state == "up":
        facts |= status.model_dump(include={"load", "queue", "accept_milli"})
        if instance.activity:
            facts |= {"sessions": instance.activity.sessions, "tokens_per_s": instance.tokens_per_s}
    return facts
