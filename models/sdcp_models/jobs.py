"""What each positional call feeds to the model, and what it makes of the logits."""

import math

import numpy as np

from sdcp_models import acceptance
from sdcp_models.calls import Adopt, Draft, Exchange, Positional, SparseRow, Verify
from sdcp_models.errors import CallError
from sdcp_models.noise import perturbed
from sdcp_models.pages import PAGE_TOKENS
from sdcp_models.runner import LoadedModel
from sdcp_models.sampling import (
    PUBLISHED_TOKENS,
    Distribution,
    Logits,
    Profile,
    apply_profile,
    log_probabilities,
    most_probable,
    published_row,
)

MAX_HINT = 6
"""Each token of a hint costs a row, whether or not it is used."""

FLAT_ROW_CONFIDENCE = 0.4
"""Rule 2 accepts wherever p and q overlap, which they do even when neither has a favourite."""


class Job:
    """A call in progress; as it stands, an `extend`. Raises CallError if the call is bad."""

    def __init__(
        self, exchange: Exchange, call: Positional, feed: list[int], model: LoadedModel
    ) -> None:
        self.exchange = exchange
        self.session = call.session
        self.scope = call.scope
        self.keep = call.keep
        self.committed = call.keep + len(call.tokens)
        """How many of the session's tokens are no guess, and so may be shared."""
        self.feed = feed
        """The tokens for the next pass; none once the job is done."""
        self.logit_rows = 0
        self.max_length = call.keep + len(feed)
        """The most tokens that the session will hold."""
        self.surplus = 0
        """How many tokens of the last feed turned out not to belong in the KV."""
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
        accepted, token = self._accept(logits)
        self.exchange.result = {"accepted": accepted, "token": token}
        if call.logprobs is not None:
            self.exchange.result["logprobs"] = [
                log_probabilities(logits[i], emitted, call.logprobs)
                for i, emitted in enumerate([*call.draft[:accepted], token])
            ]
        self.feed = []

    def _accept(self, logits: Logits) -> tuple[int, int]:
        call = self._call

        def p(i: int) -> Distribution:
            return apply_profile(logits[i], call.sampling or Profile())

        if call.rule == 1:
            return acceptance.greedy(logits, call.draft)
        if call.rule == 2:
            draws = call.accept_draws, call.token_draws
            return acceptance.speculative_sampling(p, self._q, call.draft, *draws)
        return acceptance.shared_noise(p, call.draft, call.noise_keys)


class DraftJob(Job):
    """The hint rides along in the first pass. Wherever the model picks the hint's token, the next
    row is already there, which saves a pass and changes no draft.
    """

    def __init__(self, exchange: Exchange, call: Draft, model: LoadedModel) -> None:
        # The last drafted token is never fed back, so it needs no place in the context.
        self._limit = max(1, min(call.m, model.context - call.keep - len(call.tokens) + 1))
        self._hint = call.hint[: min(self._limit - 1, MAX_HINT)]
        super().__init__(exchange, call, call.tokens + self._hint, model)
        self.logit_rows = 1 + len(self._hint)
        self.max_length += self._limit - 1 - len(self._hint)
        self._call = call
        self._tokens: list[int] = []
        self._confidences: list[float] = []

    def advance(self, logits: Logits) -> None:
        hint, self._hint, self.logit_rows = self._hint, [], 1
        for used, row in enumerate(logits):
            token = self._draw(row)
            self.surplus = len(hint) - used
            if self._is_done():
                self.feed = []
                self.exchange.result = {
                    "tokens": self._tokens,
                    "confidences": self._confidences,
                    "q_lengths": [len(ids) for ids, _ in self.exchange.q_out],
                }
                return
            if hint[used : used + 1] != [token]:
                self.feed = [token]
                return

    def _draw(self, logits: Logits) -> int:
        call = self._call
        if call.sampling is None:
            token, confidence = most_probable(logits)
        elif call.noise_keys:
            row = apply_profile(logits, call.sampling, PUBLISHED_TOKENS)
            best, confidence = most_probable(perturbed(row, call.noise_keys[len(self._tokens)]))
            token = int(row.ids[best])
        else:
            ids, probs = published_row(logits, call.sampling)
            self.exchange.q_out.append((ids, probs))
            token = Distribution.from_weights(ids, probs).pick(call.draws[len(self._tokens)])
            confidence = FLAT_ROW_CONFIDENCE + (1 - FLAT_ROW_CONFIDENCE) * float(probs.max())
        # The token goes out whatever it is: dropping one for its value would bias rule 2.
        self._tokens.append(token)
        self._confidences.append(confidence)
        return token

    def _is_done(self) -> bool:
        count = len(self._tokens)
        floors = self._call.confidence_floors[count - 1 : count]
        return (
            count == self._limit
            or self._tokens[-1] in self._call.stop
            or any(math.prod(self._confidences) < floor for floor in floors)
        )


def job_for(exchange: Exchange, call: Positional, model: LoadedModel) -> Job:
    if isinstance(call, Verify):
        return VerifyJob(exchange, call, model)
    if isinstance(call, Draft):
        return DraftJob(exchange, call, model)
    if isinstance(call, Adopt):
        pages, rest = divmod(call.kv_bytes, model.page_bytes)
        if rest or call.keep % PAGE_TOKENS or pages * PAGE_TOKENS > len(call.tokens):
            raise CallError("Pages are adopted whole, after whole pages, and with their tokens.")
    return Job(exchange, call, call.tokens, model)


def _q_distribution(row: SparseRow, token: int) -> Distribution:
    ids, probs = row
    if np.isfinite(probs).all() and (probs >= 0).all() and probs.any():
        q = Distribution.from_weights(ids, probs)
        if q.probability(token) > 0:
            return q
    raise CallError(f"The q row of draft token {token} is not a distribution that can yield it.")
