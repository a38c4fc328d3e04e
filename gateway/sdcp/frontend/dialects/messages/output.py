"""Builds a message, and the events that stream it, from the pieces of its one choice.

Every piece stands for a fixed number of events, however the tokens were grouped into rounds, so
every front end numbers them alike. The deltas of one round are then sent as one event, with the id
of the last. A client that resumes gets the numbers after its own, and so the same bytes of text.
"""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from itertools import groupby

from pydantic_core import from_json

from sdcp.frontend.answer.answer import Answer, Usage
from sdcp.frontend.answer.position import Position
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.dialects.messages.request import OMITS_THINKING
from sdcp.frontend.errors import ApiError
from sdcp.frontend.model_formats.pieces import Piece
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import INVALID_JSON, pack_reasoning
from sdcp.protocol.wire.problems import Problem

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Each kind of piece has a type of delta, and a member of that for its text.
_DELTAS = {
    "text": '"text_delta", "text"',
    "reasoning": '"thinking_delta", "thinking"',
    "arguments": '"input_json_delta", "partial_json"',
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Clients shorten their history at these words.
    elif error.param and error.param.partition(".")[0] not in message:
        message = f"{error.param}: {message}"  # This shape has no member that names the field.
    facts: Json = {
        "type": _ERROR_TYPES.get(error.status, "invalid_request_error"),
        "message": message,
    }
    if error.param == "thread":
        # The anthropic package's tool runner asks the server to hold the conversation. With this
        # code it sends the whole history instead.
        facts["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": facts}


class MessageWriter(Writer):
    """A writer for one read of a message."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._omits_thinking = OMITS_THINKING in answer.metadata.notes
        self._blocks: list[Json] = []
        self._open: str | None = None
        """The kind of the pieces that the last block still takes."""
        self._texts: list[str] = []
        self._number = self._sent = 0
        """The events so far, and those of them that the client has."""
        self._id = answer.metadata.id

    async def whole(self, follow: bool) -> Json:
        (delta,) = await self.answer.so_far(follow)
        self._sent = 1 << 62
        list(self._take(delta))
        list(self._close(is_cut=True))
        return self._message() | _ending(delta) | {"content": self._blocks, "usage": self._usage()}

    async def events(self, after: Position | None) -> AsyncGenerator[bytes]:
        self._sent = after.steps[0] if after else 0
        try:
            await self.answer.wait_until_created()
            # How much of the prompt was cached is not known yet, so the last usage corrects this.
            usage = {"input_tokens": self.answer.prompt_tokens, "output_tokens": 0}
            yield self._event("message_start", message=self._message() | {"usage": usage}).encode()
            async with aclosing(self.answer.deltas([0])) as deltas:
                async for delta in deltas:
                    yield "".join(self._take(delta)).encode()
            last = self._event("message_delta", delta=_ending(delta), usage=self._usage())
            yield (last + self._event("message_stop")).encode()
            if self._sent > self._number:
                raise ApiError(400, "Last-Event-ID lies beyond the answer.")
        except (ApiError, Problem) as problem:
            yield f"event: error\ndata: {json.dumps(error_body(ApiError.of(problem)))}\n\n".encode()

    def _take(self, delta: Delta) -> Iterator[str]:
        for kind, run in groupby(delta.pieces, lambda piece: piece.kind):
            pieces = list(run)
            if kind == "call_end":
                yield from self._close()
                continue
            if kind != self._open:
                yield from self._close()
                yield self._start(pieces[0])
            if kind != "call":
                yield self._deltas(kind, [piece.text for piece in pieces])
        if delta.finish_reason:
            yield from self._close(is_cut=delta.finish_reason == "length")

    def _start(self, first: Piece) -> str:
        block: Json = {"type": "text", "text": ""}
        if call := first.call:
            block = {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": {}}
        elif first.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        self._blocks.append(block)
        self._open, self._texts = "arguments" if call else first.kind, []
        return self._event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _deltas(self, kind: str, texts: list[str]) -> str:
        self._texts += texts
        if kind == "reasoning" and self._omits_thinking:
            return ""
        unsent = texts[max(0, self._sent - self._number) :]
        self._number += len(texts)
        if not unsent:
            return ""
        # This runs for every round of every stream, so only the text goes through the encoder.
        return (
            f"id: {self._id}:{self._number}\nevent: content_block_delta\n"
            f'data: {{"type": "content_block_delta", "index": {len(self._blocks) - 1}, '
            f'"delta": {{"type": {_DELTAS[kind]}: {json.dumps("".join(unsent))}}}}}\n\n'
        )

    def _close(self, is_cut: bool = False) -> Iterator[str]:
        if (kind := self._open) is None:
            return
        block, text, index = self._blocks[-1], "".join(self._texts), len(self._blocks) - 1
        self._open = None
        if kind == "reasoning":
            # The signature is how a client sends back thinking that it was not shown.
            signature = pack_reasoning(text if self._omits_thinking else "")
            block |= {"thinking": "" if self._omits_thinking else text, "signature": signature}
            delta = {"type": "signature_delta", "signature": signature}
            yield self._event("content_block_delta", index=index, delta=delta)
        else:
            block |= {"text": text} if kind == "text" else {"input": _input(text, is_cut)}
        yield self._event("content_block_stop", index=index)

    def _event(self, kind: str, **members: object) -> str:
        self._number += 1
        if self._number <= self._sent:
            return ""
        data = json.dumps({"type": kind} | members)
        return f"id: {self._id}:{self._number}\nevent: {kind}\ndata: {data}\n\n"

    def _message(self) -> Json:
        own = {"id": self._id, "type": "message", "role": "assistant", "content": []}
        return own | {
            "model": self.answer.metadata.model,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _usage(self) -> Json:
        usage = Usage(self.answer)
        return {
            "input_tokens": usage.prompt - usage.cached,  # Unlike OpenAI's, it leaves those out.
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
            "sdcp": usage.speculation,
        }


def _ending(last: Delta) -> Json:
    if last.stop_string and last.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": _STOP_REASONS.get(last.finish_reason or ""), "stop_sequence": None}


def _input(arguments: str, is_cut: bool) -> Json:
    """Return a call's `input`, which must be an object even if the model wrote none."""
    with suppress(ValueError):
        value = from_json(arguments or "{}", allow_inf_nan=False, allow_partial=is_cut)
        json.dumps(value, allow_nan=False)  # This raises for a number such as 1e999.
        if isinstance(value, dict):
            return value
    return {INVALID_JSON: arguments}
