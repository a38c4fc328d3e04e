"""Which tokens each session holds in the KV pool, and on which pages. No tensors live here."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

from sdcp_models.pages import PAGE_TOKENS, Pages, next_name, pages_for

IDLE_LIMIT_S = 600.0


@dataclass(slots=True)
class Session:
    root: bytes | None
    """What its pages' names start from; None if it shares none."""
    used_at_s: float = 0
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    pages: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)
    """Of its first pages, which it may no longer write."""


class SessionTable:
    """Sessions from least to most recently used."""

    def __init__(self, pages_total: int) -> None:
        self.pages = Pages(pages_total)
        self._sessions: OrderedDict[str, Session] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sessions)

    def __getitem__(self, name: str) -> Session:
        return self._sessions[name]

    def holds(self, name: str, keep: int, prefix: str, scope: str | None) -> bool:
        """Whether the session starts with `keep` tokens whose SHA-256 is `prefix`."""
        if keep == 0:
            return True
        session = self._sessions.get(name)
        if session is None or len(session.tokens) < keep or session.root != _root(scope):
            return False
        kept = np.asarray(session.tokens[:keep], "<i4")
        return sha256(kept.tobytes()).hexdigest() == prefix

    def open(self, name: str, keep: int, scope: str | None, now_s: float) -> list[int]:
        """Start a call on the session, which may be new. Returns what `roll_back` does."""
        session = self._sessions.setdefault(name, Session(None))
        session.root, session.used_at_s = _root(scope), now_s
        self._sessions.move_to_end(name)
        return self.roll_back(name, keep)

    def roll_back(self, name: str, keep: int) -> list[int]:
        """Cut the session to `keep` tokens. A named page cannot be cut, so it goes whole, and the
        tokens on it that were to be kept are returned, to be fed again.
        """
        session = self._sessions[name]
        length = keep - keep % PAGE_TOKENS if keep < len(session.names) * PAGE_TOKENS else keep
        lost = session.tokens[length:keep].tolist()
        self.pages.let_go(session.pages[pages_for(length) :])
        del session.pages[pages_for(length) :]
        del session.names[length // PAGE_TOKENS :]
        del session.tokens[length:]
        return lost

    def share(self, name: str, committed: int, upcoming: Sequence[int] = ()) -> int:
        """Name the full pages among the session's first `committed` tokens, and take over the
        pages that exist already. Returns how many of the `upcoming` tokens those brought in.
        """
        session = self._sessions[name]
        if session.root is None:
            return 0
        before, start = len(session.tokens), len(session.names) * PAGE_TOKENS
        unnamed = [*session.tokens[start:committed], *upcoming]
        for offset in range(0, len(unnamed) - PAGE_TOKENS + 1, PAGE_TOKENS):
            index, tokens = len(session.names), unnamed[offset : offset + PAGE_TOKENS]
            end = (index + 1) * PAGE_TOKENS
            page_name = next_name(session.names[-1] if index else session.root, tokens)
            if (page := self.pages.find(page_name)) is not None:
                self.pages.hold(page)
                self.pages.let_go(session.pages[index : index + 1])
                session.pages[index : index + 1] = [page]
                session.tokens[end - PAGE_TOKENS : end] = array("i", tokens)
            elif end <= len(session.tokens):
                self.pages.give_name(session.pages[index], page_name)
            else:
                break
            session.names.append(page_name)
        return len(session.tokens) - before

    def reserve(self, lengths: Mapping[str, int]) -> None:
        """Give each named session pages for that many tokens, evicting others as needed.

        The named sessions must fit in the pool together.
        """
        for name, length in lengths.items():
            pages = self._sessions[name].pages
            while len(pages) < pages_for(length):
                if (page := self.pages.take()) is not None:
                    pages.append(page)
                else:
                    self.release(next(other for other in self._sessions if other not in lengths))

    def release(self, name: str) -> None:
        if (session := self._sessions.pop(name, None)) is not None:
            self.pages.let_go(session.pages)

    def release_all(self, starting_with: str) -> None:
        for name in [name for name in self._sessions if name.startswith(starting_with)]:
            self.release(name)

    def release_idle(self, now_s: float) -> None:
        while self._sessions:
            name, oldest = next(iter(self._sessions.items()))
            if now_s - oldest.used_at_s < IDLE_LIMIT_S:
                return
            self.release(name)


def _root(scope: str | None) -> bytes | None:
    return None if scope is None else sha256(scope.encode()).digest()
