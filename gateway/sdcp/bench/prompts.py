"""The prompts of a benchmark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdcp.bench.client import Message, user_turn
from sdcp.errors import UserError

_REQUEST_FIELDS = ("response_format", "prediction", "tools", "tool_choice")


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: Sequence[Message]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The request's other fields, such as `response_format`."""
    line: int = field(default=0, compare=False)
    """The prompt's line number in its file."""


_BUILT_IN = [
    "Explain to a new colleague why a database writes to a log before it answers.",
    "Write a Python function that merges two sorted lists into one, with a docstring.",
    "A train covers 180 km in 2 hours, then 120 km in 3 hours. What is its average speed?",
    "Turn this into JSON with the keys name, city and age: Ada, 36, lives in London; "
    "Alan, 41, lives in Wilmslow; Grace, 85, lives in Arlington.",
]
BUILT_IN = [Prompt([user_turn(text)]) for text in _BUILT_IN]


def read_prompts(file: Path) -> list[Prompt]:
    """Read one JSON object a line, each with a "prompt" or "messages", and skip blank lines.

    The keys of `_REQUEST_FIELDS` are sent with their prompt. Other keys are the user's notes.
    """
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} as UTF-8 text: {error}") from error
    prompts = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except json.JSONDecodeError as error:
            fault = f"{error.msg} at column {error.colno}. Each line must be one JSON object."
            raise UserError(f"{file}, line {number}: {fault}") from error
        if not (messages := _messages(entry)):
            fault = 'expected an object with a non-empty "prompt", or else a list of "messages".'
            raise UserError(f"{file}, line {number}: {fault}")
        fields = {name: entry[name] for name in _REQUEST_FIELDS if name in entry}
        prompts.append(Prompt(messages, fields, number))
    if not prompts:
        raise UserError(f"{file} holds no prompts.")
    return prompts


def _messages(entry: object) -> list[Message] | None:
    match entry:
        case {"prompt": str(text)} if text:
            return [user_turn(text)]
        case {"messages": list(messages)} if all(isinstance(m, dict) for m in messages):
            return messages
    return None
