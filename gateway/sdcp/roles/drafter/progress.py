"""What a drafter keeps about a session, also from one assignment to the next."""

from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.messages import Assignment, Options
from sdcp.roles.drafter.measurements import Measurements
from sdcp.roles.drafter.sources.draft_model import DraftModel
from sdcp.roles.drafter.sources.lookup import PromptLookup
from sdcp.roles.drafter.sources.prediction import PredictedText
from sdcp.roles.drafter.sources.suffix_index import EarlierTexts, SuffixIndex
from sdcp.roles.model_gateway.instance import Instance
from sdcp.speculation.allowed_drafters import LOOKUP_DIGEST


class Progress:
    """A session's committed text, and the sources of drafts that follow it."""

    def __init__(
        self,
        drafter: Instance,
        measurements: Measurements,
        suffixes: SuffixIndex,
        assignment: Assignment,
        prompt: list[int],
    ) -> None:
        options = assignment.options or Options()
        self.measurements = measurements
        self._opening = assignment.contract, prompt
        self.committed = 0
        self.digest = prompt_digest(assignment.contract, prompt)
        self.model = DraftModel(drafter, measurements, assignment, prompt)
        self.prediction = PredictedText(options.prediction) if options.prediction else None
        self.may_quote = options.quotable is not None
        stand_in = self.model if drafter.scheduler.info.model == LOOKUP_DIGEST else None
        sources = [
            self.prediction,
            EarlierTexts(suffixes, options.author, self.model) if options.author else None,
            PromptLookup([*(options.quotable or ()), *prompt], stand_in),
        ]
        self.other_sources = [source for source in sources if source is not None]
        """The sources beside the draft model, in their order of precedence."""

    def serves(self, assignment: Assignment, prompt: list[int]) -> bool:
        """Return whether a later assignment can reuse this session's text and KV."""
        is_same_session = (assignment.contract, prompt) == self._opening
        return is_same_session and assignment.committed >= self.committed

    def extend(self, tokens: list[int]) -> None:
        for source in (*self.other_sources, self.model):
            source.extend(tokens)
        self.committed += len(tokens)
        self.digest = extend_digest(self.digest, tokens)

    def close(self) -> None:
        for source in (*self.other_sources, self.model):
            source.close()
