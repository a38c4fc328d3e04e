"""An answer in the responses that OpenAI's clients read."""

from collections.abc import Sequence
from typing import Any

from sdcp.frontend.answer import Answer
from sdcp.frontend.choice import Delta
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol.messages import Logprobs

Json = dict[str, Any]

_ROLE = {"role": "assistant"}


class ResponseBuilder:
    def __init__(self, answer: Answer, vocabulary: Vocabulary) -> None:
        self._answer = answer
        self._metadata = answer.metadata
        self._vocabulary = vocabulary

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, "message", _ROLE) for delta in deltas]
        body = self._body("chat.completion", choices, self._usage())
        return body | {"status": self._answer.status}

    def opening(self, index: int) -> Json:
        return self.chunk(Delta(index, 0), _ROLE)

    def chunk(self, delta: Delta, role: Json | None = None) -> Json:
        usage = self._usage() if self._metadata.continuous_usage else None
        return self._body(
            "chat.completion.chunk", [self._choice(delta, "delta", role or {})], usage
        )

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", [], self._usage())

    def _body(self, chat_object: str, choices: list[Json], usage: Json | None) -> Json:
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
            choice["token_ids"] = [step.token for step in delta.steps]
        if metadata.origins:
            choice["origins"] = [
                {"text": step.text, "origin": step.origin.name.lower()} for step in delta.steps
            ]
        return choice

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._answer.options.logprobs is None:
            return None
        places = [place for step in delta.steps for place in step.logprobs]
        rows = [self._entries(logprobs) for _, logprobs in places]
        if self._metadata.chat:
            return {"content": [own | {"top_logprobs": best} for own, *best in rows]}
        return {
            "tokens": [own["token"] for own, *_ in rows],
            "token_logprobs": [own["logprob"] for own, *_ in rows],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in (*best, own)} for own, *best in rows
            ],
            "text_offset": [offset for offset, _ in places],
        }

    def _entries(self, logprobs: Logprobs) -> list[Json]:
        deltas = map(self._vocabulary.bytes_of, logprobs.ids)
        return [
            {"token": raw.decode(errors="backslashreplace"), "logprob": value, "bytes": list(raw)}
            for raw, value in zip(deltas, logprobs.values, strict=True)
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
