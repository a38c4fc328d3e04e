"""Keeps a user's text from being read as control tokens, such as the one that opens a turn.

A chat template produces one string, in which the tokenizer cannot tell the template's control
tokens from a message that spells one. So before rendering, an invisible mark goes into each such
spelling. A tokenizer looks for its added tokens first and normalizes the rest afterwards, so a copy
whose normalizer deletes the mark finds no control token there, and then tokenizes the text exactly
as it was typed.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

# Both characters count as printable, so a template's `repr` or `tojson` leaves them as they are.
_MARK = "\u034f\U000e01ef"


class ControlTokens:
    """The escaper of control tokens: special tokens, and added ones that the template writes."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._by_first_character: dict[str, list[str]] = defaultdict(list)
        description = json.loads(tokenizer.to_str())
        for token in description["added_tokens"]:
            spelling = token["content"]
            if token["special"] or (spelling.strip() and spelling in template_source):
                self._by_first_character[spelling[0]].append(spelling)
                token["normalized"] = False  # A normalized token would match without its mark.
        steps = [{"type": "Replace", "pattern": {"String": _MARK}, "content": ""}]
        steps += filter(None, [description["normalizer"]])
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self._unmarking = Tokenizer.from_str(json.dumps(description))

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Copy a JSON value, with a mark in each control token of its strings and keys."""
        if isinstance(value, dict):
            return {self.escape(k, allowed): self.escape(v, allowed) for k, v in value.items()}
        if isinstance(value, list):
            return [self.escape(item, allowed) for item in value]
        if isinstance(value, str):
            for first, spellings in self._by_first_character.items():
                for spelling in spellings if first in value else ():
                    if spelling not in allowed:
                        value = value.replace(spelling, first + _MARK + spelling[1:])
        return value

    def tokenizer_for(self, prompt: str) -> Tokenizer:
        return self._unmarking if _MARK in prompt else self._tokenizer
