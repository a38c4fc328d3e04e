"""Tracks the verifiers that answer for a model's name, and how long an answer they can hold.

A name stands for one identity: weights, a configuration and arithmetic. The front end asks routers
for that identity with each session. The tokenizer cannot stand in for the weights, because all the
fine-tunes of one base model share it.

Settings and files often leave the arithmetic open. The front end then takes the identity of the
verifiers that fit the rest, as soon as they all have the same one, and keeps it until it is
restarted. Verifiers of another identity get none of the name's sessions.

It also takes its verifiers' tokenizer digest, if their file was saved differently and has the same
vocabulary.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sdcp.frontend.errors import ApiError
from sdcp.protocol.rules.features import is_named_in
from sdcp.protocol.rules.model_matching import Wanted, describe_model
from sdcp.protocol.wire.messages import Status, StatusRole

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Target:
    digest: bytes
    """The digest of the target's weights, for the contract."""
    identity: bytes | None
    """The digest of weights, configuration and arithmetic, if the verifiers report one."""
    contexts: Sequence[int]
    """For each verifier, the most tokens that one session can hold, the prompt included."""


class TargetTracker:
    def __init__(
        self,
        tokenizer: bytes,
        wanted: Wanted,
        vocabulary: bytes = b"",
        max_context: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        """The tokenizer's digest, for new contracts."""
        self.known_tokenizers = {tokenizer}
        """The digests of all the tokenizer files that are known to hold this vocabulary."""
        self._vocabulary = vocabulary
        self._max_context = max_context
        self.has_verifier = False
        """Whether the last list of instances had a verifier of the model."""
        self.draft_models: Sequence[str] = ()
        """The hexadecimal digests of the draft models that are up and suit this model."""
        self.known_draft_models: set[str] = set()
        """The digests of every allowed draft model that has been seen since start-up."""
        self.draft_names: Mapping[str, str] = {}
        """The digests of the draft models that report a name, keyed by that name."""
        self.allowed_drafters: list[bytes] | None = None
        """The only draft models that may see this model's prompts, or None if all may."""
        self._wanted = wanted
        self._identity: bytes | None = None
        # The target, or the reason why there is none. It is one attribute because threads read it.
        self._state: Target | str = "No verifier of this model has come up yet."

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

    def allow_drafters(self, digests: Collection[bytes] | None) -> None:
        self.allowed_drafters = None if digests is None else sorted(digests)
        if digests is not None:
            self.known_draft_models = self.known_draft_models & {own.hex() for own in digests}

    def is_served_by(self, status: Status) -> bool:
        if status.role == StatusRole.DRAFTER:
            if not is_named_in(status, self.allowed_drafters):
                return False
            return status.tokenizer == self.tokenizer or status.vocabulary == self._vocabulary
        return status.tokenizer == self.tokenizer and self._is_ours(status)

    def observe(self, statuses: Sequence[Status], is_alone: bool = True) -> None:
        """Update the model's verifiers from a router's list. A sole model is `is_alone`."""
        self._adopt_tokenizer(statuses)
        self._note_drafters(statuses)
        verifiers = [
            status
            for status in statuses
            if status.role == StatusRole.VERIFIER and status.model and status.context
            if status.tokenizer == self.tokenizer
        ]
        own = list(filter(self._is_ours, verifiers))
        self.has_verifier = bool(own)
        if len(identities := {status.identity for status in own} - {None}) > 1:
            self._refuse("The verifiers of this model's weights give different logits.", own)
        elif own:
            self._identity = self._identity or next(iter(identities), None)
            contexts = [status.context or 0 for status in own]
            capped = [min(context, self._max_context or context) for context in contexts]
            self._state = Target(own[0].model or b"", self._identity, capped)
        # Otherwise the last target stands, so that a request can wait out a restart. That is no
        # use if the cluster's only model has been replaced.
        elif verifiers and is_alone:
            self._refuse("No verifier runs the model that this name stands for.", verifiers)
        elif not self.ready and (alike := [s for s in verifiers if s.model == self._wanted.digest]):
            self._refuse("This model's weights run in another configuration or arithmetic.", alike)

    def _is_ours(self, status: Status) -> bool:
        is_same = self._identity is None or status.identity in (None, self._identity)
        return is_same and self._wanted.admits(status)

    def _refuse(self, fault: str, verifiers: Sequence[Status]) -> None:
        reason = (
            f"{fault} To choose one of those that are up, restart the front end with its digest as "
            "api.model_digest, or pass that to `sdcp model add --digest`: "
            f"{', '.join(sorted(set(map(describe_model, verifiers))))}."
        )
        if reason != self._state:
            log.warning("%s", reason)
        self._state = reason

    def _note_drafters(self, statuses: Sequence[Status]) -> None:
        drafters = [
            (status.name, status.model.hex())
            for status in statuses
            if status.role == StatusRole.DRAFTER and status.model and self.is_served_by(status)
        ]
        self.draft_models = sorted({digest for _, digest in drafters})
        self.known_draft_models |= set(self.draft_models)
        self.draft_names = {**self.draft_names, **{name: own for name, own in drafters if name}}

    def _adopt_tokenizer(self, statuses: Sequence[Status]) -> None:
        alike = {
            status.tokenizer
            for status in filter(self._is_ours, statuses)
            if status.tokenizer
            if status.tokenizer in self.known_tokenizers or status.vocabulary == self._vocabulary
        }
        self.known_tokenizers |= alike
        if alike and self.tokenizer not in alike:
            self.tokenizer = min(alike)


def max_new_tokens(
    contexts: Sequence[int], prompt_tokens: int, asked: int | None, default: int | None
) -> int:
    """Return an answer's token limit. At least one context must be longer than the prompt.

    A session can fail over only to a verifier that holds its prompt and its whole limit. So where
    the client sets no limit, we take one that suits every verifier that has room for the prompt.
    A client's own limit is cut only when no verifier could meet it.
    """
    rooms = [context - prompt_tokens for context in contexts if context > prompt_tokens]
    if asked:
        return min(asked, max(rooms))
    return min([*rooms, default] if default else rooms)
