"""The prompts of a benchmark."""

import json
from pathlib import Path

from sdcp.errors import UserError

BUILT_IN = [
    "Explain to a new colleague why a database writes to a log before it answers.",
    "Write a Python function that merges two sorted lists into one, with a docstring.",
    "A train covers 180 km in 2 hours, then 120 km in 3 hours. What is its average speed?",
    "Turn this into JSON with the keys name, city and age: Ada, 36, lives in London; "
    "Alan, 41, lives in Wilmslow; Grace, 85, lives in Arlington.",
]


def read_prompts(file: Path) -> list[str]:
    """One JSON object a line, each with a "prompt". Blank lines are skipped."""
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
        prompt = entry.get("prompt") if isinstance(entry, dict) else None
        if not isinstance(prompt, str) or not prompt:
            raise UserError(f'{file}, line {number}: expected an object with a non-empty "prompt".')
        prompts.append(prompt)
    if not prompts:
        raise UserError(f"{file} holds no prompts.")
    return prompts
