"""The token counts of an answer."""

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Choice, Status
from sdcp.frontend.request.body import Json


def usage_of(answer: Answer) -> Json:
    choices, prompt_tokens = answer.choices, answer.prompt_tokens
    completion_tokens = sum(choice.length for choice in choices)
    accepted = sum(choice.tally.accepted for choice in choices)
    rejected = sum(choice.tally.proposed for choice in choices) - accepted
    own = {
        "rounds": sum(choice.tally.rounds for choice in choices),
        "generated_tokens": completion_tokens,
        "accepted_draft_tokens": accepted,
        "rejected_draft_tokens": rejected,
    }
    # OpenAI counts the request's own prediction, and bills its unused tokens as output.
    appeared = sum(choice.prediction.appeared for choice in choices if choice.prediction)
    unused = sum(map(_unused_prediction, choices))
    completion_tokens += unused
    details = {"accepted_prediction_tokens": appeared, "rejected_prediction_tokens": unused}
    if answer.metadata.reply and answer.metadata.reply.reasoning:
        details["reasoning_tokens"] = sum(choice.reasoning_tokens for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        "completion_tokens_details": details,
        "sdcp": own,
    }


def _unused_prediction(choice: Choice) -> int:
    if not choice.prediction or choice.status == Status.IN_PROGRESS:
        return 0
    return len(choice.reader.request.options.prediction or ()) - choice.prediction.appeared
