"""One session's side of the draft model: asks it for tokens and their q rows."""

from dataclasses import dataclass
from typing import Any

from sdcp.protocol.draws import noise_keys, noise_seed
from sdcp.protocol.messages import Assignment, Rule, Sampling
from sdcp.protocol.pages import scope_of
from sdcp.protocol.q_rows import QRows
from sdcp.roles.instance import Instance
from sdcp.roles.scheduling.kv_cursor import KvCursor, model_sampling


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]
    q: QRows | None


class DraftSequence(KvCursor):
    def __init__(self, drafter: Instance, assignment: Assignment, prompt: list[int]) -> None:
        super().__init__(drafter, scope_of(assignment.contract, assignment.session), prompt)
        self._contract = assignment.contract
        self._prompt_length = len(prompt)
        self._rng = drafter.node.rng

    async def draft(
        self, m: int, sampling: Sampling, confidence_floors: list[float], hint: list[int]
    ) -> Draft:
        contract = self._contract
        call: dict[str, Any] = {"op": "draft", "m": m, "stop": contract.stop, "sampling": None}
        call |= {"confidence_floors": confidence_floors, "hint": hint}
        if contract.rule != Rule.GREEDY:
            call["sampling"] = model_sampling(sampling)
        if contract.rule == Rule.SAMPLING:
            call["draws"] = [self._rng.random() for _ in range(m)]
        elif contract.rule == Rule.SHARED_NOISE:
            first = len(self) - self._prompt_length + 1
            call["noise_keys"] = noise_keys(noise_seed(contract), first, m)
        result = await self.call(call)
        tokens = result.fields["tokens"]
        self.speculated(tokens[:-1])
        return Draft(tokens, result.q)
