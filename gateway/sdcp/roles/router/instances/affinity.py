"""Prefix-aware routing: a guess at how much of a prompt each instance has in its prefix cache."""

from collections.abc import Callable
from itertools import takewhile

from cachetools import LRUCache

from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Status
from sdcp_models.interface.hashes import extend_page_hashes

_MOST_REMEMBERED = 100_000


class Affinity:
    """A record of where this router has sent prompts. A wrong guess costs a fetch or a prefill."""

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._sent = LRUCache[tuple[str, bytes | None, bytes], None](_MOST_REMEMBERED)

    def note(self, opening: Opening, instance: Status) -> None:
        for name in reversed(
            self._chunks(opening)
        ):  # A prompt's end is forgotten before its start.
            self._sent[instance.instance, instance.boot_id, name] = None

    def chunks_held(self, opening: Opening) -> Callable[[Status], int]:
        names = self._chunks(opening)

        def count(status: Status) -> int:
            keys = ((status.instance, status.boot_id, name) for name in names)
            return len(list(takewhile(self._sent.__contains__, keys)))

        return count

    def _chunks(self, opening: Opening) -> list[bytes]:
        names: list[bytes] = []
        if scope := opening.contract.scope:
            extend_page_hashes(names, scope.hex(), opening.prompt, self._chunk_tokens)
        return names
