"""Which weights a name is answered from, and how long an answer their verifiers can hold.

A session's contract names the target by the digest of its weights, and routers give the session
only to a verifier with that digest. The tokenizer cannot stand in for the digest, because all the
fine-tunes of one base model share it.

A front end whose settings name no digest adopts the one that the verifiers with its tokenizer
report, and keeps it until it is restarted. It takes no new request while they report several.

One whose settings do name the weights also takes their verifiers' tokenizer digest, if their file
was saved differently and has the same vocabulary.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sdcp.frontend.api_errors import ApiError
from sdcp.protocol.messages import Status, StatusRole

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Target:
    digest: bytes
    contexts: Sequence[int]
    """For each verifier, the most tokens that one session can hold, the prompt included."""


class TargetTracker:
    def __init__(
        self,
        tokenizer: bytes,
        digest: bytes | None,
        vocabulary: bytes = b"",
        max_context: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        """The digest for new contracts."""
        self.known_tokenizers = {tokenizer}
        """The digests of all the files that are known to hold our vocabulary."""
        self._vocabulary = vocabulary
        self._max_context = max_context
        self.has_verifier = False
        """Whether the last list of instances had a verifier with our tokenizer."""
        self.draft_models: Sequence[str] = ()
        """The digests, in hexadecimal, of the draft models in that list that suit it."""
        self.known_draft_models: set[str] = set()
        """Those, and the ones of earlier lists."""
        self.draft_names: Mapping[str, str] = {}
        """The digest of each that has told its name."""
        self.digest = digest
        self._is_named = digest is not None
        # The target, or the reason why there is none. It is one attribute because threads read it.
        self._state: Target | str = "No verifier with this model's tokenizer has come up yet."

    @property
    def ready(self) -> bool:
        return isinstance(self._state, Target)

    @property
    def is_available(self) -> bool:
        return self.ready and self.has_verifier

    def require(self) -> Target:
        if isinstance(state := self._state, str):
            raise ApiError(503, state)
        return state

    def is_served_by(self, status: Status) -> bool:
        if status.role == StatusRole.DRAFTER:
            return status.tokenizer == self.tokenizer or status.vocabulary == self._vocabulary
        return status.tokenizer == self.tokenizer and self.digest in (None, status.model)

    def observe(self, statuses: Sequence[Status]) -> Target | None:
        """Take in a router's list of live instances, and return the target if it is among them."""
        self._adopt_tokenizer(statuses)
        contexts: dict[bytes, list[int]] = {}
        draft_models, names = set(), dict[str, str]()
        for status in statuses:
            if not status.model:
                continue
            if status.role == StatusRole.DRAFTER:
                if self.is_served_by(status):
                    draft_models.add(status.model.hex())
                    names |= {status.name: status.model.hex()} if status.name else {}
            elif status.context and status.tokenizer == self.tokenizer:
                context = min(status.context, self._max_context or status.context)
                contexts.setdefault(status.model, []).append(context)
        self.draft_models = sorted(draft_models)
        self.known_draft_models |= draft_models
        self.draft_names = {**self.draft_names, **names}
        self.has_verifier = bool(contexts)
        if not contexts:
            return None  # The last target stands, so that a request can wait out a restart.
        if isinstance(state := self._choose(contexts), str):
            self.refuse(state)
            return None
        self._state = state
        return state

    def refuse(self, reason: str) -> None:
        if reason != self._state:
            log.warning("%s", reason)
        self._state = reason

    def _adopt_tokenizer(self, statuses: Sequence[Status]) -> None:
        alike = {
            status.tokenizer
            for status in statuses
            if self._is_named and status.role == StatusRole.VERIFIER and status.model == self.digest
            if status.tokenizer
            if status.tokenizer in self.known_tokenizers or status.vocabulary == self._vocabulary
        }
        self.known_tokenizers |= alike
        if alike and self.tokenizer not in alike:
            self.tokenizer = min(alike)

    def _choose(self, contexts: dict[bytes, list[int]]) -> Target | str:
        found = ", ".join(sorted(digest.hex()[:12] for digest in contexts))
        if len(contexts) > 1 and not self._is_named:
            return f"Set api.model_digest: the verifiers have different weights ({found})."
        self.digest = self.digest or next(iter(contexts))
        if self.digest not in contexts:
            return (
                f"No verifier has this front end's weights, {self.digest.hex()[:12]}. To serve "
                f"those that are up ({found}), restart it with their api.model_digest."
            )
        return Target(self.digest, contexts[self.digest])


def max_new_tokens(
    contexts: Sequence[int], prompt_tokens: int, asked: int | None, default: int | None
) -> int:
    """An answer's token limit. At least one of the contexts must be longer than the prompt.

    A session can fail over only to a verifier that holds its prompt and its whole limit. So where
    the client sets no limit, we take one that suits every verifier that has room for the prompt.
    A client's own limit is cut only when no verifier could meet it.
    """
    rooms = [context - prompt_tokens for context in contexts if context > prompt_tokens]
    if asked:
        return min(asked, max(rooms))
    return min([*rooms, default] if default else rooms)
