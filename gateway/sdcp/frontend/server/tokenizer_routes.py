"""The routes `/tokenize` and `/detokenize`, with the same fields as in vLLM."""

from functools import partial

from aiohttp import web
from pydantic import Field

from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.dialects.openai.conversation import ConversationFields, Messages
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import RECORD, PerToken, read_body, send_json
from sdcp.frontend.prompt.tokenizing import (
    TOKENS_ALWAYS_COUNTED,
    TooLong,
    chat_tokens,
    check_token_ids,
    text_tokens,
)
from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.service.answer_service import AnswerService


class _Tokenize(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages = Field(default=[])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def reply(self, model: ServedModel) -> Json:
        if (self.prompt is None) != bool(self.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        if self.tools and not self.messages:
            raise ApiError(400, "tools need messages, and not a prompt.", "tools")
        vocabulary, context = model.vocabulary, max(model.target.require().contexts)
        limit = max(context, TOKENS_ALWAYS_COUNTED)
        try:
            if self.prompt is None:
                start = vocabulary.start_tokens if self.add_special_tokens else []
                tokens = start + chat_tokens(self.conversation(), vocabulary, limit + 1)
            else:
                adds = self.add_special_tokens is not False
                tokens = text_tokens(self.prompt, vocabulary, limit + 1, "prompt", adds)
        except TooLong as error:
            raise ApiError(400, f"The text has over {limit} tokens.", error.param) from None
        pieces = PerToken(map(vocabulary.backend.id_to_token, tokens))
        return {
            "count": len(tokens),
            "max_model_len": context,
            "tokens": PerToken(iter(tokens)),
            "token_strs": pieces if self.return_token_strs else None,
        }


class _Detokenize(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)

    def reply(self, model: ServedModel) -> Json:
        vocabulary = model.vocabulary
        limit = max(*model.target.require().contexts, TOKENS_ALWAYS_COUNTED)
        if len(self.tokens) > limit:
            raise ApiError(400, f"There are over {limit} tokens.", "tokens")
        check_token_ids(self.tokens, vocabulary, "tokens")
        (text,) = vocabulary.backend.decode_batch([self.tokens], skip_special_tokens=False)
        return {"prompt": text}


def tokenizer_routes(service: AnswerService) -> list[web.RouteDef]:
    async def serve(kind: type[_Tokenize | _Detokenize], http: web.Request) -> web.StreamResponse:
        def reply_to(body: bytes) -> Json:
            request = kind.parse(body)
            return request.reply(service.model_for(request.model, http[RECORD]))

        body = await read_body(http, service.node.timing.receive_s)
        return await send_json(http, await service.workers.run(http[RECORD].caller, reply_to, body))

    return [
        web.post("/{v1:(?:v1/)?}tokenize", partial(serve, _Tokenize)),
        web.post("/{v1:(?:v1/)?}detokenize", partial(serve, _Detokenize)),
    ]
