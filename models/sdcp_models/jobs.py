"""What each positional call feeds to the model, and what it makes of the logits."""

import math

import numpy as np

from sdcp_models import acceptance
from sdcp_models.calls import Draft, Exchange, Positional, SparseRow, Verify
from sdcp_models.errors import CallError
from sdcp_models.runner import LoadedModel
from sdcp_models.sampling import (
    Distribution,
    Logits,
    Profile,
    apply_profile,
    most_probable,
    published_row,
)


class Job:
    """A call in progress; as it stands, an `extend`. Raises CallError if the call is bad."""

    def __init__(
        self, exchange: Exchange, call: Positional, feed: list[int], model: LoadedModel
    ) -> None:
        self.exchange = exchange
        self.session = call.session
        self.keep = call.keep
        self.feed = feed
        """The tokens for the next pass; none once the job is done."""
        self.logit_rows = 0
        self.max_length = call.keep + len(feed)
        """The most tokens that the session will hold."""
        if max(feed) >= model.vocab:
            raise CallError(f"Token {max(feed)} is outside the vocabulary of {model.vocab}.")
        if self.max_length > model.context:
            raise CallError(f"{self.max_length} tokens exceed the context of {model.context}.")

    def advance(self, logits: Logits) -> None:
        """Take the logits of the pass over `feed`."""
        self.feed = []


class VerifyJob(Job):
    def __init__(self, exchange: Exchange, call: Verify, model: LoadedModel) -> None:
        super().__init__(exchange, call, call.tokens + call.draft, model)
        self.logit_rows = len(call.draft) + 1
        self._call = call
        rows = zip(exchange.q_in, call.draft, strict=True) if call.rule == 2 else ()
        self._q = [_q_distribution(row, token) for row, token in rows]

    def advance(self, logits: Logits) -> None:
        call = self._call
        if call.rule == 1:
            accepted, token = acceptance.greedy(logits, call.draft)
        else:
            profile = call.sampling or Profile()
            accepted, token = acceptance.speculative_sampling(
                lambda i: apply_profile(logits[i], profile),
                self._q,
                call.draft,
                call.accept_draws,
                call.token_draws,
            )
        self.exchange.result = {"accepted": accepted, "token": token}
        self.feed = []


class DraftJob(Job):
    def __init__(self, exchange: Exchange, call: Draft, model: LoadedModel) -> None:
        super().__init__(exchange, call, call.tokens, model)
        self.logit_rows = 1
        # The last drafted token is never fed back, so it needs no place in the context.
        self._limit = min(call.m, model.context - self.max_length + 1)
        self.max_length += self._limit - 1
        self._call = call
        self._tokens: list[int] = []
        self._confidences: list[float] = []

    def advance(self, logits: Logits) -> None:
        call = self._call
        if call.sampling is None:
            token, confidence = most_probable(logits[0])
        else:
            ids, probs = published_row(logits[0], call.sampling)
            self.exchange.q_out.append((ids, probs))
            token = Distribution.from_weights(ids, probs).pick(call.draws[len(self._tokens)])
            confidence = float(probs.max())
        # The token goes out whatever it is: dropping one for its value would bias rule 2.
        self._tokens.append(token)
        self._confidences.append(confidence)
        done = (
            len(self._tokens) == self._limit
            or token in call.stop
            or math.prod(self._confidences) < call.min_confidence
        )
        self.feed = [] if done else [token]
        if done:
            self.exchange.result = {
                "tokens": self._tokens,
                "confidences": self._confidences,
                "q_lengths": [len(ids) for ids, _ in self.exchange.q_out],
            }


def job_for(exchange: Exchange, call: Positional, model: LoadedModel) -> Job:
    if isinstance(call, Verify):
        return VerifyJob(exchange, call, model)
    if isinstance(call, Draft):
        return DraftJob(exchange, call, model)
    return Job(exchange, call, call.tokens, model)


def _q_distribution(row: SparseRow, token: int) -> Distribution:
    ids, probs = row
    if np.isfinite(probs).all() and (probs >= 0).all() and probs.any():
        q = Distribution.from_weights(ids, probs)
        if q.probability(token) > 0:
            return q
    raise CallError(f"The q row of draft token {token} is not a distribution that can yield it.")
