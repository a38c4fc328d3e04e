"""The request's prediction (OpenAI's predicted outputs) as a source of drafts.

While the answer follows the prediction, the prediction's next tokens are offered as a draft. During
an edit they are only a hint.
"""

from sdcp.protocol.wire.messages import M_LIMIT, Cost
from sdcp.roles.drafter.sources.source import Offer, Source, match_confidence
from sdcp.speculation.prediction import Prediction


class PredictedText(Prediction, Source):
    def offer(self, cost: Cost | None) -> Offer | None:
        if not (tokens := self.ahead(M_LIMIT)):
            return None
        if self.is_followed:
            return Offer(tokens, self.alpha)
        return Offer(tokens, match_confidence(self.matched), is_hint=True)
