"""Grammars, as llguidance compiles them. A front end checks one, and an engine follows it."""

import logging
import re
from pathlib import Path
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

# A verbose error quotes the grammar and the text so far, and errors reach logs.
_LIMITS = LLParserLimits(verbose_errors=False)
_END = "<|sdcp_end_of_grammar|>"
# llguidance reports a limit in words that do not name it.
_LIMIT_OF_ERROR = {
    "too many expressions": "step_lexer_fuel",
    "too many states": "max_lexer_states",
    "Too many items": "step_max_items",
    "Current row has": "max_items_in_row",
}


class GrammarError(Exception):
    """A grammar cannot be compiled. The message says why in one line."""


class GrammarCompiler:
    def __init__(self, tokenizer_file: Path, tokenizer_size: int) -> None:
        # Each request has stop tokens of its own, while llguidance fixes its end token here. So it
        # gets one past the vocabulary, and an engine allows the request's wherever that one is.
        self.end_token = tokenizer_size
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        # llguidance tokenises the text that a grammar forces, which must not be padded or cut.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([_END])
        if tokenizer.token_to_id(_END) != self.end_token:
            raise ValueError(f"the tokenizer's next free id is not {tokenizer_size}")
        self._tokenizer = LLTokenizer(tokenizer.to_str(), eos_token=self.end_token)

    @classmethod
    def of(cls, tokenizer_file: Path, tokenizer_size: int) -> Self | None:
        """Return a compiler, or None if llguidance cannot read the tokenizer."""
        try:
            return cls(tokenizer_file, tokenizer_size)
        except ValueError as error:
            logging.getLogger(__name__).warning("No grammar can be used: %s", error)
            return None

    def is_special(self, token: int) -> bool:
        """Return whether a grammar must name this token by its id, because no text matches it."""
        return self._tokenizer.is_special_token(token)

    def compile(self, grammar: str) -> LLMatcher:
        """Return a matcher at the grammar's start. This can take a second, and releases the GIL."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            # One step and back finds a grammar that matches nothing or cannot be rolled back.
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            first = (mask & -mask).bit_length() - 1
            if 0 <= first < self.end_token and matcher.consume_token(first):
                matcher.rollback(1)
        if matcher.is_error():
            raise GrammarError(one_line(matcher.get_error()))
        return matcher


def limit_passed(error: str) -> str:
    """Name the limit that put a matcher in its error state, for the request's error message."""
    for words, name in _LIMIT_OF_ERROR.items():
        if words in error:
            return f"llguidance's limit {name} of {getattr(_LIMITS, name):,}"
    return f"one of llguidance's limits ({one_line(error)})"


def one_line(error: str) -> str:
    """Return an error's first line or, if it is about a regex, the line that has the cause."""
    cause = re.search(r"regex parse error:.*^error: (.*?)$", error, re.DOTALL | re.MULTILINE)
    return (f"invalid regex: {cause[1]}" if cause else error.strip().partition("\n")[0])[:200]
