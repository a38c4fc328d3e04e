"""Starts the answer to a request, and finds one again by its id.

A front end stores nothing. An answer's id is that of its first session, and the rest of what is
needed to render it is stored with that session, so any front end can serve any answer.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.metadata import AnswerMetadata, first_session_of
from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.errors import ApiError
from sdcp.frontend.pacing import Workers
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.service.open_answers import OpenAnswers
from sdcp.frontend.service.planning import Conventions, Plan, Planner
from sdcp.frontend.service.recent import RecentAnswers
from sdcp.frontend.service.request_record import RequestRecord
from sdcp.frontend.sessions.fair_queue import FairQueue
from sdcp.frontend.sessions.reader import SessionReader, retry
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import Caller, owns
from sdcp.protocol.extensions.resources import SessionRequest
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import NotFound
from sdcp.rpc.peers import Routers
from sdcp.runtime.node import Node

T = TypeVar("T")

_DAY_S = 24 * 3600


class AnswerService:
    def __init__(
        self, node: Node, models: ServedModels, shards: Shards, conventions: Conventions
    ) -> None:
        self.models = models
        self.shards = shards
        self.workers = Workers()
        self.recent = RecentAnswers(node.timing.retention_s)
        self.open = OpenAnswers(node)
        self.closing = False
        self.node = node
        self._conventions = conventions
        self._queues: dict[tuple[Routers, bytes], FairQueue] = defaultdict(FairQueue)
        """A queue for each shard and model, so that a full model holds up no other."""

    def model_for(self, name: str | None, record: RequestRecord) -> ServedModel:
        """Return a request's model, looked up once so it keeps one version. This is thread-safe."""
        if record.served is None:
            record.served = self.models.named(name, record.allowance.tenant)
            record.model = record.served.name
        return record.served

    async def plan(
        self,
        record: RequestRecord,
        id_prefix: str,
        translate: Callable[[bytes], GenerationRequest],
        body: bytes,
        more_bytes: int = 0,
    ) -> Plan:
        """Translate and plan a body on a worker thread, picked by its size plus `more_bytes`."""

        def plan(body: bytes) -> Plan:
            request = translate(body)
            model = self.model_for(request.model, record)
            planner = Planner(model, self.shards, self._conventions, self.node.limits.choices)
            return planner.plan(request, record.caller, id_prefix)

        return await self.workers.run(record.caller, plan, body, more_bytes)

    async def start(self, plan: Plan, record: RequestRecord, wait_s: float | None) -> Answer:
        """Create an answer's sessions. A refusal after `wait_s` is raised by its stream."""
        caller = record.caller

        async def check_grammar() -> None:
            if plan.grammar:
                # Without keys, nothing says that two requests are from the same sender.
                sender = caller.tenant_id or plan.metadata.first_session
                text = await plan.model.vocabulary.grammars.checked(plan.grammar, sender)
                if text != plan.grammar.text:
                    answer.replace_grammar(text)

        answer = self._answer(plan.metadata, plan.sessions, plan.model.vocabulary, caller)
        record.shard = self.shards.of(plan.metadata.first_session).name
        creation = await record.start(answer, check_grammar)
        self.open.add(record, answer)
        await asyncio.wait([creation], timeout=wait_s)
        if creation.done():
            creation.result()
        answer.accept()
        self.recent.note(plan.metadata, caller)
        return answer

    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    async def find(self, answer_id: str, id_prefix: str, caller: Caller) -> Answer:
        with self.refusing_unknown():
            metadata, first = await self.owned(answer_id, caller, id_prefix)
            vocabulary = await self.models.vocabulary_of(metadata.model, first.contract.tokenizer)
            recall = partial(self._retry, self.shards.of(first.session).routers.recall)
            others = await asyncio.gather(*map(recall, metadata.sessions()[1:]))
            answer = self._answer(metadata, [first, *others], vocabulary, caller)
            await asyncio.gather(*(choice.reader.find() for choice in answer.choices))
            return answer

    def require_fetchable(self, answer: Answer) -> None:
        if answer.metadata.unstored:
            raise self._no_such_answer()

    async def delete(self, answer_id: str, id_prefix: str, caller: Caller) -> None:
        with self.refusing_unknown():
            metadata, _ = await self.owned(answer_id, caller, id_prefix)
        first, *others = metadata.sessions()
        delete = partial(self._retry, self.shards.of(first).routers.delete)
        await asyncio.gather(*map(delete, others))
        # The first goes last, so that a request that failed halfway can be repeated.
        await delete(first)

    async def attachment(self, answer: Answer) -> bytes:
        self.require_fetchable(answer)
        with self.refusing_unknown():
            return await self._retry(answer.routers.attachment, answer.metadata.first_session)

    async def owned(
        self, answer_id: str, caller: Caller, id_prefix: str = ""
    ) -> tuple[AnswerMetadata, SessionRequest]:
        """Return an answer's metadata and first session. Raises NotFound unless it is the caller's.

        With `id_prefix`, the answers of other dialects are not found either.
        """
        if not answer_id.startswith(id_prefix):
            raise NotFound("the id is another dialect's")
        session = first_session_of(answer_id)
        first = await self._retry(self.shards.of(session).routers.recall, session)
        metadata = codec.decode(AnswerMetadata, first.memo) if first.memo else None
        if not (metadata and metadata.id == answer_id and owns(caller, session, metadata.owner)):
            raise NotFound("the session is not the first of an answer of this caller")
        return metadata, first

    @contextmanager
    def refusing_unknown(self) -> Iterator[None]:
        try:
            yield
        except NotFound:
            raise self._no_such_answer() from None

    def _no_such_answer(self) -> ApiError:
        """Return the 404 for an answer that is missing or another key's, worded alike for both."""
        timing = self.node.timing
        message = (
            "There is no such answer for this API key. "
            f"A stored one is kept for {timing.stored_s / _DAY_S:g} days, one with store false "
            f"is not kept, and any other for {timing.retention_s:g} seconds after it ends."
        )
        return ApiError(404, message, code="answer_not_found")

    def _answer(
        self,
        metadata: AnswerMetadata,
        sessions: list[SessionRequest],
        vocabulary: Vocabulary,
        caller: Caller,
    ) -> Answer:
        routers = self.shards.of(metadata.first_session).routers
        queue = self._queues[routers, sessions[0].contract.target]
        in_turn = partial(queue.run, caller.tenant_id)
        readers = [SessionReader(self.node, routers, session, in_turn) for session in sessions]
        return Answer(metadata, readers, vocabulary)

    async def _retry(self, call: Callable[[bytes], Awaitable[T]], session: bytes) -> T:
        return await retry(partial(call, session), self.node.timing.stall_s)
