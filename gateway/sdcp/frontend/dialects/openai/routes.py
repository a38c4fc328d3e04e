"""OpenAI's shape of errors, and the routes by which its APIs fetch, cancel and delete answers."""

from typing import ClassVar

from aiohttp import web

from sdcp.frontend.answer.position import LAST_EVENT_ID
from sdcp.frontend.dialects.dialect import Dialect
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import RECORD, send_json
from sdcp.frontend.request.body import Json

_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error")
    facts = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": facts}


class OpenAiDialect(Dialect):
    deleted_object: ClassVar[str]
    error_body = staticmethod(error_body)

    def routes(self) -> list[web.RouteDef]:
        return [
            *super().routes(),
            web.get(self.path + "/{id}", self._fetch, allow_head=False),
            web.delete(self.path + "/{id}", self._delete),
            web.post(self.path + "/{id}/cancel", self._cancel),
        ]

    async def _fetch(self, http: web.Request) -> web.StreamResponse:
        if (stream := http.query.get("stream", "false")) not in ("true", "false"):
            raise ApiError(400, "stream must be true or false.", "stream")
        writer = await self.find(http, http.match_info["id"])
        if not (resumes := http.headers.get(LAST_EVENT_ID)):
            self.service.require_fetchable(writer.answer)
        if resumes or stream == "true":
            return await self.follow(http, writer)
        self.service.open.add(http[RECORD], writer.answer)
        return await send_json(http, await writer.whole(follow=False), writer.answer.metadata.id)

    async def _cancel(self, http: web.Request) -> web.StreamResponse:
        writer = await self.find(http, http.match_info["id"])
        await writer.answer.cancel()
        reply = await writer.whole(follow=True)
        self.service.open.add(http[RECORD], writer.answer)  # An unstored answer is then deleted.
        return await send_json(http, reply, writer.answer.metadata.id)

    async def _delete(self, http: web.Request) -> web.StreamResponse:
        name = http.match_info["id"]
        await self.service.delete(name, self.id_prefix, http[RECORD].caller)
        return await send_json(http, {"id": name, "object": self.deleted_object, "deleted": True})
