"""The routes under /v1/models."""

import asyncio
from contextlib import suppress

from aiohttp import web

from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.request.body import Json
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.protocol.wire.problems import Problem


class ModelRoutes:
    def __init__(self, service: AnswerService) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self._list), web.get("/v1/models/{model:.+}", self._show)]

    async def _list(self, http: web.Request) -> web.Response:
        is_fresh, tenant = await self._refresh(), http[RECORD].allowance.tenant
        models = [m for m in self._service.models.by_name.values() if tenant.may_use(m.name)]
        return web.json_response(
            {"object": "list", "data": [_describe(m, is_fresh) for m in models]}
        )

    async def _show(self, http: web.Request) -> web.Response:
        is_fresh = await self._refresh()
        model = self._service.model_for(http.match_info["model"], http[RECORD])
        return web.json_response(_describe(model, is_fresh))

    async def _refresh(self) -> bool:
        """Contexts are looked up afresh, since the verifiers may have restarted with others."""
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(self._service.node.timing.call_timeout_s):
                await self._service.models.refresh()
                return True
        return False


def _describe(model: ServedModel, is_fresh: bool) -> Json:
    facts: Json = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "sdcp",
    }
    tracker = model.target
    if is_fresh and tracker.is_available:
        target, drafters = tracker.require(), tracker.draft_models
        names = {name: digest for name, digest in tracker.draft_names.items() if digest in drafters}
        facts["max_model_len"] = max(target.contexts)
        facts["sdcp"] = {
            "digest": target.digest.hex(),
            "identity": target.identity and target.identity.hex(),
            "drafters": drafters,
            "drafter_names": names,
        }
    return facts
