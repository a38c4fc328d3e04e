"""The token counts of an answer."""

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Choice, Status


class Usage:
    def __init__(self, answer: Answer) -> None:
        choices, reply = answer.choices, answer.metadata.reply
        generated = sum(choice.length for choice in choices)
        accepted = sum(choice.tally.accepted for choice in choices)
        self.prompt, self.cached = answer.prompt_tokens, answer.cached_tokens
        self.used_prediction = sum(c.prediction.appeared for c in choices if c.prediction)
        self.unused_prediction = sum(map(_unused_prediction, choices))
        self.output = generated + self.unused_prediction  # OpenAI bills both as output.
        self.may_reason = bool(reply and reply.reasoning)
        self.reasoning = sum(choice.reasoning_tokens for choice in choices)
        self.speculation = {  # Every dialect shows these figures as `usage.sdcp`.
            "rounds": sum(choice.tally.rounds for choice in choices),
            "generated_tokens": generated,
            "accepted_draft_tokens": accepted,
            "rejected_draft_tokens": sum(choice.tally.proposed for choice in choices) - accepted,
        }


def _unused_prediction(choice: Choice) -> int:
    if not choice.prediction or choice.status == Status.IN_PROGRESS:
        return 0
    return len(choice.reader.request.options.prediction or ()) - choice.prediction.appeared
