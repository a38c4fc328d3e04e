"""The routes under /v1/messages."""

from aiohttp import web

from sdcp.frontend.dialects.dialect import Dialect, Writer
from sdcp.frontend.dialects.messages.output import MessageWriter, error_body
from sdcp.frontend.dialects.messages.request import MessageRequest, PromptRequest
from sdcp.frontend.http.sending import RECORD, send_json
from sdcp.frontend.prompt.tokenizing import TOKENS_ALWAYS_COUNTED, chat_tokens
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RequestRecord


class Messages(Dialect):
    path = "/v1/messages"
    id_prefix = "msg_"
    field_names = {"reasoning_effort": "thinking"}
    key_header = "x-api-key"
    error_body = staticmethod(error_body)

    def routes(self) -> list[web.RouteDef]:
        return [*super().routes(), web.post(self.path + "/count_tokens", self._count_tokens)]

    async def plan(self, record: RequestRecord, body: bytes) -> tuple[Plan, type[Writer]]:
        def translate(body: bytes) -> GenerationRequest:
            return MessageRequest.parse(body).translate()

        return await self.service.plan(record, self.id_prefix, translate, body), MessageWriter

    async def find(self, http: web.Request, answer_id: str, body: bytes | None = None) -> Writer:
        return MessageWriter(
            await self.service.find(answer_id, self.id_prefix, http[RECORD].caller)
        )

    async def _count_tokens(self, http: web.Request) -> web.StreamResponse:
        record = http[RECORD]

        def count(body: bytes) -> int:
            request = PromptRequest.parse(body)
            model = self.service.model_for(request.model, record)
            limit = max(*model.target.require().contexts, TOKENS_ALWAYS_COUNTED)
            return len(chat_tokens(request.conversation(), model.vocabulary, limit + 1))

        tokens = await self.service.workers.run(record.caller, count, await self.read_body(http))
        return await send_json(http, {"input_tokens": tokens})
