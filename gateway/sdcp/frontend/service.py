"""Starts the answer to a request, and finds one again by its id.

A front end stores nothing. An answer's id is that of its first session, and the rest of what is
needed to render it is stored with that session, so any front end can serve any answer.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from sdcp.frontend.access import CALLER, Caller, owns
from sdcp.frontend.answer import Answer
from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.choice import Rendering, Status
from sdcp.frontend.echo import prompt_steps
from sdcp.frontend.metadata import AnswerMetadata, Kind
from sdcp.frontend.pacing import Workers
from sdcp.frontend.planning import Conventions, Plan, Planner
from sdcp.frontend.reader import SessionReader, retry
from sdcp.frontend.recent import RecentAnswers
from sdcp.frontend.request_record import RECORD
from sdcp.frontend.sending import read_body
from sdcp.frontend.served_models import ServedModel, ServedModels
from sdcp.frontend.shards import Shards
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol import codec
from sdcp.protocol.extensions import SessionRequest
from sdcp.protocol.identity import parse_session_id
from sdcp.protocol.problems import NotFound
from sdcp.roles.node import Node


class AnswerService:
    def __init__(
        self, node: Node, models: ServedModels, shards: Shards, conventions: Conventions
    ) -> None:
        self.models = models
        self.shards = shards
        self.workers = Workers()
        self.recent = RecentAnswers(node.timing.retention_s)
        self.closing = False
        self._node = node
        self._conventions = conventions
        self._unattended: dict[str, asyncio.Task[Any]] = {}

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
        if plan.grammar:
            await plan.model.vocabulary.grammars.check(plan.grammar)
        answer = self._answer(plan.metadata, plan.sessions, plan.model.vocabulary)
        http[RECORD].shard = self.shards.of(plan.metadata.first_session).name
        await http[RECORD].start(answer, asked_at)
        self.recent.note(plan.metadata, http[CALLER])
        return answer

    def leave(self, answer: Answer, http: web.Request) -> None:
        """Decide what becomes of an answer when the request that started it ends."""
        if self.closing:
            return  # We are shutting down, and the client may resume at another front end.
        name, running = answer.metadata.id, answer.status == Status.IN_PROGRESS
        if not answer.options.background:
            answer.abandon()
        elif running and answer is http[RECORD].answer:
            # We read on to count its tokens, or a key could pass its limits by never waiting.
            http[RECORD].background = self._node.spawn(answer.so_far(until_ended=True))
        elif running and answer.metadata.stop and name not in self._unattended:
            # Verifiers know no stop strings, so we must read on to end the session at one.
            self._unattended[name] = self._node.spawn(answer.so_far(until_ended=True))
            self._unattended[name].add_done_callback(lambda _: self._unattended.pop(name))

    async def find(self, answer_id: str, kind: Kind, caller: Caller) -> Answer:
        with suppress(NotFound):
            metadata, first = await self.owned(answer_id, kind, caller)
            vocabulary = await self.models.vocabulary_of(metadata.model, first.contract.tokenizer)
            if vocabulary is None:
                raise NotFound("the answer is of a model that this front end does not know")
            recall = partial(self._recall, first.session)
            others = await asyncio.gather(*map(recall, metadata.sessions()[1:]))
            answer = self._answer(metadata, [first, *others], vocabulary)
            await asyncio.gather(*(choice.reader.find() for choice in answer.choices))
            return answer
        raise no_such_answer(self._node)

    async def attachment(self, answer: Answer) -> bytes:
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
        self, metadata: AnswerMetadata, sessions: list[SessionRequest], vocabulary: Vocabulary
    ) -> Answer:
        routers = self.shards.of(metadata.first_session).routers
        readers = [SessionReader(self._node, routers, session) for session in sessions]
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
        f"One is kept for {node.timing.retention_s:g} seconds after it ends."
    )
    return ApiError(404, message, code="answer_not_found")


def _first_session(answer_id: str, kind: Kind) -> bytes:
    try:
        return parse_session_id(answer_id.removeprefix(kind))
    except ValueError:
        raise NotFound("not an answer's id") from None
