"""The routes under /v1/chat/completions, and the chat messages that they reply with."""

from collections.abc import Sequence

from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.chat.request import ChatRequest
from sdcp.frontend.dialects.openai.choices import ChoicesDialect, ChoicesWriter, Form
from sdcp.frontend.http.sending import PerToken
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Logprobs


class ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def content(self, delta: Delta, form: Form) -> Json:
        text, reasoning, calls, is_whole = delta.text, delta.reasoning, delta.calls, form == "whole"
        message: Json = {} if form == "chunk" else {"role": "assistant"}
        message["content"] = None if is_whole and calls and not text else text
        if reasoning:  # Clients know the field by one name or the other.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = [
                ({} if is_whole else {"index": call.index})
                | {"id": f"call_{call.id}", "type": "function"}
                | {"function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        return {"message" if is_whole else "delta": message}

    def logprobs(self, places: Sequence[tuple[int, Logprobs]]) -> Json:
        rows = (self.entries(logprobs) for _, logprobs in places)
        return {"content": PerToken(own | {"top_logprobs": best} for own, *best in rows)}


class Chat(ChoicesDialect):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"
    deleted_object = "chat.completion.deleted"
    request, writer = ChatRequest, ChatWriter
