"""The instances that are alive, and which of them suits a session (section 6.1)."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from sdcp.ports import Delete, Entry, Put, Store
from sdcp.protocol import codec
from sdcp.protocol.identity import to_base64url
from sdcp.protocol.messages import Contract, Status, StatusRole
from sdcp.protocol.records import Opening, Stored
from sdcp.roles.node import Node, now
from sdcp.roles.router.affinity import Affinity

log = logging.getLogger(__name__)

MAX_TTL_S = 300
_REMEMBERED_MODELS = 64
# A chunk of the prompt that an instance holds outweighs one session there, up to this much load.
_MOST_AFFINITY = 25


class StoredStatus(Stored):
    status: Status


@dataclass(slots=True)
class _Known:
    status: Status
    expires_at: float
    first_hand_until: float


class Registry:
    """Expiry is by this router's clock. Reports also go to the store, where a router that has
    just started, or that an instance does not report to, finds them.
    """

    def __init__(self, node: Node, store: Store, prefix: str) -> None:
        self.prefix = prefix
        self.affinity = Affinity(node.limits.prefill_chunk)
        self._node = node
        self._store = store
        self._known: dict[str, _Known] = {}
        self._writing: set[str] = set()
        self._served: deque[tuple[bytes | None, bytes | None]] = deque(maxlen=_REMEMBERED_MODELS)

    def report(self, status: Status) -> None:
        expires_at = _expiry(status)
        self._learn(_Known(status, expires_at, expires_at))
        if status.ttl_ms and status.instance not in self._writing:
            self._writing.add(status.instance)
            self._node.spawn(self._write(status))

    def observe(self, entry: Entry) -> None:
        if entry.value is None:
            return
        status = codec.decode(StoredStatus, entry.value).status
        known = self._known.get(status.instance)
        if known is None or known.first_hand_until < now():
            self._learn(_Known(status, _expiry(status), 0))

    def _learn(self, known: _Known) -> None:
        status = known.status
        self._known[status.instance] = known
        digests = status.model, status.tokenizer
        if status.role == StatusRole.VERIFIER and digests not in self._served:
            self._served.append(digests)

    def is_foreign(self, contract: Contract) -> bool:
        """Whether we have heard from verifiers, and never from one of the contract's model."""
        return bool(self._served) and not any(
            model in (None, contract.target) and tokenizer in (None, contract.tokenizer)
            for model, tokenizer in self._served
        )

    def suspect(self, uri: str) -> None:
        """It did not answer: count it as expired until it reports again."""
        if self.is_alive(uri):
            log.warning("%r does not answer", uri)
            self._known[uri].expires_at = 0

    async def forget_expired(self) -> None:
        for uri, known in list(self._known.items()):
            if max(known.expires_at, known.first_hand_until) < now():
                await self._store.transact([], [Delete(self._key(uri))])
                if self._known.get(uri) is known:
                    del self._known[uri]

    def is_alive(self, uri: str, boot_id: bytes | None = None) -> bool:
        """Another boot id means that the process we knew has died, even within its TTL."""
        known = self._known.get(uri)
        if known is None or known.expires_at <= now():
            return False
        return boot_id is None or boot_id == known.status.boot_id

    def alive(self) -> list[Status]:
        return [known.status for uri, known in self._known.items() if self.is_alive(uri)]

    def verifiers(self, opening: Opening, length: int, placed: Counter[str]) -> list[Status]:
        """Those that can serve the contract, least burdened first."""
        contract, burden = opening.contract, self._burden(opening, placed)
        suitable = [
            status
            for status in self._suitable(StatusRole.VERIFIER, contract, length)
            if status.model in (None, contract.target)
        ]
        return sorted(suitable, key=lambda status: (burden(status), status.load))

    def drafters(self, opening: Opening, length: int, placed: Counter[str]) -> list[Status]:
        """Those that have room, by their model's acceptance weighed against their own burden."""
        contract, burden = opening.contract, self._burden(opening, placed)
        suitable = [
            status
            for status in self._suitable(StatusRole.DRAFTER, contract, length)
            if (not contract.drafters or status.model in contract.drafters)
            and load(status, placed) < 100
        ]

        def merit(drafter: Status) -> float:
            rates = [s.accept_milli for s in suitable if s.model == drafter.model]
            known = [rate for rate in rates if rate is not None]
            # An untried model ranks first, so that every model gets measured.
            return (1 + fmean(known or [1000])) * (100 - burden(drafter))

        return sorted(suitable, key=lambda status: (-merit(status), status.queue))

    def _burden(self, opening: Opening, placed: Counter[str]) -> Callable[[Status], float]:
        """An instance's load, less what it would save by holding the prompt."""
        chunks_held = self.affinity.chunks_held(opening)

        def burden(status: Status) -> float:
            saved = 100 * chunks_held(status) / (status.capacity or 100)
            own = load(status, placed)
            return own if own >= 100 else own - min(saved, _MOST_AFFINITY)

        return burden

    def _suitable(self, role: StatusRole, contract: Contract, length: int) -> list[Status]:
        return [
            status
            for status in self.alive()
            if status.role == role
            and status.tokenizer in (None, contract.tokenizer)
            and (status.context is None or length <= status.context)
        ]

    def _key(self, uri: str) -> str:
        return self.prefix + to_base64url(uri.encode())

    async def _write(self, status: Status) -> None:
        try:
            put = Put(self._key(status.instance), codec.encode(StoredStatus(status=status)))
            await self._store.transact([], [put])
        finally:
            self._writing.discard(status.instance)


def load(status: Status, placed: Counter[str]) -> float:
    """Our own count of an instance's sessions is fresher than its last report."""
    return 100 * placed[status.instance] / status.capacity if status.capacity else status.load


def _expiry(status: Status) -> float:
    return now() + min(status.ttl_ms / 1000, MAX_TTL_S)
