"""Which tokens each session holds in the KV pool, and on which pages. No tensors live here."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

PAGE_TOKENS = 16
IDLE_LIMIT_S = 600.0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class Session:
    used_at_s: float
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    pages: list[int] = field(default_factory=list)


class SessionTable:
    """Sessions from least to most recently used, and the pages that none of them holds."""

    def __init__(self, pages_total: int) -> None:
        self.pages_total = pages_total
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        # A stack, so that pages are reused before fresh memory is touched.
        self._free = list(reversed(range(pages_total)))

    def __len__(self) -> int:
        return len(self._sessions)

    def __getitem__(self, name: str) -> Session:
        return self._sessions[name]

    @property
    def pages_used(self) -> int:
        return self.pages_total - len(self._free)

    def holds(self, name: str, keep: int, prefix: str) -> bool:
        """Whether the session starts with `keep` tokens whose SHA-256 is `prefix`."""
        if keep == 0:
            return True
        session = self._sessions.get(name)
        if session is None or len(session.tokens) < keep:
            return False
        kept = np.asarray(session.tokens[:keep], "<i4")
        return hashlib.sha256(kept.tobytes()).hexdigest() == prefix

    def roll_back(self, name: str, keep: int, now_s: float) -> None:
        """Cut the session, which may be new, to `keep` tokens and the pages that they need."""
        session = self._sessions.setdefault(name, Session(now_s))
        session.used_at_s = now_s
        self._sessions.move_to_end(name)
        del session.tokens[keep:]
        self._free_pages(session, pages_for(keep))

    def reserve(self, lengths: Mapping[str, int]) -> None:
        """Give each named session pages for that many tokens, evicting others as needed.

        The named sessions must fit in the pool together.
        """
        for name, length in lengths.items():
            pages = self._sessions[name].pages
            while len(pages) < pages_for(length):
                if self._free:
                    pages.append(self._free.pop())
                else:
                    self.release(next(other for other in self._sessions if other not in lengths))

    def release(self, name: str) -> None:
        if (session := self._sessions.pop(name, None)) is not None:
            self._free_pages(session, 0)

    def release_idle(self, now_s: float) -> None:
        while self._sessions:
            name, oldest = next(iter(self._sessions.items()))
            if now_s - oldest.used_at_s < IDLE_LIMIT_S:
                return
            self.release(name)

    def _free_pages(self, session: Session, keep_pages: int) -> None:
        self._free.extend(reversed(session.pages[keep_pages:]))
        del session.pages[keep_pages:]
