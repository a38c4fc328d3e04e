"""The drafter's HTTP resources, which start and stop a `DraftLoop` for each assignment."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sdcp.protocol.rules.features import PROPOSES_TREES, STANDBY
from sdcp.protocol.rules.session import check_prompt
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Assignment, StatusRole
from sdcp.protocol.wire.problems import (
    BadContract,
    Forbidden,
    Malformed,
    Overloaded,
    Problem,
    StaleEpoch,
    Unavailable,
)
from sdcp.roles.drafter.draft_loop import DraftLoop
from sdcp.roles.drafter.measurements import Measurements
from sdcp.roles.drafter.progress import Progress
from sdcp.roles.drafter.sources.suffix_index import SuffixIndex
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.scheduling.prefill_share import DRAFTER_SHARE
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Model
from sdcp_models.interface.features import rule_feature
from sdcp_models.interface.messages import DraftRequest


class Drafter(Instance):
    role = StatusRole.DRAFTER

    def __init__(self, node: Node, model: Model, verifiers: Sequence[str] = ()) -> None:
        super().__init__(node, model)
        # A drafter seals its KV pages with no secret: a forged page can spoil only its drafts.
        self.stored.secret = b""
        self.scheduler.health.trial = partial(DraftRequest, m=1)
        self.scheduler.prefill_share.share = DRAFTER_SHARE
        self._configured_verifiers = verifiers
        self._registered_verifiers: list[str] = []
        self._measurements = Measurements()
        self.suffixes = SuffixIndex(node.limits.suffix_capacity)
        self._assigned: dict[bytes, DraftLoop] = {}
        self.resources = Resources(
            [
                Resource("POST", "assignments", [Role.ROUTER], self._assign),
                Resource("DELETE", "assignments/{id}", [Role.ROUTER], self._withdraw),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def sessions(self) -> int:
        return len(self._assigned)

    def features(self) -> list[str]:
        return [*self.scheduler.info.features, STANDBY, PROPOSES_TREES]

    def accept_milli(self) -> int | None:
        return self._measurements.accept_milli()

    async def _assign(self, call: Call) -> None:
        assignment = call.body(Assignment)
        if assignment.drafter != self.node.uri:
            raise Malformed("the assignment names another drafter")
        await self._check_verifier(assignment.verifier)
        prompt = await self.objects.tokens(assignment.prompt)
        self._check_contract(assignment, prompt)
        committed: list[int] = []
        with suppress(Problem):  # The loop can also read these tokens from the verifier.
            committed = await self.objects.tokens(assignment.committed_tokens or [])
        if not self.fit():
            raise Unavailable("this drafter is not taking sessions")

        running = self._assigned.get(assignment.session)
        if running is None and self.sessions() >= self.node.limits.sessions:
            raise Overloaded("this drafter is full")
        if running and not _supersedes(assignment, running.assignment):
            return
        if running and running.progress.serves(assignment, prompt):
            progress = running.progress
        else:
            progress = Progress(self, self._measurements, self.suffixes, assignment, prompt)
        loop = self._assigned[assignment.session] = DraftLoop(self, assignment, progress, committed)
        loop.task.add_done_callback(lambda _: self._retire(loop))
        if running:
            running.task.cancel()

    async def _withdraw(self, call: Call) -> None:
        running, through = self._assigned.get(call.session), call.number("assign_seq")
        if running and (through is None or (running.assignment.assign_seq or 0) <= through):
            running.task.cancel()

    def _retire(self, loop: DraftLoop) -> None:
        """Close an ended loop's sources of drafts, unless the next assignment took them over."""
        session = loop.assignment.session
        current = self._assigned.get(session)
        if current is loop:
            del self._assigned[session]
        elif current and current.progress is loop.progress:
            return
        loop.progress.close()

    async def _check_verifier(self, uri: str) -> None:
        if uri in self._configured_verifiers or uri in self._registered_verifiers:
            return
        statuses = await self.routers.instances()
        self._registered_verifiers = [s.instance for s in statuses if s.role == StatusRole.VERIFIER]
        if uri not in self._registered_verifiers:
            raise Forbidden("the verifier is neither configured nor registered with a router")

    def _check_contract(self, assignment: Assignment, prompt: list[int]) -> None:
        contract, info = assignment.contract, self.scheduler.info
        is_alike = assignment.vocabulary and assignment.vocabulary.hex() == info.vocabulary
        if contract.tokenizer != info.tokenizer and not is_alike:
            raise BadContract("the tokenizer digest is not this drafter's tokenizer")
        if contract.drafters and info.model not in contract.drafters:
            raise BadContract("the contract does not permit this draft model")
        check_prompt(contract, prompt, info.vocab)
        if assignment.options and max(assignment.options.prediction or [0]) >= info.vocab:
            raise BadContract("the prediction has a token outside the vocabulary")
        if rule_feature(contract.rule) not in self.features():
            raise BadContract(f"this drafter lacks support for rule {contract.rule}")


def _supersedes(new: Assignment, old: Assignment) -> bool:
    if new.epoch < old.epoch:
        raise StaleEpoch(f"the session is in epoch {old.epoch}")
    if new.epoch > old.epoch or new.assign_seq is None or old.assign_seq is None:
        return True
    return new.assign_seq > old.assign_seq
