"""The token counts of an answer."""

from typing import NamedTuple, Self

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Choice, Status


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    """The generated tokens and, as OpenAI bills them, the unused tokens of a prediction."""
    reasoning: int | None
    """The generated tokens that were reasoning, or None if the reply cannot have any."""
    predicted: int
    """The tokens of the request's prediction that appeared in the answer."""
    unused_prediction: int
    speculation: dict[str, int]
    """The figures that every dialect shows as `usage.sdcp`."""

    @classmethod
    def of(cls, answer: Answer) -> Self:
        choices, reply = answer.choices, answer.metadata.reply
        generated = sum(choice.length for choice in choices)
        accepted = sum(choice.tally.accepted for choice in choices)
        unused = sum(map(_unused_prediction, choices))
        reasoning = sum(choice.reasoning_tokens for choice in choices)
        return cls(
            prompt=answer.prompt_tokens,
            cached=answer.cached_tokens,
            output=generated + unused,
            reasoning=reasoning if reply and reply.reasoning else None,
            predicted=sum(choice.prediction.appeared for choice in choices if choice.prediction),
            unused_prediction=unused,
            speculation={
                "rounds": sum(choice.tally.rounds for choice in choices),
                "generated_tokens": generated,
                "accepted_draft_tokens": accepted,
                "rejected_draft_tokens": sum(c.tally.proposed for c in choices) - accepted,
            },
        )


def _unused_prediction(choice: Choice) -> int:
    if not choice.prediction or choice.status == Status.IN_PROGRESS:
        return 0
    return len(choice.reader.request.options.prediction or ()) - choice.prediction.appeared
