"""Starts the answer to a request, and finds one again by its id.

A front end stores nothing. An answer's id is that of its first session, and the rest of what is
needed to render it is stored with that session, so any front end can serve any answer.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from functools import partial

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Rendering
from sdcp.frontend.answer.echo import prompt_steps
from sdcp.frontend.answer.metadata import AnswerMetadata, Kind
from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import KEEP_ALIVE_S, read_body
from sdcp.frontend.pacing import Workers
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.service.open_answers import OpenAnswers
from sdcp.frontend.service.planning import Conventions, Plan, Planner
from sdcp.frontend.service.recent import RecentAnswers
from sdcp.frontend.service.request_record import RECORD
from sdcp.frontend.sessions.fair_queue import FairQueue
from sdcp.frontend.sessions.reader import SessionReader, retry
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import CALLER, Caller, owns
from sdcp.protocol.extensions.resources import SessionRequest
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identity import parse_session_id
from sdcp.protocol.wire.problems import NotFound
from sdcp.rpc.peers import Routers
from sdcp.runtime.node import Node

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
        self._node = node
        self._conventions = conventions
        self._queues: dict[tuple[Routers, bytes], FairQueue] = defaultdict(FairQueue)
        """Each shard has one for each model, so that a full model holds up no other."""

    def model_for(self, name: str | None, http: web.Request) -> ServedModel:
        """Any thread may call this."""
        record = http[RECORD]
        model = self.models.named(name, record.allowance.tenant)
        record.model = model.name
        return model

    def planner(self, model: ServedModel) -> Planner:
        return Planner(self._node, model, self.shards, self._conventions)

    async def read_body(self, http: web.Request) -> bytes:
        return await read_body(http, self._node.timing.receive_s)

    async def start(self, plan: Plan, http: web.Request, asked_at: float) -> Answer:
        record, caller = http[RECORD], http[CALLER]

        async def check_grammar() -> None:
            if plan.grammar:
                # Without keys, nothing says that two requests are from the same sender.
                sender = caller.tenant_id or plan.metadata.first_session
                await plan.model.vocabulary.grammars.check(plan.grammar, sender)

        answer = self._answer(plan.metadata, plan.sessions, plan.model.vocabulary, caller)
        record.shard = self.shards.of(plan.metadata.first_session).name
        creation = await record.start(answer, check_grammar, asked_at)
        self.open.add(record, answer)
        # A stream that waits long for that check or in the queue must begin, or a proxy would hang
        # up on it. It begins as late as it may, because a refusal after that can only be an event,
        # and clients repeat a request only if its status says so.
        await asyncio.wait([creation], timeout=KEEP_ALIVE_S if plan.stream else None)
        if creation.done():
            creation.result()
        answer.accept()
        self.recent.note(plan.metadata, caller)
        return answer

    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    async def find(self, answer_id: str, kind: Kind, caller: Caller) -> Answer:
        with suppress(NotFound):
            metadata, first = await self.owned(answer_id, kind, caller)
            vocabulary = await self.models.vocabulary_of(metadata.model, first.contract.tokenizer)
            if vocabulary is None:
                # The catalogue may have yet to be read, which is not the client's fault.
                message = (
                    f"This front end has no tokenizer of the answer's model, {metadata.model}."
                )
                raise ApiError(503, message, code="model_unavailable")
            recall = partial(self._recall, first.session)
            others = await asyncio.gather(*map(recall, metadata.sessions()[1:]))
            answer = self._answer(metadata, [first, *others], vocabulary, caller)
            await asyncio.gather(*(choice.reader.find() for choice in answer.choices))
            return answer
        raise no_such_answer(self._node)

    def require_fetchable(self, answer: Answer) -> None:
        if answer.metadata.unstored:
            raise no_such_answer(self._node)

    async def delete(self, answer_id: str, kind: Kind, caller: Caller) -> None:
        try:
            metadata, _ = await self.owned(answer_id, kind, caller)
        except NotFound:
            raise no_such_answer(self._node) from None
        routers, timeout_s = (
            self.shards.of(metadata.first_session).routers,
            self._node.timing.stall_s,
        )
        first, *others = (partial(routers.delete, session) for session in metadata.sessions())
        await asyncio.gather(*(retry(delete, timeout_s) for delete in others))
        # The first goes last, so that a request that failed halfway can be repeated.
        await retry(first, timeout_s)

    async def attachment(self, answer: Answer) -> bytes:
        self.require_fetchable(answer)
        read = partial(answer.routers.attachment, answer.metadata.first_session)
        try:
            return await retry(read, self._node.timing.stall_s)
        except NotFound:
            raise no_such_answer(self._node) from None

    async def owned(
        self, answer_id: str, kind: Kind, caller: Caller
    ) -> tuple[AnswerMetadata, SessionRequest]:
        """An answer's metadata and first session. Raises NotFound unless it is the caller's."""
        session = _first_session(answer_id, kind)
        first = await self._recall(session, session)
        metadata = codec.decode(AnswerMetadata, first.memo) if first.memo else None
        if not (metadata and metadata.id == answer_id):
            raise NotFound("the session is not an answer's first")
        if not owns(caller, first.session, metadata.owner):
            raise NotFound("the answer has another owner")
        return metadata, first

    async def _recall(self, first_session: bytes, session: bytes) -> SessionRequest:
        recall = partial(self.shards.of(first_session).routers.recall, session)
        return await retry(recall, self._node.timing.stall_s)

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
        readers = [SessionReader(self._node, routers, session, in_turn) for session in sessions]
        markers = metadata.reply.markers if metadata.reply else []
        rendering = Rendering(
            vocabulary.token_bytes(
                vocabulary.special if metadata.special_tokens else markers,
                starts_a_text=metadata.chat and not metadata.continues,
            ),
            metadata.stop,
            metadata.reply,
            echo=partial(prompt_steps, vocabulary) if metadata.echo else None,
            shows_output=metadata.echo != "alone",
        )
        return Answer(metadata, readers, rendering, vocabulary)


def no_such_answer(node: Node) -> ApiError:
    """Another key's answer is refused in the same words as one that does not exist."""
    message = (
        "There is no such answer for this API key. "
        f"A stored one is kept for {node.timing.stored_s / _DAY_S:g} days, one with store false "
        f"is not kept, and any other for {node.timing.retention_s:g} seconds after it ends."
    )
    return ApiError(404, message, code="answer_not_found")


def _first_session(answer_id: str, kind: Kind) -> bytes:
    try:
        return parse_session_id(answer_id.removeprefix(kind))
    except ValueError:
        raise NotFound("not an answer's id") from None
