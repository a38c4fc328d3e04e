"""Round robin between API keys, so that a burst from one delays another by only a few requests."""

from collections.abc import Iterable
from itertools import chain, zip_longest

from sdcp.roles.scheduling.sequence import TokenSequence


class Turns:
    def __init__(self) -> None:
        self._owners: dict[bytes, None] = {}  # The first owner has the next turn.

    def order(self, sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
        """Order the sequences round-robin by API key, with keys that are new going last."""
        queues: dict[bytes, list[TokenSequence]] = {owner: [] for owner in self._owners}
        for sequence in sequences:
            queues.setdefault(sequence.owner, []).append(sequence)
        self._owners = {owner: None for owner, queue in queues.items() if queue}
        return list(filter(None, chain.from_iterable(zip_longest(*queues.values()))))

    def take(self, sequence: TokenSequence) -> None:
        self._owners.pop(sequence.owner, None)
        self._owners[sequence.owner] = None
