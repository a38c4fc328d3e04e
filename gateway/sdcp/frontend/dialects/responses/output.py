"""Builds a response, and the events that stream it, from the steps of its choice.

Each step yields events of its own, however the steps were grouped into rounds. So every front end
numbers the events alike, and a client can resume after any of them.
"""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing

from sdcp.frontend.answer.answer import Answer, Usage
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.answer.position import Position
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.errors import ApiError, without_addresses
from sdcp.frontend.http.sending import to_json
from sdcp.frontend.model_formats.parser import ToolCall
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.problems import Problem

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponseWriter(Writer):
    """A writer for one read of a response. Its events share state, so serialize each at once."""

    def __init__(self, answer: Answer, settings: Json, starting_after: int = -1) -> None:
        super().__init__(answer)
        self._items: list[Json] = []
        self._settings = settings
        self._starting_after = starting_after
        self._is_open = False  # The last item's text may still grow.
        self._finish_reason: str | None = None

    async def whole(self, follow: bool) -> Json:
        async with aclosing(self.answer.choices[0].deltas(0, follow)) as deltas:
            async for delta in deltas:
                list(self._take(delta))
        return self._response()

    async def reply(self) -> Json:
        return self._response() if self._settings["background"] else await super().reply()

    async def events(self, after: Position | None) -> AsyncGenerator[bytes]:
        answer, number = self.answer, -1
        starting_after = after.steps[0] if after else self._starting_after

        def numbered(some: Iterable[Json], has_id: bool = True) -> bytes:
            nonlocal number
            lines = []
            for event in some:
                if (number := number + 1) > starting_after:
                    data = to_json(event | {"sequence_number": number})
                    id_line = f"id: {Position(answer.metadata.id, [number])}\n" if has_id else ""
                    lines.append(f"event: {event['type']}\ndata: {data}\n{id_line}\n")
            return "".join(lines).encode()

        failure: Json = {}
        try:
            await answer.wait_until_created()
            yield numbered(
                {"type": f"response.{stage}", "response": self._response()}
                for stage in ("created", "in_progress")
            )
            async with aclosing(answer.deltas([0])) as deltas:
                async for delta in deltas:
                    yield numbered(self._take(delta))
        except (ApiError, Problem) as problem:
            error = ApiError.of(problem)
            code = error.code or ("invalid_prompt" if error.status == 400 else "server_error")
            status = Status.CANCELLED if answer.status == Status.CANCELLED else Status.FAILED
            failure = {"error": {"code": code, "message": str(error)}, "status": status}
        response = self._response() | failure
        starting_after = min(starting_after, number) if failure else starting_after
        stage = "failed" if failure else response["status"]
        # A stream that was only interrupted goes on with another event of this number, so this one
        # has no id, and the client resumes from the one before.
        yield numbered([{"type": f"response.{stage}", "response": response}], has_id=not failure)

    def _response(self) -> Json:
        answer, metadata = self.answer, self.answer.metadata
        is_cut = self._finish_reason == "length"
        (choice,) = answer.choices
        code = choice.client_error or "server_error"
        error = {"code": code, "message": without_addresses(choice.failure)}
        return self._settings | {
            "id": metadata.id,
            "object": "response",
            "created_at": metadata.created,
            "model": metadata.model,
            "status": "incomplete" if is_cut else answer.status,
            "error": error if answer.status == Status.FAILED else None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._items,
            "usage": None if answer.status == Status.IN_PROGRESS else self._usage(),
        }

    def _take(self, delta: Delta) -> Iterator[Json]:
        for step in delta.steps:
            yield from self._add_text("reasoning", step.reasoning)
            for call in step.calls:  # Text in the same step is what followed their closer.
                yield from self._add_call(call)
            yield from self._add_text("message", step.text)
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            if not self._items:  # Agents take a response without a message for a turn to repeat.
                yield from self._open("message")
            yield from self._close("incomplete" if delta.finish_reason == "length" else "completed")

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if not (self._is_open and self._items[-1]["type"] == kind):
            yield from self._open(kind)
        self._items[-1]["content"][0]["text"] += text
        yield self._text_event("delta", delta=text)

    def _open(self, kind: str) -> Iterator[Json]:
        is_message = kind == "message"
        members: Json = {"role": "assistant"} if is_message else {"summary": []}
        yield from self._add_item("msg" if is_message else "rs", kind, members | {"content": []})
        part: Json = {"type": _PART_TYPES[kind], "text": ""}
        part |= {"annotations": [], "logprobs": []} if is_message else {}
        self._items[-1]["content"].append(part)
        self._is_open = True
        yield self._event("content_part.added", content_index=0, part=part)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._is_open:
            self._is_open = False
            (part,) = self._items[-1]["content"]
            yield self._text_event("done", text=part["text"])
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._end_item(status)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        members = {"call_id": f"call_{call.id}", "name": call.name, "arguments": ""}
        yield from self._add_item("fc", "function_call", members)
        self._items[-1]["arguments"] = call.arguments
        yield self._event("function_call_arguments.delta", delta=call.arguments)
        yield self._event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._end_item("completed")

    def _add_item(self, prefix: str, kind: str, members: Json) -> Iterator[Json]:
        yield from self._close()
        name = f"{prefix}_{to_base64url(self.answer.metadata.first_session)}_{len(self._items)}"
        self._items.append({"id": name, "type": kind, "status": "in_progress"} | members)
        yield self._item_event("added")

    def _end_item(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._item_event("done")

    def _item_event(self, stage: str) -> Json:
        place = {"output_index": len(self._items) - 1, "item": self._items[-1]}
        return {"type": f"response.output_item.{stage}"} | place

    def _text_event(self, stage: str, **members: object) -> Json:
        if (kind := self._items[-1]["type"]) == "message":
            members["logprobs"] = []
        return self._event(f"{_PART_TYPES[kind]}.{stage}", content_index=0, **members)

    def _event(self, name: str, /, **members: object) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{name}"} | place | members

    def _usage(self) -> Json:
        usage = Usage(self.answer)
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
            "sdcp": usage.speculation,
        }
