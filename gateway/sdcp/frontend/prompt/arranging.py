"""Arranges a conversation so that a chat template keeps all of it.

Many templates keep only one system message, or demand that roles alternate, or leave out the text
beside a tool call. What one keeps can depend on the whole conversation: Mistral Nemo's drops the
system message unless a user's comes last. So no probe at start-up can tell. Each request's messages
are instead rendered with a numbered mark in place of every text. If the template refuses them or
loses a mark, they are merged or split, in as few ways as will do.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import count, groupby

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Json

_Change = Callable[[list[Json]], Iterable[Json]]

_MARK = re.compile(r"@@[0-9]+@@")


def arranged(
    messages: list[Json], render: Callable[[list[Json]], str], continues: bool
) -> list[Json]:
    """Return messages that `render` keeps whole. With `continues`, it must end inside the last."""
    marked, roles = _marked(messages)
    ending = marked[-1]["content"].strip() if continues else ""

    def keeps_all(changes: Sequence[_Change]) -> bool:
        with suppress(ApiError):
            text = render(_changed(marked, changes))
            return text.rstrip().endswith(ending) and set(_MARK.findall(text)) >= set(roles)
        return False

    if keeps_all([]):
        return messages
    changes: list[_Change] = []
    for change in _CHANGES:
        if _changed(marked, [*changes, change]) == _changed(marked, changes):
            continue
        changes.append(change)
        if keeps_all(changes):
            for earlier in (own for own in changes[:-1] if own is not _late_system_as_user):
                if keeps_all(fewer := [other for other in changes if other is not earlier]):
                    changes = fewer
            return _changed(messages, changes)
    render(messages)  # If the template refuses them, its own words say why.
    kept = set(_MARK.findall(render(marked)))
    role = next((role for mark, role in roles.items() if mark not in kept), messages[-1]["role"])
    raise ApiError(400, f"The chat template would leave out a message of role {role}.", "messages")


def _marked(messages: list[Json]) -> tuple[list[Json], dict[str, str]]:
    """Copy the messages with a mark for each text and call, and map each mark to its role."""
    roles: dict[str, str] = {}
    numbers = count()

    def mark(role: str) -> str:
        roles[text := f"@@{next(numbers)}@@"] = role
        return text

    def marked_call(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": {"text": mark("assistant")}}}

    copies = [dict(message) for message in messages]
    for copy in copies:
        if copy["content"].strip():
            copy["content"] = mark(copy["role"])
        if "tool_calls" in copy:
            copy["tool_calls"] = list(map(marked_call, copy["tool_calls"]))
    return copies, roles


def _changed(messages: list[Json], changes: Sequence[_Change]) -> list[Json]:
    return reduce(lambda turns, change: list(change(turns)), changes, messages)


def _merged(messages: Sequence[Json]) -> Json:
    """Merge messages into a copy of the last one, joining their texts and their reasoning."""
    texts = {
        key: "\n\n".join(filter(None, (message.get(key) for message in messages)))
        for key in ("content", "reasoning_content")
    }
    return messages[-1] | {key: text for key, text in texts.items() if text}


def _late_system_as_user(messages: list[Json]) -> Iterator[Json]:
    """Keep a system message that follows a reply in its place, as a user's.

    Agents add such messages as they go. Moved to the start, each would spoil the cached prefix.
    """
    is_late = False
    for message in messages:
        is_late |= message["role"] == "assistant"
        yield message | {"role": "user"} if is_late and message["role"] == "system" else message


def _one_system_message(messages: list[Json]) -> Iterator[Json]:
    if system := [message for message in messages if message["role"] == "system"]:
        yield _merged(system)
    yield from (message for message in messages if message["role"] != "system")


def _neighbours_merged(messages: list[Json]) -> Iterator[Json]:
    """Merge adjacent messages of one role, except calls and results, which refer to each other."""
    for role, run in groupby(messages, lambda m: "tool" if "tool_calls" in m else m["role"]):
        turns = list(run)
        yield from [_merged(turns)] if role in ("user", "assistant") else turns


def _text_before_calls(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": ""}
        else:
            yield message


def _one_text_a_reply(messages: list[Json]) -> Iterator[Json]:
    """Merge an assistant's texts between two user messages, as Mistral's templates require."""
    for _, run in groupby(_text_before_calls(messages), lambda m: m["role"] == "user"):
        turns = list(run)
        texts = [turn for turn in turns if _is_assistants_text(turn)]
        for turn in turns:
            if not _is_assistants_text(turn):
                yield turn
            elif turn is texts[-1]:
                yield _merged(texts)


def _is_assistants_text(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Llama's template refuses a turn with several calls, so each goes just before its result."""
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting.clear()
        if calls := message.get("tool_calls"):
            first, *others = calls
            waiting += ({"role": "assistant", "content": "", "tool_calls": [c]} for c in others)
            yield message | {"tool_calls": [first]}
            continue
        yield message
        if waiting:
            yield waiting.popleft()
    yield from waiting


def _system_as_user(messages: list[Json]) -> Iterator[Json]:
    turns = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
    return _neighbours_merged(turns)


_CHANGES: tuple[_Change, ...] = (
    _late_system_as_user,
    _one_system_message,
    _neighbours_merged,
    _text_before_calls,
    one_call_a_turn,
    _one_text_a_reply,
    _system_as_user,
)
"""The rearrangements to try, starting with those that keep closest to what the client sent."""
