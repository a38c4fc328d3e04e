"""How well a draft model drafts the target's answers.

A greedy answer does not depend on its drafts. So one pass of the drafter over the answer says where
it would have been right, and from that follows how many rounds any draft length would have taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sdcp_models.backends.runner import LoadedModel, Span, forward_all
from sdcp_models.training.answers import Answer


@dataclass(frozen=True, slots=True)
class Agreement:
    matches: list[list[bool]]
    """Whether the drafter's first choice is the target's, at each position of each answer."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.matches))

    @property
    def share(self) -> float:
        return sum(map(sum, self.matches)) / self.tokens

    def tokens_per_pass(self, m: int) -> float:
        """Return the tokens committed per target pass, if every round drafts m tokens."""
        passes = 0
        for matches in self.matches:
            done = 0
            while done < len(matches):
                done += [*matches[done : done + m], False].index(False) + 1
                passes += 1
        return self.tokens / passes


def agreement(
    drafter: LoadedModel, prompts: Sequence[list[int]], answers: Sequence[Answer]
) -> Agreement:
    matches = []
    for answer in answers:
        text = prompts[answer.index] + answer.tokens[:-1]
        span = Span(text, 0, range(drafter.pages_total), len(answer.ids))
        choices = forward_all(drafter.logits_runner, [span])[:, : drafter.vocab].argmax(1).tolist()
        matches.append([a == b for a, b in zip(choices, answer.tokens, strict=True)])
    return Agreement(matches)
