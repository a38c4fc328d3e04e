"""Warns of a flag that is given twice, where the parser would keep the last value in silence."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from sdcp.cli.common import err
from sdcp.errors import UserError

_MODELS = ("--target", "--draft")
"""Repeating these flags is an error, since the user expects both models to be used."""


def check_repeats(command: Any, words: Sequence[str]) -> None:
    while words and (subcommand := getattr(command, "commands", {}).get(words[0])):
        command, words = subcommand, words[1:]
    given = Counter(word.partition("=")[0] for word in takewhile("--".__ne__, words))
    for option in command.params:
        if option.param_type_name != "option" or option.multiple or option.is_flag:
            continue
        if sum(given[spelling] for spelling in option.opts) > 1:
            flag = max(option.opts, key=len)
            if flag in _MODELS:
                raise UserError(f"{flag} is given more than once, and takes one model here.")
            err.print(f"{flag} is given more than once. The last value is used.")
