"""The requests of one call to the model, and what the scheduler needs to apply their replies."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sdcp.roles.scheduling.sequence import DECODE_TOKENS, Step, TokenSequence
from sdcp.roles.scheduling.transfers import MAX_TRANSFER_BYTES
from sdcp_models.interface.messages import ExtendRequest, PassRequest


class Scheduled(NamedTuple):
    sequence: TokenSequence
    step: Step
    request: PassRequest

    @property
    def end(self) -> int:
        """How many of the sequence's tokens the model will hold after this request."""
        return self.request.keep + len(self.request.tokens)


@dataclass(eq=False, slots=True)
class Batch:
    releases: list[TokenSequence]
    """The sequences whose KV the model frees before it runs the batch's other requests."""
    members: list[Scheduled] = field(default_factory=list)
    tokens: int = 0
    prefill_tokens: int = 0
    q_bytes: int = 0
    most_members: float = math.inf
    """The most sequences in the batch, which is limited while one is suspected of a failure."""
    answered: list[TokenSequence] | None = None
    """The sequences whose steps the batch finished, or None unless the batch has succeeded."""

    def add(self, sequence: TokenSequence, budget: int, chunk: int, most_members: float) -> bool:
        """Add the sequence's step, or else a chunk of its prefill, within `budget` tokens."""
        step, pending, room = sequence.step, sequence.num_pending, budget - self.tokens
        assert step is not None
        most_members = min(most_members, self.most_members)
        too_large = self.q_bytes + step.q_bytes > MAX_TRANSFER_BYTES
        if self.members and (len(self.members) >= most_members or too_large):
            return False

        rows = pending + step.draft_tokens
        can_be_cut = pending > DECODE_TOKENS and not sequence.goes_whole
        # A step that cannot be cut into chunks may exceed the room if it is the batch's first.
        may_exceed = not (can_be_cut or self.members)
        fits = (rows <= room or may_exceed) and not (can_be_cut and pending > chunk)
        request: PassRequest
        if step.request and fits:
            request = sequence.request(step.request, len(sequence.tokens))
            self.q_bytes += step.q_bytes
        elif can_be_cut and room > 0:
            rows = min(chunk, room, pending - 1)
            request = sequence.request(ExtendRequest, sequence.num_computed + rows)
        else:
            return False
        self.members.append(Scheduled(sequence, step, request))
        self.most_members = most_members
        self.tokens += rows
        self.prefill_tokens += rows if sequence.is_in_prompt else 0
        return True
