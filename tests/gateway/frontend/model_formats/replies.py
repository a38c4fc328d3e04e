"""Seeded replies with reasoning and calls, and ways to write and to read one."""

import json
from itertools import groupby

from sdcp.frontend.model_formats.parser import ReplyParser
from sdcp.frontend.request.conversation import Call, Conversation, Function, Thinking, Turn

WORDS = ["a", "é🙂", " ", "\n", "\t", '"', "'", "\\", "<", ">", "</", "{", "}", "[", "]", ",", ":"]
WORDS += ["(", ")", "=", "42", "true", "None", "<b>", "\\n", "def f():\n    ", "$name"]
KINDS = ["string", "string", "integer", "number", "boolean", "null", "array", "object"]


def text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.choice([0, 1, 1, 3, 10, 100])))


def value(rng, kind, words, depth=0):
    def inner():
        return value(rng, rng.choice(KINDS[: 6 if depth > 1 else 8]), words, depth + 1)

    match kind:
        case "string":
            return text(rng, words)
        case "integer":
            return rng.choice([0, -7, 2**63, rng.randrange(1000)])
        case "number":
            return rng.choice([0.5, -1e-7, 3.0, 12])
        case "boolean":
            return rng.random() < 0.5
        case "array":
            return [inner() for _ in range(rng.randrange(3))]
        case "object":
            return {f"k{n}": inner() for n in range(rng.randrange(3))}
    return None


def random_reply(rng, most_calls, words=WORDS):
    """Return some tools, and an assistant's turn that may call them."""
    tools, calls = [], []
    for index in range(max(1, count := rng.randint(0, most_calls))):
        kinds = {
            key: rng.choice(KINDS) for key in rng.sample(["a", "ab", "b_c", "Z9"], rng.randrange(5))
        }
        properties = {key: {"type": kind, "description": key} for key, kind in kinds.items()}
        name = rng.choice(["get", "get_json", "files.read-all"]) + "x" * index
        tools.append(Function(name=name, parameters={"type": "object", "properties": properties}))
        arguments = {key: value(rng, kind, words) for key, kind in kinds.items()}
        calls.append(Call(f"call{index:05}", name, arguments))
    said = "" if count and rng.random() < 0.5 else f"So{text(rng, words)}."
    reasoning = f"Hm{text(rng, words)}." if rng.random() < 0.7 else None
    return tools, Turn("assistant", said, calls=calls[:count], reasoning=reasoning)


def written(template, tools, turn):
    """Return a turn as the template writes it, and the format of a reply to the same question."""
    question, thinking = Turn("user", "?"), Thinking("on if it can")
    _, reply = template.render(Conversation([question], tools, thinking=thinking))
    prompt, _ = template.render(Conversation([question, turn], tools, add_generation_prompt=False))
    own = prompt.rpartition("<start>assistant")[2][1:].removesuffix("<end>")
    return own, reply.model_copy(update={"starts_in": None})


def chunks(rng, whole):
    at = 0
    while at < len(whole):
        yield whole[at : (at := at + rng.choice([1, 1, 2, 3, 7, 50]))]


def parsed(reply, pieces_of_text, is_cut=False):
    """Return the reasoning, the text, and each call's name and arguments as text."""
    parser, pieces = ReplyParser(reply, b""), []
    for piece in pieces_of_text:
        parser.push(piece)
        pieces += parser.pieces.take()
    parser.end(is_cut)
    pieces += parser.pieces.take()
    reasoning, said = (
        "".join(p.text for p in pieces if p.kind == k) for k in ("reasoning", "text")
    )
    runs = groupby(pieces, lambda piece: piece.call)
    return reasoning, said, [(c.name, "".join(p.text for p in run)) for c, run in runs if c]


def with_types(calls):
    """Spell calls so that 1, 1.0, True and "1" all differ."""
    return [
        (name, json.dumps(json.loads(own) if isinstance(own, str) else own, sort_keys=True))
        for name, own in calls
    ]
