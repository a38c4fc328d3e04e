"""Renders an answer as the JSON that OpenAI's clients read.

With logprobs, a whole answer can run to tens of megabytes. So each array that has an entry for
every token is a `PerToken`, whose entries are built only as `json_fragments` reaches them.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sdcp.frontend.answer import Answer
from sdcp.frontend.choice import MAX_DELTA_TOKENS, Delta
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol.messages import Logprobs

Json = dict[str, Any]

_ROLE = {"role": "assistant"}


@dataclass(frozen=True, slots=True)
class PerToken:
    """A JSON array that is built as it is read, and can be read once."""

    entries: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.entries


def to_json(value: Any) -> str:
    return json.dumps(value, default=list)


def json_fragments(value: Any) -> Iterator[str]:
    """The text of `to_json(value)`, in fragments of a few tokens' entries each."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield f"{', ' if index else ''}{to_json(key)}: "
            yield from json_fragments(member)
        yield "}"
    elif isinstance(value, PerToken):
        yield "[" + to_json(list(islice(value, MAX_DELTA_TOKENS)))[1:-1]
        while batch := list(islice(value, MAX_DELTA_TOKENS)):
            yield ", " + to_json(batch)[1:-1]
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, element in enumerate(value):
            yield ", " if index else ""
            yield from json_fragments(element)
        yield "]"
    else:
        yield to_json(value)


class ResponseBuilder:
    def __init__(self, answer: Answer, vocabulary: Vocabulary) -> None:
        self._answer = answer
        self._metadata = answer.metadata
        self._vocabulary = vocabulary

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = (self._choice(delta, "message", _ROLE) for delta in deltas)
        body = self._body("chat.completion", choices, self._usage())
        return body | {"status": self._answer.status}

    def opening(self, index: int) -> Json:
        """A choice's first chunk, which has the role and no text."""
        return self.chunk(Delta(index, 0), _ROLE)

    def chunk(self, delta: Delta, role: Json | None = None) -> Json:
        usage = self._usage() if self._metadata.continuous_usage else None
        return self._body(
            "chat.completion.chunk", [self._choice(delta, "delta", role or {})], usage
        )

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", [], self._usage())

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
        metadata, text = self._metadata, "".join(step.text for step in delta.steps)
        choice: Json = {"index": delta.index}
        choice |= {chat_member: role | {"content": text}} if metadata.chat else {"text": text}
        choice |= {"logprobs": self._logprobs(delta), "finish_reason": delta.finish_reason}
        if metadata.token_ids:
            choice["token_ids"] = PerToken(step.token for step in delta.steps)
        if metadata.origins:
            choice["origins"] = PerToken(
                {"text": step.text, "origin": step.origin.name.lower()} for step in delta.steps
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
            "token_logprobs": PerToken(logprobs.values[0] for _, logprobs in places),
            "top_logprobs": PerToken(
                {entry["token"]: entry["logprob"] for entry in (*best, own)} for own, *best in rows
            ),
            "text_offset": PerToken(offset for offset, _ in places),
        }

    def _text_of(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def _entries(self, logprobs: Logprobs) -> list[Json]:
        """The committed token's entry, and then those of the most likely tokens."""
        pieces = map(self._vocabulary.bytes_of, logprobs.ids)
        return [
            {"token": raw.decode(errors="backslashreplace"), "logprob": value, "bytes": list(raw)}
            for raw, value in zip(pieces, logprobs.values, strict=True)
        ]

    def _usage(self) -> Json:
        choices, prompt_tokens = self._answer.choices, self._answer.prompt_tokens
        completion_tokens = sum(choice.length for choice in choices)
        accepted = sum(choice.tally.accepted for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(c.tally.proposed for c in choices) - accepted,
            },
            "sdcp": {"rounds": sum(choice.tally.rounds for choice in choices)},
        }
