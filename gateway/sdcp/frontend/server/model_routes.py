"""The routes under /v1/models."""

import asyncio
from contextlib import suppress

from aiohttp import web

from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.request.body import Json
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.protocol.wire.problems import Problem


def model_routes(service: AnswerService) -> list[web.RouteDef]:
    async def list_all(http: web.Request) -> web.Response:
        is_fresh, tenant = await _refresh(service), http[RECORD].allowance.tenant
        models = (model for name, model in service.models.by_name.items() if tenant.may_use(name))
        data = [_describe(model, is_fresh) for model in models]
        return web.json_response({"object": "list", "data": data})

    async def show(http: web.Request) -> web.Response:
        is_fresh = await _refresh(service)
        model = service.model_for(http.match_info["model"], http[RECORD])
        return web.json_response(_describe(model, is_fresh))

    return [web.get("/v1/models", list_all), web.get("/v1/models/{model:.+}", show)]


async def _refresh(service: AnswerService) -> bool:
    """Refresh the served models, as contexts can change at a restart. Return False on failure."""
    with suppress(Problem, TimeoutError):
        async with asyncio.timeout(service.node.timing.call_timeout_s):
            await service.models.refresh()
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
