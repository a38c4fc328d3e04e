"""Which instances probably have a prompt's first tokens in their prefix cache."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile

from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Status
from sdcp_models.interface.hashes import extend_page_hashes

_MOST_REMEMBERED = 100_000


class Affinity:
    """Guesses from where this router has sent prompts. A wrong guess costs a fetch or a prefill."""

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._sent: OrderedDict[tuple[str, bytes | None, bytes], None] = OrderedDict()

    def note(self, opening: Opening, instance: Status) -> None:
        for name in reversed(self._chunks(opening)):
            key = instance.instance, instance.boot_id, name
            self._sent[key] = None
            self._sent.move_to_end(key)
        while len(self._sent) > _MOST_REMEMBERED:
            self._sent.popitem(last=False)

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
