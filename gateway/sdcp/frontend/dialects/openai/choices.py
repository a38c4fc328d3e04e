"""Renders an answer as the JSON of chat and completions."""

from collections.abc import Iterable, Sequence

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.answer.usage import usage_of
from sdcp.frontend.http.sending import PerToken
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Logprobs

_ROLE = {"role": "assistant"}


class CompletionBuilder:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._metadata = answer.metadata
        self._vocabulary = answer.vocabulary

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = (self._choice(delta, "message", _ROLE) for delta in deltas)
        body = self._body("chat.completion", choices, usage_of(self._answer))
        return body | {"status": self._answer.status}

    def opening(self, index: int) -> Json:
        """A choice's first chunk, which has the role and no text."""
        return self.chunk(Delta(index, 0), _ROLE)

    def chunk(self, delta: Delta, role: Json | None = None) -> Json:
        usage = usage_of(self._answer) if self._metadata.continuous_usage else None
        return self._body(
            "chat.completion.chunk", [self._choice(delta, "delta", role or {})], usage
        )

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", [], usage_of(self._answer))

    def _body(self, chat_object: str, choices: Iterable[Json], usage: Json | None) -> Json:
        metadata = self._metadata
        return {
            "id": metadata.id,
            "object": chat_object if metadata.chat else "text_completion",
            "created": metadata.created,
            "model": metadata.model,
            "choices": choices,
        } | ({"usage": usage} if usage or metadata.include_usage else {})

    def _choice(self, delta: Delta, chat_member: str, role: Json) -> Json:
        metadata = self._metadata
        choice: Json = {"index": delta.index}
        if metadata.chat:
            choice[chat_member] = role | _message(delta, is_chunk=chat_member == "delta")
        else:
            choice["text"] = delta.text
        choice |= {"logprobs": self._logprobs(delta), "finish_reason": delta.finish_reason}
        if metadata.token_ids:
            choice["token_ids"] = PerToken(s.token for s in delta.steps if s.origin is not None)
        if metadata.origins:
            choice["origins"] = PerToken(
                {"text": step.reasoning + step.text, "origin": step.origin.name.lower()}
                for step in delta.steps
                if step.origin is not None
            )
        return choice

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._answer.options.logprobs is None:
            return None
        places = [place for step in delta.steps for place in step.logprobs]
        rows = (self._entries(logprobs) for _, logprobs in places)
        if self._metadata.chat:
            return {"content": PerToken(own | {"top_logprobs": best} for own, *best in rows)}
        return {
            "tokens": PerToken(self._text_of(logprobs.ids[0]) for _, logprobs in places),
            "token_logprobs": PerToken(next(iter(logprobs.values), None) for _, logprobs in places),
            "top_logprobs": PerToken(
                {entry["token"]: entry["logprob"] for entry in row[1:] + row[:1]} or None
                for row in rows
            ),
            "text_offset": PerToken(offset for offset, _ in places),
        }

    def _text_of(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def _entries(self, logprobs: Logprobs) -> list[Json]:
        """The committed token's entry, and then those of the most likely tokens.

        The first token of an echoed prompt has none.
        """
        pieces = map(self._vocabulary.bytes_of, logprobs.ids)
        return [
            {"token": raw.decode(errors="backslashreplace"), "logprob": value, "bytes": list(raw)}
            for raw, value in zip(pieces, logprobs.values, strict=False)
        ]


def _message(delta: Delta, is_chunk: bool) -> Json:
    text, reasoning, calls = delta.text, delta.reasoning, delta.calls
    message: Json = {"content": None if calls and not (text or is_chunk) else text}
    if reasoning:  # Clients know the field by one name or the other.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls:
        message["tool_calls"] = [
            ({"index": call.index} if is_chunk else {})
            | {"id": call.id, "type": "function"}
            | {"function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message
