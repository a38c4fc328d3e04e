"""Builds a response, and the events that stream it, from the steps of its choice.

Each step yields events of its own, however the steps were grouped into rounds. So every front end
numbers the events alike, and a client can resume after any of them.
"""

import re
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import NamedTuple

from sdcp.frontend.answer.answer import Answer, Usage
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.answer.position import Position
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.dialects.responses.request import ENCRYPTED, SUMMARY
from sdcp.frontend.dialects.responses.tools import Called, InputDecoder, tools_in
from sdcp.frontend.errors import ApiError, without_addresses
from sdcp.frontend.http.sending import to_json
from sdcp.frontend.model_formats.pieces import Piece, ToolCall
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import pack_reasoning
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.problems import Problem

# Each has the prefix of an item's id, its type, and the member that holds what the model wrote.
_FUNCTION_CALL = ("fc", "function_call", "arguments")
_CUSTOM_CALL = ("ctc", "custom_tool_call", "input")
_ITEM_ID = re.compile(r"(?:msg|rs|fc|ctc)_([\w-]{22})_[0-9]{1,9}", re.ASCII)


def response_of(item_id: str) -> str | None:
    """Return the id of the response whose output has this item, if the id is one of ours."""
    return f"resp_{found[1]}" if (found := _ITEM_ID.fullmatch(item_id)) else None


class _Place(NamedTuple):
    """A place in an item where its growing text goes, and the events that report on it."""

    holder: Json
    key: str
    event: str
    indexes: Json
    extra: Json
    part_event: str | None = None


class ResponseWriter(Writer):
    """A writer for one read of a response. Its events share state, so serialize each at once."""

    def __init__(self, answer: Answer, settings: Json, starting_after: int = -1) -> None:
        super().__init__(answer)
        self._items: list[Json] = []
        self._settings = settings
        self._starting_after = starting_after
        self._notes = answer.metadata.notes
        self._tools = tools_in(self._notes)
        self._open: Json | None = None
        """The last item, while its text may still grow."""
        self._places: list[_Place] = []
        self._texts: list[str] = []
        self._input: InputDecoder | None = None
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
        self._fill_open_item()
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
        for piece in delta.pieces:
            if piece.kind == "call_end":
                yield from self._close()
            elif piece.kind == "call" and piece.call:
                yield from self._start_call(piece.call)
            else:
                yield from self._add_text(piece)
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            if not self._items:  # Agents take a response without a message for a turn to repeat.
                yield from self._start_text("message")
            is_cut = delta.finish_reason == "length" or "call_id" in (self._open or ())
            yield from self._close("incomplete" if is_cut else "completed")

    def _add_text(self, piece: Piece) -> Iterator[Json]:
        kind, text = "reasoning" if piece.kind == "reasoning" else "message", piece.text
        if piece.kind != "arguments" and (self._open or {}).get("type") != kind:
            yield from self._start_text(kind)
        if self._input and not (text := self._input.push(text)):
            return
        self._texts.append(text)
        for place in self._places:
            yield self._event(f"{place.event}.delta", **place.indexes, delta=text, **place.extra)

    def _start_text(self, kind: str) -> Iterator[Json]:
        if kind == "message":
            yield from self._start("msg", kind, {"role": "assistant", "content": []})
            yield self._add_part("content", "output_text", annotations=[], logprobs=[])
            return
        yield from self._start("rs", kind, {"summary": [], "content": []})
        yield self._add_part("content", "reasoning_text")
        if SUMMARY in self._notes:  # No model of ours writes a summary, so it is the whole text.
            yield self._add_part("summary", "summary_text")

    def _add_part(self, member: str, kind: str, **members: object) -> Json:
        part, index = {"type": kind, "text": ""} | members, {f"{member}_index": 0}
        self._items[-1][member].append(part)
        prefix = "reasoning_" * (member == "summary")
        extra: Json = {"logprobs": []} if "logprobs" in members else {}
        place = _Place(part, "text", prefix + kind, index, extra, f"{prefix}{member}_part")
        self._places.append(place)
        return self._event(f"{place.part_event}.added", **index, part=part)

    def _start_call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._tools.get(call.name, Called(call.name))
        prefix, kind, key = _CUSTOM_CALL if tool.is_custom else _FUNCTION_CALL
        yield from self._start(
            prefix, kind, {"call_id": f"call_{call.id}", **tool.members(), key: ""}
        )
        self._places = [_Place(self._items[-1], key, f"{kind}_{key}", {}, {})]
        self._input = InputDecoder() if tool.is_custom else None

    def _start(self, prefix: str, kind: str, members: Json) -> Iterator[Json]:
        yield from self._close()
        name = f"{prefix}_{to_base64url(self.answer.metadata.first_session)}_{len(self._items)}"
        self._open = {"id": name, "type": kind, "status": "in_progress"} | members
        self._items.append(self._open)
        yield self._item_event("added")

    def _fill_open_item(self) -> str:
        text = "".join(self._texts)
        for place in self._places:
            place.holder[place.key] = text
        return text

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if (item := self._open) is None:
            return
        text = self._fill_open_item()
        for place in self._places:
            named = {"name": item["name"]} if item["type"] == "function_call" else {}
            members = place.indexes | named | {place.key: text} | place.extra
            yield self._event(f"{place.event}.done", **members)
            if place.part_event:
                yield self._event(f"{place.part_event}.done", **place.indexes, part=place.holder)
        if item["type"] == "reasoning" and ENCRYPTED in self._notes:
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = status
        self._open, self._places, self._texts, self._input = None, [], [], None
        yield self._item_event("done")

    def _item_event(self, stage: str) -> Json:
        place = {"output_index": len(self._items) - 1, "item": self._items[-1]}
        return {"type": f"response.output_item.{stage}"} | place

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
