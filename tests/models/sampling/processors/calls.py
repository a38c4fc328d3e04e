"""The prompt, text and model calls that the tests of logits processors share."""

from tests.models.client import verify
from tests.tiny_models import EOS

PROMPT = list(range(30, 50))
DIGITS = "start: /[0-9]+/"


def ids(text):
    """The tiny tokenizer numbers the printable characters from "!" on."""
    return [ord(character) - ord("!") for character in text]


def text_of(tokens):
    return "".join(chr(token + ord("!")) for token in tokens)


def decode(client, count, **fields):
    """Plain decoding, which sends the whole text each time and ends at EOS."""
    output = []
    while len(output) < count and EOS not in output:
        output.append(client.call(verify("plain", [], PROMPT + output, **fields))["token"])
    return output


def accept(client, draft, output=(), **fields):
    """A round in which every drafted token stands unless the processors forbid it."""
    m = len(draft)
    draws = {"accept_draws": [0] * m, "token_draws": [0.5] * (m + 1), "q_lengths": [1] * m}
    call = verify("s", [], [*PROMPT, *output], draft, rule=2, **draws | fields)
    return client.call(call, q_ids=draft, q_probs=[1] * m)
