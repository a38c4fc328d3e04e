"""What each positional call feeds to the model, and what it asks of the logits."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdcp_models import decisions
from sdcp_models.calls import Adopt, Draft, Exchange, Positional, SparseRow, Verify
from sdcp_models.decisions import Answer, Question
from sdcp_models.errors import CallError
from sdcp_models.pages import PAGE_TOKENS
from sdcp_models.runner import LoadedModel
from sdcp_models.sampling import Profile

MAX_HINT = 6
"""Each token of a hint costs a row, whether or not it is used."""

_RULES = {
    1: decisions.verify_greedily,
    2: decisions.verify_by_sampling,
    65280: decisions.verify_with_noise,
}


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
        self.steps_ahead = 0
        """Further passes of one row, each fed the token of the last before the host has seen it."""
        self.max_length = call.keep + len(feed)
        """The most tokens that the session will hold."""
        self.surplus = 0
        """How many tokens of the last feed turned out not to belong in the KV."""
        if max(feed) >= model.vocab:
            raise CallError(f"Token {max(feed)} is outside the vocabulary of {model.vocab}.")
        if self.max_length > model.context:
            raise CallError(f"{self.max_length} tokens exceed the context of {model.context}.")

    def question(self, row: int) -> Question:
        """For a logit row of the pass over `feed`, or of the steps ahead of it."""
        raise NotImplementedError

    def advance(self, answers: Sequence[Answer]) -> None:
        self.feed = []


class VerifyJob(Job):
    def __init__(self, exchange: Exchange, call: Verify, model: LoadedModel) -> None:
        super().__init__(exchange, call, call.tokens + call.draft, model)
        self.logit_rows = len(call.draft) + 1
        self._call = call
        plain = Question(_RULES[call.rule], call.sampling or Profile(), logprobs=call.logprobs)
        rows = [*(replace(plain, draft=token) for token in call.draft), plain]
        if call.rule == 2:
            rows = [replace(q, draw=draw) for q, draw in zip(rows, call.token_draws, strict=True)]
            for i, (q_row, draw) in enumerate(zip(exchange.q_in, call.accept_draws, strict=True)):
                rows[i] = _with_q(replace(rows[i], accept_draw=draw), q_row, model.vocab)
        elif call.rule == 65280:
            rows = [replace(q, noise_key=key) for q, key in zip(rows, call.noise_keys, strict=True)]
        self._questions = rows

    def question(self, row: int) -> Question:
        return self._questions[row]

    def advance(self, answers: Sequence[Answer]) -> None:
        accepted = next(row for row, answer in enumerate(answers) if not answer["stands"])
        self.exchange.result = {"accepted": accepted, "token": int(answers[accepted]["token"])}
        if self._call.logprobs is not None:
            self.exchange.result["logprobs"] = [
                {"ids": answer["logprob_ids"].tolist(), "values": answer["logprob_values"].tolist()}
                for answer in answers[: accepted + 1]
            ]
        self.feed = []


class DraftJob(Job):
    """The hint rides along in the first pass. Wherever the model picks the hint's token, the next
    row is already there, which saves a pass and changes no draft. A device that runs ahead takes
    no hint: it feeds its own tokens back, which is a hint that is always right.
    """

    def __init__(self, exchange: Exchange, call: Draft, model: LoadedModel) -> None:
        # The last drafted token is never fed back, so it needs no place in the context.
        self._limit = max(1, min(call.m, model.context - call.keep - len(call.tokens) + 1))
        self._hint = [] if model.runs_ahead else call.hint[: min(self._limit - 1, MAX_HINT)]
        super().__init__(exchange, call, call.tokens + self._hint, model)
        self.logit_rows = 1 + len(self._hint)
        self.steps_ahead = self._limit - 1 if model.runs_ahead else 0
        self.max_length += self._limit - 1 - len(self._hint)
        self._call = call
        self._tokens: list[int] = []
        self._confidences: list[float] = []

    def question(self, row: int) -> Question:
        call, index = self._call, len(self._tokens) + row
        if call.sampling is None:
            return Question(decisions.draft_greedily, Profile())
        if call.noise_keys:
            key = call.noise_keys[index]
            return Question(decisions.draft_with_noise, call.sampling, noise_key=key)
        return Question(decisions.draft_by_sampling, call.sampling, draw=call.draws[index])

    def advance(self, answers: Sequence[Answer]) -> None:
        hint, self._hint, self.logit_rows = self._hint, [], 1
        for used, answer in enumerate(answers):
            token = self._take(answer)
            self.surplus = len(answers) - 1 - used
            if self._is_done():
                self.feed = []
                self.exchange.result = {
                    "tokens": self._tokens,
                    "confidences": self._confidences,
                    "q_lengths": [len(ids) for ids, _ in self.exchange.q_out],
                }
                return
            if not self.steps_ahead and hint[used : used + 1] != [token]:
                self.feed = [token]
                return

    def _take(self, answer: Answer) -> int:
        if "q_ids" in answer:
            possible = answer["q_probs"] > 0
            self.exchange.q_out.append((answer["q_ids"][possible], answer["q_probs"][possible]))
        # The token goes out whatever it is: dropping one for its value would bias rule 2.
        self._tokens.append(int(answer["token"]))
        self._confidences.append(float(answer["confidence"]))
        return self._tokens[-1]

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


def _with_q(question: Question, row: SparseRow, vocab: int) -> Question:
    (ids, probs), token = row, question.draft
    if not (np.isfinite(probs).all() and (probs >= 0).all() and probs[ids == token].any()):
        raise CallError(
            f"The q row of draft token {token} is not a distribution that can yield it."
        )
    weights = probs.astype(np.float64)
    known = (ids >= 0) & (ids < vocab)  # p is 0 at any other id, which must never index a tensor
    q_probs = weights[known] / weights.sum()
    return replace(question, q_ids=ids[known].astype(np.int64), q_probs=q_probs)
