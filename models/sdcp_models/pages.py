"""Level 1 of the cache: who holds each page of the KV pool, and which prefix it continues.

A page that is full of committed tokens gets a name, and is never written again. Any session with
the same prefix and scope may then hold it too, and it outlives its last holder until the room is
needed. No tensors live here.
"""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from sdcp_models.errors import ModelError

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_in(kv_mb: float, page_bytes: int) -> int:
    if kv_mb * 2**20 < page_bytes:
        raise ModelError(f"kv_mb must be at least {page_bytes / 2**20:.2f}, for one page")
    return int(kv_mb * 2**20 // page_bytes)


def next_name(previous: bytes, tokens: Sequence[int]) -> bytes:
    """The first page's `previous` is the SHA-256 of the scope."""
    return sha256(previous + np.asarray(tokens, "<i4").tobytes()).digest()


class Pages:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}
        self._spare: OrderedDict[int, None] = OrderedDict()  # named and not held, oldest first
        # A stack, so that pages are reused before fresh memory is touched.
        self._free = list(reversed(range(total)))

    @property
    def spare(self) -> int:
        return len(self._spare)

    @property
    def held(self) -> int:
        return self.total - len(self._free) - len(self._spare)

    def find(self, name: bytes) -> int | None:
        return self._named.get(name)

    def take(self) -> int | None:
        """A page to write, or None if all are held."""
        if self._free:
            page = self._free.pop()
        elif self._spare:
            page, _ = self._spare.popitem(last=False)
            del self._named[self._names.pop(page)]
        else:
            return None
        self._holders[page] = 1
        return page

    def give_name(self, page: int, name: bytes) -> None:
        self._names[page], self._named[name] = name, page

    def hold(self, page: int) -> None:
        self._holders[page] += 1
        self._spare.pop(page, None)

    def let_go(self, pages: Sequence[int]) -> None:
        # The last first, so that eviction shortens a prefix and never leaves a hole in it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._names:
                self._spare[page] = None
            else:
                self._free.append(page)
