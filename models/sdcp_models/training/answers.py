"""The target's greedy answers to the prompts, with its top tokens at each position."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.engine import Engine
from sdcp_models.errors import ModelError
from sdcp_models.interface.hashes import PrefixHash
from sdcp_models.interface.messages import GREEDY, ReleaseRequest, VerifyReply, VerifyRequest
from sdcp_models.interface.training import TrainingData
from sdcp_models.kv.pages import pages_for

_BEST_TOKENS = 12
_MOST_SESSIONS = 48
_SCOPE = "training"
"""The cache scope of all training prompts, so that a common system message is computed once."""


@dataclass(slots=True)
class Answer:
    index: int
    """The index of the prompt that is answered."""
    ids: list[list[int]] = field(default_factory=list)
    """The target's top tokens at each position. The first is the one that it wrote."""
    logprobs: list[list[float]] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [best[0] for best in self.ids]


def answer_prompts(
    target: LoadedModel, data: TrainingData, indices: Sequence[int], goes_on: Callable[[], bool]
) -> Iterator[Answer]:
    """Answer as many prompts at once as the pool holds, and yield each answer when it ends.

    `goes_on` is asked after each pass. Once it says no, running answers are yielded as they are.
    """
    engine, waiting = Engine(target), list(reversed(indices))
    running: list[Answer] = []

    def pages(index: int) -> int:
        return pages_for(len(data.prompts[index]) + data.max_tokens)

    while waiting or running:
        free = target.pages_total - sum(pages(answer.index) for answer in running)
        has_room = waiting and len(running) < _MOST_SESSIONS and pages(waiting[-1]) <= free
        if has_room or not running:
            running.append(Answer(waiting.pop()))
            continue
        replies = engine.execute([_next_token(data, answer) for answer in running])
        for answer, reply in zip(running, replies, strict=True):
            if not isinstance(reply, VerifyReply):
                raise ModelError(f"The target could not answer a prompt: {reply}")
            answer.ids.append(reply.logprob_ids[1:])
            answer.logprobs.append([round(value, 3) for value in reply.logprob_values[1:]])
        if not goes_on():
            yield from running
            return
        for answer in list(running):
            if answer.ids[-1][0] in data.stop or len(answer.ids) == data.max_tokens:
                running.remove(answer)
                engine.execute([ReleaseRequest(str(answer.index))])
                yield answer


def _next_token(data: TrainingData, answer: Answer) -> VerifyRequest:
    text = data.prompts[answer.index] + answer.tokens
    keep = len(text) - 1 if answer.ids else 0
    position = str(answer.index), keep, PrefixHash().of(text, keep), text[keep:], _SCOPE
    return VerifyRequest(*position, draft=[], rule=GREEDY, logprobs=_BEST_TOKENS)
