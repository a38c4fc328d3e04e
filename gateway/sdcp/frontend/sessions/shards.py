"""Spreads answers over shards, and over the routers of each.

A shard is a whole cluster below the front ends: an etcd cluster, with the routers, verifiers and
drafters that use it. Shards know nothing of each other, so nothing in one grows with their number.

The id of an answer's first session says where the answer is. Its first bytes name the shard, unless
that is the one in `routers`, so any front end finds the answer with no look-up, and adding a shard
moves nothing. Its last byte picks the router. Both follow from the start of the prompt, so that
requests which share a prefix go where it is cached, unless that place is much busier than the rest.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import starmap
from statistics import fmean
from typing import NamedTuple, Self

from sdcp.protocol.extensions.resources import Instances
from sdcp.protocol.wire.digests import pack_tokens
from sdcp.protocol.wire.identifiers import SESSION_ID_BYTES
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp.rpc.peers import Routers
from sdcp.runtime.node import Node, now

_Digests = tuple[bytes | None, bytes | None]  # of the model's identity and of the tokenizer

_TAG_BYTES = 4
_MOST_OVER_MEAN_LOAD = 25  # points of load that a shard may have for a prefix that it holds


@dataclass(slots=True, eq=False)
class Shard:
    name: str | None
    tag: bytes
    routers: Routers
    statuses: Sequence[Status] = ()
    heard_at: float = -float("inf")

    async def refresh(self) -> Instances:
        listing = await self.routers.listing()
        self.statuses, self.heard_at = listing.instances, now()
        return listing


class _Offer(NamedTuple):
    """The mean load and the longest context of one shard's verifiers of a model."""

    load: float
    context: int

    @classmethod
    def of(cls, verifiers: Sequence[Status]) -> Self:
        context = max(status.context or 0 for status in verifiers)
        return cls(fmean(status.load for status in verifiers), context)


class Shards:
    def __init__(
        self, node: Node, others: Mapping[str, Sequence[str]], draining: Collection[str] = ()
    ) -> None:
        def shard(name: str | None, uris: Sequence[str]) -> Shard:
            tag = b"" if name is None else sha256(name.encode()).digest()[:_TAG_BYTES]
            return Shard(name, tag, Routers(node.transport, uris, node.timing.call_timeout_s))

        self.first = shard(None, node.routers)
        """The shard of the setting `routers`, which also keeps the catalogue."""
        self.router_uris = [*node.routers, *(uri for uris in others.values() for uri in uris)]
        self._others = {own.tag: own for own in starmap(shard, others.items())}
        self._all = [self.first, *self._others.values()]
        self._node = node
        self._draining = draining
        self.are_several = bool(others)
        self._offers: dict[_Digests, dict[Shard, _Offer]] = {}
        """The load and context of each shard that has, or last had, a verifier of each model."""

    def start(self) -> None:
        """Start polling each shard separately, so that one which hangs delays no other."""
        for shard in self._others.values():
            self._node.every(self._node.timing.check_s, shard.refresh)
        for shard in self._all:
            self._node.every(self._node.timing.check_s, shard.routers.try_failed_by_reading)

    async def refresh_others(self) -> None:
        if asking := [self._node.spawn(shard.refresh()) for shard in self._others.values()]:
            await asyncio.wait(asking, timeout=self._node.timing.call_timeout_s / 2)

    def survey(self) -> list[Status]:
        """List the instances of the shards that answer or, if none does, the last known of all."""
        recently = now() - self._node.timing.status_ttl_s
        shards = [shard for shard in self._all if shard.heard_at > recently] or self._all
        verifiers: dict[_Digests, dict[Shard, list[Status]]] = {}
        for shard in shards:
            for status in shard.statuses:
                if status.role == StatusRole.VERIFIER:
                    digests = status.identity or status.model, status.tokenizer
                    by_shard = verifiers.setdefault(digests, {})
                    by_shard.setdefault(shard, []).append(status)
        self._offers = self._offers | {
            digests: {shard: _Offer.of(own) for shard, own in by_shard.items()}
            for digests, by_shard in verifiers.items()
        }
        return [status for shard in shards for status in shard.statuses]

    def of(self, first_session: bytes) -> Shard:
        return self._others.get(first_session[:_TAG_BYTES], self.first)

    def new_session(
        self, digests: _Digests, tokens: int, scope: bytes, prompt: Sequence[int]
    ) -> bytes:
        """Pick an answer's first session id, which decides its shard. This is thread-safe."""
        offers = self._offers.get(digests, {})
        loads = {shard: offer.load for shard, offer in offers.items() if offer.context >= tokens}
        chunk, random = self._node.limits.cpu_chunk, self._node.rng.randbytes(SESSION_ID_BYTES)
        prefix = prompt[:chunk]
        key = sha256(scope + pack_tokens(prefix)).digest() if len(prefix) == chunk else random
        shard = self._choose(loads or {self.first: 0}, key)
        session = shard.tag + random[len(shard.tag) :]
        preferred = session[:-1] + key[-1:]
        return session if shard.routers.is_crowded(preferred) else preferred

    def _choose(self, loads: Mapping[Shard, float], key: bytes) -> Shard:
        staying = {shard: load for shard, load in loads.items() if shard.name not in self._draining}
        loads = staying or loads  # A model that only a draining shard has must still answer.
        most = fmean(loads.values()) + _MOST_OVER_MEAN_LOAD
        roomy = [shard for shard, load in loads.items() if load <= most and load < 100]
        return max(roomy or loads, key=lambda shard: sha256(key + shard.tag).digest())
