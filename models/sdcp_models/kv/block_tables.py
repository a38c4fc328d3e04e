"""Each session's block table: which tokens it has in the KV pool, and on which pages.

A gateway's scheduler admits only as many sessions as fit, and releases those that it preempts. The
evictions here are the fallback for what it cannot see: another gateway on the same engine, or a
gateway that died without releasing its sessions. No tensors live here.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sdcp_models.interface.hashes import PrefixHash, page_hash
from sdcp_models.interface.messages import Positional
from sdcp_models.kv.pages import PAGE_TOKENS, PageAllocator, pages_for
from sdcp_models.sampling.processors import Processor

IDLE_LIMIT_S = 600.0


@dataclass(slots=True)
class SessionTokens:
    scope: str | None = None
    """The cache scope within which the session shares prefix pages, or None to share none."""
    tokens: list[int] = field(default_factory=list)
    prefix_hash: PrefixHash = field(default_factory=PrefixHash)

    def holds(self, request: Positional) -> bool:
        """Return whether the session starts with the tokens that the request wants to keep."""
        if len(self.tokens) < request.keep or self.scope != request.scope:
            return False
        return self.prefix_hash.of(self.tokens, request.keep) == request.prefix


@dataclass(slots=True)
class BlockTable(SessionTokens):
    used_at_s: float = 0
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    """The prefix hashes of the leading pages that are shared, and so read-only."""
    processor: Processor | None = None
    """The session's logits processor, which is kept here so that it is freed with the session."""
    prompt_checked: int = 0
    """The number of leading tokens that are known to be those of the processor's prompt."""
    synced: int = 0
    """The number of leading tokens that a `SessionRunner` has too, and need not be sent again."""
    head_draft: list[int] = field(default_factory=list)
    """What the model's own head drafted after the `synced` tokens and the one that followed."""


class KvCache:
    def __init__(
        self, pages: PageAllocator, on_release: Callable[[str], None] = lambda _: None
    ) -> None:
        self.pages = pages
        self._on_release = on_release
        self._tables: OrderedDict[str, BlockTable] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._tables)

    def __contains__(self, session: str) -> bool:
        return session in self._tables

    def holds(self, request: Positional) -> bool:
        table = self._tables.get(request.session)
        return request.keep == 0 or (table is not None and table.holds(request))

    def open(self, session: str, scope: str | None, now_s: float) -> BlockTable:
        """Return the session's block table, creating it if need be, and mark it as just used."""
        if (table := self._tables.get(session)) is None:
            table = self._tables[session] = BlockTable()
        table.scope, table.used_at_s = scope, now_s
        self._tables.move_to_end(session)
        return table

    def roll_back(self, table: BlockTable, keep: int) -> list[int]:
        """Cut the session to `keep` tokens, and free the pages past them.

        A shared page cannot be cut, so it is given up whole. The tokens on it that were to be kept
        are returned, and the caller must compute them again.
        """
        cuts_shared_page = keep < len(table.page_hashes) * PAGE_TOKENS
        length = keep - keep % PAGE_TOKENS if cuts_shared_page else keep
        lost, pages = table.tokens[length:keep], pages_for(length)
        self.pages.free(table.pages[pages:])
        del table.pages[pages:], table.page_hashes[length // PAGE_TOKENS :], table.tokens[length:]
        if length < table.prefix_hash.length:
            table.prefix_hash = PrefixHash()
        if length < table.synced:
            table.synced, table.head_draft = length, []
        table.prompt_checked = min(table.prompt_checked, length)
        return lost

    def take_branch(self, table: BlockTable, position: int, token: int, page: int) -> None:
        """Make a winning branch's token and page the last ones in the session's block table."""
        index = position // PAGE_TOKENS
        self.pages.hold(page)
        self.pages.free(table.pages[index:])
        table.pages[index:], table.tokens[position:] = [page], [token]

    def share(self, table: BlockTable, committed: int, upcoming: Sequence[int] = ()) -> int:
        """Do prefix caching in both directions, and return how many `upcoming` tokens were found.

        The full pages among the session's first `committed` tokens become findable by others.
        Pages that the pool already has, for those tokens or for the upcoming ones, are taken over.
        """
        before, start = len(table.tokens), len(table.page_hashes) * PAGE_TOKENS
        if table.scope is None or committed + len(upcoming) - start < PAGE_TOKENS:
            return 0
        unhashed = [*table.tokens[start:committed], *upcoming]
        for offset in range(0, len(unhashed) - PAGE_TOKENS + 1, PAGE_TOKENS):
            index, tokens = len(table.page_hashes), unhashed[offset : offset + PAGE_TOKENS]
            end = (index + 1) * PAGE_TOKENS
            digest = page_hash(table.scope, table.page_hashes, tokens)
            if (page := self.pages.find(digest)) is not None:
                self.pages.hold(page)
                self.pages.free(table.pages[index : index + 1])
                table.pages[index : index + 1] = [page]
                table.tokens[end - PAGE_TOKENS : end] = tokens
            elif end <= len(table.tokens):
                self.pages.set_hash(table.pages[index], digest)
            else:
                break
            table.page_hashes.append(digest)
        return len(table.tokens) - before

    def reserve(self, lengths: Mapping[str, int]) -> None:
        """Give each of these sessions pages for that many tokens, evicting other sessions if the
        pool is full. They must fit in the pool together.
        """
        for session, length in lengths.items():
            pages = self._tables[session].pages
            while len(pages) * PAGE_TOKENS < length:
                if (page := self.pages.allocate()) is not None:
                    pages.append(page)
                else:
                    self.release(next(other for other in self._tables if other not in lengths))

    def release(self, session: str) -> None:
        if (table := self._tables.pop(session, None)) is not None:
            self.pages.free(table.pages)
            self._on_release(session)

    def release_all(self, starting_with: str) -> None:
        for session in [name for name in self._tables if name.startswith(starting_with)]:
            self.release(session)

    def release_idle(self, now_s: float) -> None:
        while self._tables:
            session, oldest = next(iter(self._tables.items()))
            if now_s - oldest.used_at_s < IDLE_LIMIT_S:
                return
            self.release(session)
