"""Load balancing: the choice of a verifier and a drafter for a session (section 6.1).

The choice is prefix-aware. The router remembers where it has sent prompts, and so guesses how much
of a new one each instance has in its prefix cache. A wrong guess costs a fetch or a prefill.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

from cachetools import LRUCache

from sdcp.protocol.extensions.resources import UNKNOWN_MODEL
from sdcp.protocol.rules import features
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Contract, Status, StatusRole
from sdcp.protocol.wire.problems import BadContract, Problem, Unavailable
from sdcp.roles.router.instances.catalogue import StoredCatalogue
from sdcp.roles.router.instances.registry import Registry
from sdcp_models.interface.features import rule_feature
from sdcp_models.interface.hashes import extend_page_hashes

# Each chunk of the prompt that an instance already holds counts as one session less there, up to
# this many points of load.
_MOST_AFFINITY = 25
_MOST_CHUNKS_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class Needs:
    """The facts about a session that decide which verifiers can serve it."""

    opening: Opening
    identity: bytes | None
    speculate: bool
    packed: bool = False

    def shortcoming(self, verifier: Status) -> str | None:
        opening, offered = self.opening, features.offered_by(verifier)
        if not _holds(verifier, length := len(opening.prompt) + opening.contract.max_new):
            return f"has a context of under {length} tokens"
        if missing := features.missing_for(opening, offered, self.speculate, self.packed):
            return f"lacks support for {' and '.join(missing)}"
        return None


class Selection:
    """The choice of instances. In every method, `placed` counts each one's unfinished sessions."""

    def __init__(self, registry: Registry, catalogue: StoredCatalogue, chunk_tokens: int) -> None:
        self._registry = registry
        self._catalogue = catalogue
        self._chunk_tokens = chunk_tokens
        self._sent = LRUCache[tuple[str, bytes | None, bytes], None](_MOST_CHUNKS_REMEMBERED)

    def note_sent(self, opening: Opening, to: Status) -> None:
        # A prompt's end is noted first, so that it is forgotten before its start.
        for chunk in reversed(self._chunks(opening)):
            self._sent[to.instance, to.boot_id, chunk] = None

    def verifiers(self, needs: Needs, placed: Counter[str]) -> list[Status]:
        """Return the verifiers that can serve the whole session, the least loaded first."""
        verifiers = self._verifiers_of(needs.opening.contract, needs.identity)
        suitable = [status for status in verifiers if not needs.shortcoming(status)]
        net_load = self._net_load(needs.opening, placed)
        return sorted(suitable, key=lambda status: (net_load(status), status.load))

    def successors(self, needs: Needs, placed: Counter[str]) -> list[Status]:
        """Return the verifiers that can take a session over from its log.

        A stored placement may have no identity. While the session's weights run under several,
        nothing shows which of them began the answer, so it waits.
        """
        running = {status.identity for status in self._verifiers_of(needs.opening.contract)}
        if needs.identity is None and len(running - {None}) > 1:
            return []
        return self.verifiers(needs, placed)

    def readers(self, placed: Counter[str]) -> list[Status]:
        """Return the verifiers that can serve the output of an ended session of any model."""
        able = filter(_reads_packed_logs, self._alive(StatusRole.VERIFIER))
        return sorted(able, key=lambda status: load(status, placed))

    def all_read_packed_logs(self) -> bool:
        return all(map(_reads_packed_logs, self._alive(StatusRole.VERIFIER)))

    def why_no_verifier(self, needs: Needs) -> Problem:
        verifiers = self._verifiers_of(needs.opening.contract, needs.identity)
        reasons = dict.fromkeys(map(needs.shortcoming, verifiers))
        if named := " or ".join(filter(None, reasons)):
            return BadContract(f"every verifier of this model {named}")
        if self._registry.is_foreign(needs.opening.contract):
            return BadContract("no verifier has this target model and tokenizer", UNKNOWN_MODEL)
        return Unavailable("no verifier of this model is up")

    def drafters(self, opening: Opening, committed: int, placed: Counter[str]) -> list[Status]:
        """Return the drafters that suit the session and have room, by acceptance rate and load."""
        contract, net_load = opening.contract, self._net_load(opening, placed)
        verifiers = self._verifiers_of(contract)
        if (named := opening.options.drafters) is None:
            # The session may have begun while its model was the cluster's only one.
            named = self._catalogue.watched.drafters_for(contract.target)
        suitable = [
            status
            for status in self._alive(StatusRole.DRAFTER)
            if status.tokenizer in (None, contract.tokenizer) or features.suits(status, verifiers)
            if (not contract.drafters or status.model in contract.drafters)
            and features.is_named_in(status, named)
            and rule_feature(contract.rule) in features.offered_by(status)
            and _holds(status, len(opening.prompt) + committed)
            and load(status, placed) < 100
        ]

        def score(drafter: Status) -> float:
            rates = [s.accept_milli for s in suitable if s.model == drafter.model]
            known = [rate for rate in rates if rate is not None]
            # An untried model ranks first, so that every model gets measured.
            return (1 + fmean(known or [1000])) * (100 - net_load(drafter))

        return sorted(suitable, key=lambda status: (-score(status), status.queue))

    def _net_load(self, opening: Opening, placed: Counter[str]) -> Callable[[Status], float]:
        """Return a measure of load that credits an instance for its cached part of the prompt."""
        chunks = self._chunks(opening)

        def net_load(status: Status) -> float:
            keys = ((status.instance, status.boot_id, chunk) for chunk in chunks)
            held = list(takewhile(self._sent.__contains__, keys))
            saved = 100 * len(held) / (status.capacity or 100)
            own = load(status, placed)
            return own if own >= 100 else own - min(saved, _MOST_AFFINITY)

        return net_load

    def _chunks(self, opening: Opening) -> list[bytes]:
        hashes: list[bytes] = []
        if scope := opening.contract.scope:
            extend_page_hashes(hashes, scope.hex(), opening.prompt, self._chunk_tokens)
        return hashes

    def _verifiers_of(self, contract: Contract, identity: bytes | None = None) -> list[Status]:
        """Return the live verifiers of a contract's model, and those that report no digests."""
        return [
            status
            for status in self._alive(StatusRole.VERIFIER)
            if status.model in (None, contract.target)
            and status.tokenizer in (None, contract.tokenizer)
            and (identity is None or status.identity in (None, identity))
        ]

    def _alive(self, role: StatusRole) -> list[Status]:
        return [status for status in self._registry.alive() if status.role == role]


def load(status: Status, placed: Counter[str]) -> float:
    """Return an instance's load in percent, by our count, which is fresher than its report."""
    return 100 * placed[status.instance] / status.capacity if status.capacity else status.load


def _holds(status: Status, tokens: int) -> bool:
    return status.context is None or tokens <= status.context


def _reads_packed_logs(verifier: Status) -> bool:
    return features.PACKED_LOGS in features.offered_by(verifier)
