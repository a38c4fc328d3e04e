"""The routes under /v1/chat/completions, and the chat messages that they reply with."""

from collections.abc import Sequence
from itertools import groupby

from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.chat.request import ChatRequest
from sdcp.frontend.dialects.openai.choices import ChoicesDialect, ChoicesWriter, Form
from sdcp.frontend.http.sending import PerToken
from sdcp.frontend.model_formats.pieces import Piece, text_of
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Logprobs


class ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def content(self, delta: Delta, form: Form) -> Json:
        text, pieces, is_whole = delta.text, delta.pieces, form == "whole"
        reasoning, calls = text_of(pieces, "reasoning"), _calls(pieces, is_whole)
        message: Json = {} if form == "chunk" else {"role": "assistant"}
        message["content"] = None if is_whole and calls and not text else text
        if reasoning:  # Clients know the field by one name or the other.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = calls
        return {"message" if is_whole else "delta": message}

    def logprobs(self, places: Sequence[tuple[int, Logprobs]]) -> Json:
        rows = (self.entries(logprobs) for _, logprobs in places)
        return {"content": PerToken(own | {"top_logprobs": best} for own, *best in rows)}


def _calls(pieces: Sequence[Piece], is_whole: bool) -> list[Json]:
    """Return an entry for each call. Only the one that starts a call has its id and its name."""
    entries = []
    for call, run in groupby(pieces, lambda piece: piece.call):
        own = list(run)
        if call is None or own[0].kind == "call_end":
            continue
        entry: Json = {} if is_whole else {"index": call.number}
        function = {"arguments": text_of(own, "arguments")}
        if own[0].kind == "call":
            entry |= {"id": f"call_{call.id}", "type": "function"}
            function = {"name": call.name} | function
        entries.append(entry | {"function": function})
    return entries


class Chat(ChoicesDialect):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"
    deleted_object = "chat.completion.deleted"
    request, writer = ChatRequest, ChatWriter
