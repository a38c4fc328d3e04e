"""The allocator of the KV pool's pages, with prefix caching. This is level 1 of the cache.

A page is what vLLM calls a block. Once it is full of committed tokens it gets a prefix hash, and is
never written again. Any session with the same prefix and scope may then hold it too. When its last
holder lets go it becomes spare: it stays findable until its memory is needed. No tensors live here.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from sdcp_models.errors import ModelError

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_in(kv_mb: float, page_bytes: int) -> int:
    if kv_mb * 2**20 < page_bytes:
        raise ModelError(f"kv_mb must be at least {page_bytes / 2**20:.2f}, for one page")
    return int(kv_mb * 2**20 // page_bytes)


class PageAllocator:
    def __init__(self, total: int, on_discard: Callable[[int], None] = lambda _: None) -> None:
        """`on_discard` is told of each page whose contents will never be read again."""
        self.total = total
        self._on_discard = on_discard
        self._ref_counts = [0] * total
        self._hash_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}
        self._spare: OrderedDict[int, None] = OrderedDict()  # the oldest comes first
        # This is a stack, so that pages are reused before fresh memory is touched.
        self._free = list(reversed(range(total)))

    @property
    def spare(self) -> int:
        return len(self._spare)

    @property
    def held(self) -> int:
        return self.total - len(self._free) - len(self._spare)

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def allocate(self) -> int | None:
        """Return a page to write, or None if sessions hold them all."""
        if self._free:
            page = self._free.pop()
        elif self._spare:
            page, _ = self._spare.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
            self._on_discard(page)
        else:
            return None
        self._ref_counts[page] = 1
        return page

    def set_hash(self, page: int, page_hash: bytes) -> None:
        self._hash_of[page], self._page_of[page_hash] = page_hash, page

    def forget(self, pages: Sequence[int]) -> None:
        """Make these held pages unfindable, since their KV has turned out to be gone."""
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]

    def hold(self, page: int) -> None:
        self._ref_counts[page] += 1
        self._spare.pop(page, None)

    def free(self, pages: Sequence[int]) -> None:
        # The last page goes first, so that eviction shortens a prefix and leaves no hole in it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hash_of:
                self._spare[page] = None
            else:
                self._free.append(page)
                self._on_discard(page)
