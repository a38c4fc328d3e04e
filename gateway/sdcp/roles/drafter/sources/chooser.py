"""Which of the draft model's runners-up become branches of a draft tree."""

from collections.abc import Sequence

from sdcp.protocol.wire.messages import Branch
from sdcp_models.interface.messages import RUNNERS_UP, DraftReply


def choose_branches(reply: DraftReply, floors: Sequence[float]) -> list[Branch]:
    """The likeliest runners-up, for as long as the k-th has a chance of at least the k-th floor.

    A branch wins if the draft is accepted up to its place, and the target then picks its token.
    """
    candidates, reach = [], 1.0
    for place, confidence in enumerate(reply.confidences):
        own = slice(place * RUNNERS_UP, (place + 1) * RUNNERS_UP)
        pairs = zip(reply.runner_up_confidences[own], reply.runners_up[own], strict=True)
        candidates += [(reach * chance, place, token) for chance, token in pairs]
        reach *= confidence
    return [
        Branch(place=place, token=token)
        for (chance, place, token), floor in zip(sorted(candidates)[::-1], floors, strict=False)
        if chance >= floor
    ]
