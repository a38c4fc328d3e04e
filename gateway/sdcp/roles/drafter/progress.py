"""A drafter's knowledge of one session: its text, its acceptance, and where drafts come free."""

from dataclasses import dataclass, replace

from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.messages import M_LIMIT, Assignment, Options
from sdcp.roles.drafter.measurements import Measurements
from sdcp.roles.drafter.sources.draft_model import DraftSequence
from sdcp.roles.drafter.sources.lookup import LookupIndex
from sdcp.roles.drafter.sources.suffix_index import SuffixIndex
from sdcp.roles.instance import Instance
from sdcp.speculation.prediction import Prediction


@dataclass(frozen=True, slots=True)
class FreeDraft:
    """Tokens that take no model step, and the chance that each is accepted."""

    tokens: list[int]
    alpha: float


class Progress:
    """It carries over to the session's next assignment."""

    def __init__(
        self,
        drafter: Instance,
        measurements: Measurements,
        suffixes: SuffixIndex,
        assignment: Assignment,
        prompt: list[int],
    ) -> None:
        self.kv = DraftSequence(drafter, assignment, prompt)
        options = assignment.options or Options()
        self._suffixes, self._author = suffixes, options.author
        self.lookup = LookupIndex(prompt)
        self.prediction = Prediction(options.prediction) if options.prediction else None
        self.committed = 0
        self.digest = prompt_digest(assignment.contract, prompt)
        self.acceptance = measurements.initial_acceptance()
        if assignment.alpha_milli is not None:
            self.acceptance.alpha = assignment.alpha_milli / 1000
        self.acceptance_with_forced = replace(self.acceptance)
        """This also counts the tokens that a grammar forced, which can make poor drafts pay."""

    def extend(self, tokens: list[int]) -> None:
        self.kv.extend(tokens)
        self.lookup.extend(tokens)
        if self.prediction:
            self.prediction.extend(tokens)
        self.committed += len(tokens)
        self.digest = extend_digest(self.digest, tokens)

    def free_draft(self) -> FreeDraft | None:
        """The request's prediction while it is followed, or else an earlier session's text."""
        if self.prediction and self.prediction.is_followed:
            return FreeDraft(self.prediction.ahead(M_LIMIT), self.prediction.alpha)
        if self._author and (match := self._suffixes.match(self._author, self.kv.tokens)):
            return FreeDraft(match.following, match.alpha)
        return None

    def remember(self) -> None:
        """Let later sessions of the same author be drafted from this one's text."""
        if self._author:
            self._suffixes.add(self._author, self.kv.tokens)
