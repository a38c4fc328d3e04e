"""The request's prediction (OpenAI's predicted outputs) as a source of drafts.

While the answer follows the prediction, the prediction's next tokens are offered as a draft. During
an edit they are only a hint.
"""

from collections.abc import Sequence

from sdcp.protocol.wire.messages import M_LIMIT, Cost
from sdcp.roles.drafter.sources.source import Offer, Source, match_confidence
from sdcp.speculation.prediction import Prediction

_LONGEST_EDIT = 64  # After this many tokens, the answer may never return to the prediction.


class PredictedText(Source):
    def __init__(self, tokens: Sequence[int]) -> None:
        self._prediction = Prediction(tokens)

    def offer(self, cost: Cost | None) -> Offer | None:
        prediction = self._prediction
        if not (tokens := prediction.ahead(M_LIMIT)):
            return None
        if prediction.is_followed:
            return Offer(tokens, prediction.alpha)
        return Offer(tokens, match_confidence(prediction.matched), is_hint=True)

    def extend(self, committed: Sequence[int]) -> None:
        self._prediction.extend(committed)

    def edit_length(self) -> int | None:
        """Count the tokens since the answer left the prediction, if it is likely to return."""
        strayed = self._prediction.strayed
        return strayed if strayed is not None and strayed < _LONGEST_EDIT else None
