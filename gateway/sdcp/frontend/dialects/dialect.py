"""A dialect is the translation between one public API and the neutral front end.

    body --translate--> GenerationRequest --AnswerService--> Answer --Writer--> JSON or SSE

A dialect turns a request's body into a `GenerationRequest`, and its `Writer` turns the answer's
`Delta` events into a reply. Nothing between the two knows which dialect asked. To add one, subclass
`Dialect` and `Writer` in a folder of its own, and list it in `DIALECTS` in server/api.py.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import ClassVar

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.position import LAST_EVENT_ID, Position
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import KEEP_ALIVE_S, RECORD, read_body, send_events, send_json
from sdcp.frontend.request.body import Json
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RequestRecord


class Writer(ABC):
    """A writer renders one answer as a dialect's JSON or server-sent events."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    async def whole(self, follow: bool) -> Json:
        """Render the answer so far or, with `follow`, once it has ended in any way."""

    @abstractmethod
    def events(self, after: Position | None) -> AsyncGenerator[bytes]:
        """Yield the framed events that follow a position. A failure must become an event too."""

    async def reply(self) -> Json:
        """Render the reply to the request that started the answer, or raise its failure."""
        reply = await self.whole(follow=True)
        self.answer.check_completed()
        return reply


class Dialect(ABC):
    path: ClassVar[str]
    """The route that generates. Every error at or below it gets this dialect's shape."""
    id_prefix: ClassVar[str]
    """The start of this dialect's answer ids: lower-case letters, and then `-` or `_`."""
    field_names: ClassVar[Mapping[str, str]] = {}
    """The dialect's names for the neutral fields that it spells differently."""
    key_header: ClassVar[str | None] = None
    """A header in which clients may send their API key, in place of `Authorization`."""

    def __init__(self, service: AnswerService) -> None:
        self.service = service

    @abstractmethod
    async def plan(
        self, record: RequestRecord, body: bytes
    ) -> tuple[Plan, Callable[[Answer], Writer]]:
        """Plan a request's body through `service.plan`, and return its writer's factory too."""

    @abstractmethod
    async def find(self, http: web.Request, answer_id: str, body: bytes | None = None) -> Writer:
        """Find an earlier request's answer. A client that resumes may send its `body` again."""

    @abstractmethod
    def error_body(self, error: ApiError) -> Json: ...

    def routes(self) -> list[web.RouteDef]:
        return [web.post(self.path, self._generate)]

    async def read_body(self, http: web.Request) -> bytes:
        return await read_body(http, self.service.node.timing.receive_s)

    async def follow(self, http: web.Request, writer: Writer) -> web.StreamResponse:
        """Stream an earlier request's answer, from the client's Last-Event-ID if it sent one."""
        answer, event_id = writer.answer, http.headers.get(LAST_EVENT_ID)
        after = Position.within(answer, event_id) if event_id else None
        await self.service.open.follow(http[RECORD], answer)
        return await send_events(http, writer.events(after), answer.metadata.id)

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        record, body = http[RECORD], await self.read_body(http)
        if event_id := http.headers.get(LAST_EVENT_ID):
            writer = await self.find(http, Position.parse(event_id).answer, body)
            return await self.follow(http, writer)
        await record.admit()
        try:
            plan, writer_of = await self.plan(record, body)
            # A stream that waits long in the queue must begin, or a proxy would hang up on it. It
            # begins as late as it may, because a refusal after that can only be an event, and
            # clients repeat a request only if its status says so.
            wait_s = KEEP_ALIVE_S if plan.stream else None
            writer = writer_of(await self.service.start(plan, record, wait_s))
        except ApiError as error:
            error.param = self.field_names.get(error.param or "", error.param)
            raise
        if plan.stream:
            return await send_events(http, writer.events(None), plan.metadata.id)
        return await send_json(http, await writer.reply(), plan.metadata.id)
