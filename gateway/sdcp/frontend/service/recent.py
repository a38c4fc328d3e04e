"""The last answers that this front end started, for each tenant. The live page lists them."""

from collections import defaultdict, deque
from hashlib import sha256
from typing import Any

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.tenants.access import ANYONE, Caller
from sdcp.runtime.node import now

MAX_ANSWERS_PER_KEY = 20


class RecentAnswers:
    def __init__(self, retention_s: float) -> None:
        self._retention_s = retention_s
        self._started: dict[bytes, deque[tuple[str, int, float]]] = defaultdict(
            lambda: deque(maxlen=MAX_ANSWERS_PER_KEY)
        )

    def note(self, metadata: AnswerMetadata, caller: Caller) -> None:
        self._started[caller.tenant_id].appendleft((metadata.id, metadata.created, now()))

    def listing(self, caller: Caller) -> list[dict[str, Any]]:
        return [
            {"name": _name(answer_id, caller), "created": created}
            for answer_id, created, at in self._started[caller.tenant_id]
            if now() - at < self._retention_s
        ]

    def answer_id(self, name: str, caller: Caller) -> str:
        """Return the answer id behind a name from the recent list, or else the name itself."""
        ids = (answer_id for answer_id, *_ in self._started[caller.tenant_id])
        return next((answer_id for answer_id in ids if _name(answer_id, caller) == name), name)


def _name(answer_id: str, caller: Caller) -> str:
    """Return an answer's name in the listing. Without API keys it hides the id, a secret there."""
    digest = sha256(answer_id.encode()).hexdigest()
    return f"answer-{digest[:12]}" if caller == ANYONE else answer_id
