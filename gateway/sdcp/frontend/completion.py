"""One answer, from the verifier's tokens to the bodies that OpenAI's clients read."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from sdcp.frontend.answers import Answer
from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.requests import ChatRequest, Generation
from sdcp.frontend.text import TextStream
from sdcp.protocol.extensions import SessionRequest
from sdcp.protocol.identity import to_base64url
from sdcp.protocol.messages import Action, Tally


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    tokens: list[int]
    finish_reason: str | None = None


class Completion:
    def __init__(
        self, model: str, request: Generation, session: SessionRequest, text: TextStream
    ) -> None:
        self._request = request
        self._session = session
        self._text = text
        self._chat = isinstance(request, ChatRequest)
        self._delivered = 0
        self._tally = Tally(rounds=0, proposed=0, accepted=0)
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + to_base64url(session.session),
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, answer: Answer) -> dict[str, Any]:
        pieces = [piece async for piece in self._pieces(answer)]
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.tokens]
        content = {"message": {"role": "assistant", "content": text}}
        choice = self._choice(Piece(text, tokens, pieces[-1].finish_reason), content)
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage()}

    async def chunks(self, answer: Answer) -> AsyncGenerator[dict[str, Any]]:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        head = {**self._head, "object": kind}
        role = {"role": "assistant"}
        async for piece in self._pieces(answer):
            choice = self._choice(piece, {"delta": {**role, "content": piece.text}})
            yield {**head, "choices": [choice]}
            role = {}
        if self._request.stream_options.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    async def _pieces(self, answer: Answer) -> AsyncGenerator[Piece]:
        stop_tokens = self._session.contract.stop
        reason = None
        async for output in answer.outputs():
            self._tally = output.tally or self._tally
            text, tokens = "", []
            for token in output.tokens:
                tokens.append(token)
                if token not in stop_tokens:
                    text += self._text.push(token)
                if token in stop_tokens or self._text.stopped:
                    reason = "stop"
                    break
            self._delivered += len(tokens)
            ended = reason or output.finish == Action.FINISH
            yield Piece(text + (self._text.flush() if ended else ""), tokens)
            if ended:
                yield Piece("", [], "stop" if reason or self._text.stopped else "length")
                return
            if output.final:
                raise ApiError(500, f"The answer was not finished: {output.reason}")

    def _choice(self, piece: Piece, chat_content: dict[str, Any]) -> dict[str, Any]:
        choice = {"index": 0, "logprobs": None, "finish_reason": piece.finish_reason}
        token_ids = {"token_ids": piece.tokens} if self._request.sdcp.token_ids else {}
        return choice | (chat_content if self._chat else {"text": piece.text}) | token_ids

    def _usage(self) -> dict[str, Any]:
        prompt_tokens, tally = len(self._session.prompt), self._tally
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._delivered,
            "total_tokens": prompt_tokens + self._delivered,
            "completion_tokens_details": {
                "accepted_prediction_tokens": tally.accepted,
                "rejected_prediction_tokens": tally.proposed - tally.accepted,
            },
            "sdcp": {"rounds": tally.rounds},
        }
