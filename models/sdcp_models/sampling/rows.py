"""What the caller says about one sequence's rows of logits, and what it gets back for them.

A sequence with M guessed tokens has M + 1 consecutive rows. Row i was computed as if the first i
guesses were right, so the rows count only up to the first guess that turns out to be wrong. For
the target the guesses are the draft, and the acceptance rule judges them. For a drafter they are
guesses at its own next tokens.

A token that a logits processor forbids has a probability of 0, so every rule rejects it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from sdcp_models.errors import BAD_LOGITS
from sdcp_models.interface.messages import (
    SAMPLING,
    AcceptanceRule,
    Refusal,
    SamplingParams,
    SparseRows,
    VerifyReply,
)
from sdcp_models.sampling.edits import Edits

Results = dict[str, Any]
"""A batch's results on the host, by name, each with an entry for every row. All rows have a
`token`, and `usable`, which is false if their logits hold a NaN or an infinity. In a batch with
logits processors they also have `empty`, which is true if a processor left the row no token.
"""


@dataclass(slots=True)
class Rows:
    """The settings for one sequence's rows that the target and a drafter have in common."""

    rule: AcceptanceRule
    guesses: list[int]
    sampling: SamplingParams | None = None
    draws: Sequence[float] = ()
    """The uniform number that picks each row's token under rule 2."""
    noise_keys: Sequence[int] = ()
    """The key of each row's noise under rule 65280."""
    edits: Edits | None = None
    """What the sequence's logits processors do to the rows, if it has any."""
    start: int = field(default=0, init=False)
    """The index of the first row in the batch, which `sample` sets."""


@dataclass(slots=True)
class VerifyRows(Rows):
    """The target's rows for one draft, which is `guesses`. The result is `verdict`."""

    accept_draws: Sequence[float] = ()
    """The uniform number that judges each drafted token under rule 2."""
    q: SparseRows | None = None
    logprobs: int | None = None
    """How many alternatives to report with each token's log probability, if that is wanted."""
    verdict: VerifyReply | Refusal | None = field(default=None, init=False)

    def part(self, start: int, stop: int) -> Self:
        """Return the rows that judge `guesses[start:stop]`, and the row after them."""
        if start == 0 and stop >= len(self.guesses):
            return self
        judging, all_rows = slice(start, stop), slice(start, stop + 1)
        return replace(
            self,
            guesses=self.guesses[judging],
            draws=self.draws[all_rows],
            noise_keys=self.noise_keys[all_rows],
            edits=self.edits and self.edits.part(start, stop + 1),
            accept_draws=self.accept_draws[judging],
            q=self.q and self.q.part(start, stop),
        )

    def read(self, results: Results) -> None:
        """Set the verdict from the first row whose drafted token is rejected, or the last row."""
        start = self.start
        end = results["stands"].index(False, start)  # The last row has no drafted token.
        if self.edits and True in (empty := results["empty"][start : end + 1]):
            # The text may end before an empty row, at a stop token or at its length. So the tokens
            # up to there go out, and it is an error only when the first row is empty.
            if empty[0]:
                self.verdict = self.edits.if_empty
                return
            end = start + empty.index(True) - 1
        if False in results["usable"][start : start + len(self.guesses) + 1]:
            self.verdict = Refusal(BAD_LOGITS)
            return
        self.verdict = verdict = VerifyReply(end - start, results["token"][end])
        if self.logprobs is not None:
            own = slice(start, end + 1), slice(self.logprobs + 1)
            verdict.logprob_ids = results["logprob_ids"][own].ravel().tolist()
            verdict.logprob_values = results["logprob_values"][own].ravel().tolist()


class DraftedToken(NamedTuple):
    token: int
    confidence: float
    """An estimate of the chance that the target will accept the token."""
    ids: NDArray[Any]
    """The tokens of the row's q under rule 2, and the runners-up under the other rules."""
    probs: NDArray[Any]
    """The probability in q, or the confidence, of each of `ids`."""
    is_usable: bool
    """Whether the row's logits were free of NaN and infinity."""
    is_forced: bool
    """Whether the grammar allowed no other token."""
    is_arbitrary: bool
    """Whether the logits processors forbade every token, so that this one means nothing."""


@dataclass(slots=True)
class DraftRows(Rows):
    """A drafter's rows, which pick tokens in the way that suits `rule`. The result is `tokens`."""

    tokens: list[DraftedToken] = field(default_factory=list, init=False)

    def read(self, results: Results) -> None:
        """Take a token from each row, up to the first one that differs from its guess."""
        ids, probs = ("q_ids", "q_probs") if self.rule == SAMPLING else ("next_ids", "next_probs")
        for place, guess in enumerate([*self.guesses, None]):
            row = self.start + place
            drafted = DraftedToken(
                results["token"][row],
                results["confidence"][row],
                results[ids][row],
                results[probs][row],
                is_usable=results["usable"][row],
                is_forced=self.edits is not None and self.edits.is_forced(place),
                is_arbitrary=self.edits is not None and results["empty"][row],
            )
            self.tokens.append(drafted)
            if drafted.token != guess:
                return


Batch = Sequence[VerifyRows | DraftRows]
"""The descriptions of a tensor's rows, in the tensor's order."""
