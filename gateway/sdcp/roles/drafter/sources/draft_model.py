"""One session's side of the draft model: asks it for tokens and their q rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sdcp.protocol.rules.draws import noise_keys, noise_seed
from sdcp.protocol.wire.messages import Assignment, Branch, Rule, Sampling
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.drafter.sources.chooser import choose_branches
from sdcp.roles.instance import Instance
from sdcp.roles.session_kv import SessionKv, sampling_params
from sdcp_models.interface.features import GRAMMAR, PROCESSORS
from sdcp_models.interface.messages import DraftReply, DraftRequest, SparseRows


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]
    q: QRows | None
    forced: Sequence[int] = ()
    """The places where the grammar left no choice, which say nothing of the draft model."""
    is_free: bool = False
    """The tokens are from a prediction or the suffix index, and not from the draft model."""
    branches: Sequence[Branch] = ()

    def chosen(self, count: int) -> int:
        """How many of the first `count` tokens the draft model chose."""
        return count - sum(place < count for place in self.forced)


class DraftSequence(SessionKv):
    def __init__(self, drafter: Instance, assignment: Assignment, prompt: list[int]) -> None:
        processors = assignment.options.processors if assignment.options else None
        needed = GRAMMAR if processors and processors.grammar else PROCESSORS
        # Drafts that ignore the processors are rejected more often, and do no other harm.
        processors = processors if needed in drafter.scheduler.info.features else None
        session, contract, options = assignment.session, assignment.contract, assignment.options
        super().__init__(drafter, session, contract, prompt, processors, options=options)
        self.follows_grammar = bool(processors and processors.grammar)
        self._contract = assignment.contract

    def without_model(self, tokens: list[int]) -> Draft:
        """A draft that takes no model step. Under rule 2, q gives each of its tokens 1."""
        q = SparseRows.one_hot(tokens) if self._contract.rule == Rule.SAMPLING else None
        return Draft(tokens, self._rows(q), is_free=True)

    def _rows(self, q: SparseRows | None) -> QRows | None:
        return QRows(self._scheduler.info.vocab, q.lengths, q.ids, q.probs) if q else None

    async def draft(
        self,
        m: int,
        sampling: Sampling,
        confidence_floors: list[float],
        hint: list[int],
        branch_floors: Callable[[int], list[float]],
    ) -> Draft:
        """`branch_floors` is given the draft's length, once that is known."""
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
        reply: DraftReply = await self._run(request)
        branches = choose_branches(reply, branch_floors(len(reply.tokens)))
        return Draft(reply.tokens, self._rows(reply.q), reply.forced, branches=branches)
