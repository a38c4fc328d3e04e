"""One session's side of the draft model: asks it for tokens and their q rows."""

from dataclasses import dataclass
from functools import partial

from sdcp.protocol.draws import noise_keys, noise_seed
from sdcp.protocol.messages import Assignment, Rule, Sampling
from sdcp.protocol.q_rows import QRows
from sdcp.roles.instance import Instance
from sdcp.roles.scheduling.sequence import Step
from sdcp.roles.session_kv import SessionKv, sampling_params
from sdcp_models.interface.messages import DraftReply, DraftRequest


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]
    q: QRows | None


class DraftSequence(SessionKv):
    def __init__(self, drafter: Instance, assignment: Assignment, prompt: list[int]) -> None:
        super().__init__(drafter, assignment.session, assignment.contract, prompt)
        self._contract = assignment.contract
        self._prompt_length = len(prompt)

    async def draft(
        self, m: int, sampling: Sampling, confidence_floors: list[float], hint: list[int]
    ) -> Draft:
        contract = self._contract
        request = partial(
            DraftRequest,
            m=m,
            sampling=None if contract.rule == Rule.GREEDY else sampling_params(sampling),
            stop=contract.stop,
            confidence_floors=confidence_floors,
            hint=hint,
        )
        if contract.rule == Rule.SAMPLING:
            request = partial(request, draws=[self._instance.node.rng.random() for _ in range(m)])
        elif contract.rule == Rule.SHARED_NOISE:
            first = len(self) - self._prompt_length + 1
            request = partial(request, noise_keys=noise_keys(noise_seed(contract), first, m))
        reply: DraftReply = await self._scheduler.submit(self._sequence, Step(request))
        q, vocab = reply.q, self._scheduler.info.vocab
        return Draft(reply.tokens, QRows(vocab, q.lengths, q.ids, q.probs) if q else None)
