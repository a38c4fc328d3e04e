"""Which sessions may use a model's KV pool, when not all of them fit."""

from collections.abc import Sequence
from dataclasses import dataclass

# For a draft, and for the unused part of a session's last page.
_SLACK_TOKENS = 32
# A session starts only with room to grow, or it would be pushed out again right after its prefill.
_GROWTH_TOKENS = 64


@dataclass(slots=True)
class _Claim:
    tokens: int
    called_at: float
    pages: Sequence[bytes]
    running: bool = False


class KvBudget:
    """The oldest sessions that fit run, and the rest wait. If all ran, each would evict another
    at every step, and every token would cost a prefill.
    """

    def __init__(self, idle_s: float) -> None:
        self._idle_s = idle_s
        self._claims: dict[str, _Claim] = {}  # oldest first

    def claim(self, session: str, tokens: int, pages: Sequence[bytes], now: float) -> None:
        """`pages` names those of its pages that another session may share."""
        claim = self._claims.setdefault(session, _Claim(tokens, now, pages))
        claim.tokens, claim.called_at, claim.pages = tokens, now, pages

    def release(self, session: str) -> None:
        self._claims.pop(session, None)

    def admit(self, pool_tokens: int, page_tokens: int, waiting: set[str], now: float) -> set[str]:
        """Those of the waiting sessions that may run."""
        admitted, used = set(), 0
        counted: set[bytes] = set()
        most = sum(c.tokens + _SLACK_TOKENS + _GROWTH_TOKENS for c in self._claims.values())
        for session, claim in self._claims.items():
            if session in waiting:
                claim.called_at = now
            elif now - claim.called_at > self._idle_s:
                continue  # its pages are the first that the model evicts
            needed = claim.tokens + _SLACK_TOKENS
            if most > pool_tokens:  # otherwise sharing is not worth the time that counting takes
                needed -= page_tokens * len(counted.intersection(claim.pages))
                counted.update(claim.pages)
            growth = 0 if claim.running else _GROWTH_TOKENS
            claim.running = not used or used + needed + growth <= pool_tokens
            if claim.running:
                admitted.add(session)
            used += needed + (0 if claim.running else growth)
        return admitted
