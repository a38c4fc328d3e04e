"""Each family's replies parse back, however they are cut, and its grammar allows what it writes."""

import json
import sys
from dataclasses import replace
from random import Random

import jsonschema
import pytest

from sdcp.frontend.grammar.building import Grammar
from sdcp.frontend.model_formats.description import families
from sdcp.frontend.model_formats.parser import ReplyFormat, ReplyParser
from sdcp.frontend.request.conversation import AllowedCalls, Call, Function, Turn
from sdcp.frontend.request.schemas import Resolver, parameter_types
from tests.gateway.frontend.grammar.walking import allows, random_walk
from tests.gateway.frontend.model_formats.replies import (
    chunks,
    parsed,
    random_reply,
    with_types,
    written,
)
from tests.gateway.frontend.posting import CHAT, post, spy
from tests.gateway.frontend.todays_families import TODAYS_FAMILIES
from tests.gateway.frontend.tool_calls import tool

OLDER = ["smollm2", "smollm3", "hermes", "qwen3", "llama3", "mistral", "mistral-args"]
every_family = pytest.mark.parametrize("family", [*OLDER, *TODAYS_FAMILIES])
ASK = {"messages": [{"role": "user", "content": "?"}]}
WRITE = Function(name="write", parameters={"properties": {"text": {"type": "string"}}})


def writing(template, text):
    call = Call("call00000", "write", {"text": text})
    return written(template, [WRITE], Turn("assistant", "", calls=[call]))


@every_family
def test_random_replies_parse_back_in_any_chunks(vocabulary, family):
    template, rng = vocabulary.chat_template, Random(family)
    form = template.format
    for _ in range(60):
        tools, turn = random_reply(rng, 1 if form.calls.between is None else 3)
        if turn.calls and (form.calls.whole_reply or family == "gpt-oss"):
            turn.content = ""  # These formats have no text beside calls.
        text, reply = written(template, tools, turn)
        reasoning, said, calls = whole = parsed(reply, [text])
        assert parsed(reply, chunks(rng, text)) == whole, text
        is_kept = form.reasoning and family in TODAYS_FAMILIES  # The older templates drop it.
        assert reasoning == ((is_kept and turn.reasoning) or "")
        assert said == turn.content or (family == "glm-4.6" and said == "\n" + turn.content), text
        assert with_types(calls) == with_types((c.name, c.arguments) for c in turn.calls), text


@every_family
def test_a_call_that_is_cut_anywhere_leaves_no_markup_and_a_start_of_its_arguments(vocabulary):
    text, reply = writing(vocabulary.chat_template, 'a "b"\nc')
    ((_, whole),) = parsed(reply, [text])[2]
    for end in range(len(text)):
        for must_call in (True, None):
            own = reply.model_copy(update={"must_call": must_call})
            reasoning, said, calls = parsed(own, text[:end], is_cut=True)
            if must_call or not reply.format.calls.whole_reply:
                assert len((said + reasoning).strip()) <= (2 if reasoning or not must_call else 0)
            assert all(name == "write" and whole.startswith(start) for name, start in calls)


@every_family
def test_the_name_comes_first_and_the_arguments_as_they_are_written(vocabulary):
    text, reply = writing(vocabulary.chat_template, "".join(f"line {n}\n" for n in range(100)))
    parser = ReplyParser(reply, b"")
    parser.push(text[: text.index("line 0")])
    assert parser.pieces.take()[0].call.name == "write"
    parser.push(text[text.index("line 0") : text.index("line 99")])
    assert "line 98" in parser.pieces.take()[0].text


@every_family
def test_the_work_of_parsing_is_linear_in_the_length_of_a_call(vocabulary):
    def work(size):
        """Count the Python calls, and the characters that are held between tokens."""
        text, reply = writing(vocabulary.chat_template, '<a href="b">\\ {c}\n' * (size // 18))
        parser, count = ReplyParser(reply, b""), 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            for at in range(0, len(text), 40):
                parser.push(text[at : at + 40])
                count += len(parser._scanner._text) + len(parser.pieces.take())
        finally:
            sys.setprofile(None)
        return count

    assert work(20_000) < 10.5 * work(2_000)


RICH = {
    "type": "object",
    "properties": {
        "unit": {"anyOf": [{"enum": ["none", "C"]}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}/$"},
        "note": {"type": "string", "maxLength": 3},
        "n": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/Spot"}, "minItems": 1, "maxItems": 2},
        "on": {"type": "boolean"},
        "$id": {"anyOf": [{"enum": ["1", "x"]}, {"type": "integer", "minimum": 10, "maximum": 11}]},
        "again": {"type": "array", "items": {"$ref": "#/properties/on"}, "maxItems": 1},
    },
    "required": ["code", "spots"],
    "additionalProperties": False,
    "$defs": {
        "Spot": {
            "type": "object",
            "properties": {"x": {"enum": [1, "1"]}},
            "required": ["x"],
            "additionalProperties": False,
        }
    },
}
STRICT = [tool("f", RICH, strict=True), tool("f2", {}, strict=True)]


@every_family
async def test_whatever_the_grammar_allows_is_read_as_valid_calls(
    http, backend, vocabulary, matcher
):
    body = ASK | {"tools": STRICT, "tool_choice": "required", "reasoning_effort": "none"}
    assert (await post(http, CHAT, body | {"max_tokens": 1}))[0] == 200
    rng, seen, start = Random(0), set(), matcher()
    for _ in range(12):
        backend.script = random_walk(start.deep_copy(), vocabulary, rng) + vocabulary.stop_tokens
        (choice,) = (await post(http, CHAT, body))[1]["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
        for function in (call["function"] for call in choice["message"]["tool_calls"]):
            seen.add(function["name"])
            schema = RICH if function["name"] == "f" else {"const": {}}
            jsonschema.validate(json.loads(function["arguments"]), schema)
    assert seen == {"f", "f2"}


@pytest.mark.parametrize("family", TODAYS_FAMILIES)
async def test_a_strict_tool_allows_what_the_family_writes_and_no_wrong_argument(
    http, vocabulary, matcher, family
):
    template, form = vocabulary.chat_template, vocabulary.chat_template.format
    switches = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
    assert (await post(http, CHAT, ASK | switches | {"tools": STRICT, "max_tokens": 1}))[0] == 200
    good = {"code": "12/", "n": -(2**62), "spots": [{"x": "1"}]}
    cases = [(None, True), (good, True), (good | {"code": "1"}, False), ({"code": "12/"}, False)]
    for arguments, is_allowed in cases:
        calls = [Call("call00000", "f", arguments)] if arguments else []
        turn = Turn("assistant", "" if calls else "So <b>.", calls=calls, reasoning="Hm <i>.")
        text, _ = written(template, [Function(name="f", parameters=RICH)], turn)
        if calls and family in ("gpt-oss", "llama4", "llama4-pythonic"):
            # The grammar has the model's own spelling, which is not that of these templates.
            before = written(template, [], replace(turn, calls=[]))[0].partition("<|channel|>final")
            text = before[0] + form.calls.write([{"name": "f", "arguments": arguments}])
        if form.reasoning and family not in (
            "gpt-oss",
            "glm-4.6",
            "kimi-k2",
            "gemma4",
            "ministral",
        ):
            text = text.removeprefix(form.reasoning.open[0])  # The prompt has opened it.
        assert allows(matcher(), vocabulary.encode(text)) == is_allowed, text


@pytest.mark.parametrize(
    ("family", "said"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Easy sum.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>4",
        ),
        ("ministral", "[THINK]Easy sum.[/THINK]4"),
        ("gemma4", "<|channel>thought\nEasy sum.\n<channel|>4"),
    ],
)
async def test_the_answer_after_reasoning_is_the_content(http, say, said):
    say(said)
    _, reply = await post(http, CHAT, ASK | {"reasoning_effort": "high"})
    message = reply["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == ("4", "Easy sum.")


@pytest.mark.parametrize("family", ["gpt-oss"])
async def test_a_preamble_and_a_call_as_the_gpt_oss_model_writes_them(http, say):
    say(
        "<|channel|>commentary<|message|>I will go to it.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.to_json <|constrain|>json<|message|>{"a": 1}'
    )
    message = (await post(http, CHAT, ASK | {"tools": [tool("to_json")]}))[1]["choices"][0][
        "message"
    ]
    assert message["content"] == "I will go to it."
    assert message["tool_calls"][0]["function"] == {"name": "to_json", "arguments": '{"a": 1}'}


@pytest.mark.parametrize(
    ("family", "effort", "ending", "has_effort"),
    [
        ("qwen3", "low", "assistant\n", False),
        ("qwen3", "none", "</think>\n\n", False),
        ("glm-5", "none", "<think></think>", False),
        ("glm-5", "low", ":<think>", True),
        ("deepseek-v4", "high", ":<think>", True),
        ("deepseek-v4", None, ":</think>", False),
        ("kimi-k3", "none", "response<|sep|>", False),
        # These templates have no switch, so the prompt closes the reasoning.
        ("deepseek-r1", "none", "<think>\n\n</think>\n\n", False),
        ("gpt-oss", "none", "<|message|><|end|><|start|>assistant", True),
    ],
)
async def test_an_effort_turns_reasoning_on_or_off(http, prompt, effort, ending, has_effort):
    status, _ = await post(http, CHAT, ASK | {"reasoning_effort": effort, "max_tokens": 1})
    assert (status, prompt()[-len(ending) :]) == (200, ending)
    assert (f"Effort: {effort}" in prompt()) == has_effort


@pytest.mark.parametrize("family", ["qwen3-coder"])
@pytest.mark.parametrize(
    ("schema", "bare", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "\n x\n", "\n x\n"),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "array"]}, "[x] done" * 40, "[x] done" * 40),
        ({"$ref": "#/$defs/Flag"}, "False", False),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "object"}, "{'k': (None, 'it\\'s',),}", {"k": [None, "it's"]}),
        ({"type": "integer"}, "five", "five"),
        ({}, "1.5", 1.5),
        ({}, "1,2", "1,2"),
        ({}, "NaN", "NaN"),
    ],
    ids=lambda own: str(own)[:20],
)
async def test_a_bare_value_gets_its_type_from_the_schema(http, say, schema, bare, expected):
    say(
        f"<tool_call>\n<function=f>\n<parameter=p>\n{bare}\n</parameter>\n</function>\n</tool_call>"
    )
    parameters = {"properties": {"p": schema}, "$defs": {"Flag": {"type": "boolean"}}}
    _, reply = await post(http, CHAT, ASK | {"tools": [tool("f", parameters)]})
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert with_types([("f", call["function"]["arguments"])]) == with_types(
        [("f", {"p": expected})]
    )


A, N = "<parameter=a>\nx\n", "<parameter=n>\n3\n"
END = "</function>\n</tool_call>"


@pytest.mark.parametrize("family", ["qwen3-coder"])
@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (f"{A}{N}</parameter>\n{END}", {"a": "x", "n": 3}),
        (f"{A}</parameter>\n{N}{END}", {"a": "x", "n": 3}),
        (f"{A}</parameter>\n</tool_call>", {"a": "x"}),
        (f"{A}<parameter=z>\n</parameter>\n{END}", {"a": "x\n<parameter=z>"}),
        (f"<parameter=zip>\n12345\n</parameter>\n{END}", {"zip": "12345"}),
    ],
)
async def test_a_closing_line_may_be_missing(http, say, inside, expected):
    say(f"<tool_call>\n<function=f>\n{inside}\n" * 2)
    types = {"a": {"type": "string"}, "n": {"type": "integer"}}
    parameters = {"properties": types, "additionalProperties": {"type": "string"}}
    message = (await post(http, CHAT, ASK | {"tools": [tool("f", parameters)]}))[1]["choices"][0][
        "message"
    ]
    assert [json.loads(own["function"]["arguments"]) for own in message["tool_calls"]] == [
        expected
    ] * 2
    assert message["content"] is None


@pytest.mark.parametrize("family", ["qwen3-coder", "gemma4", "llama4-pythonic"])
async def test_a_schema_may_refer_to_itself_and_leave_keys_open(http, vocabulary, matcher):
    members = {"kids": {"type": "array", "items": {"$ref": "#"}}, "h": {"type": "object"}}
    tree = {"type": "object", "properties": members, "additionalProperties": False}
    await post(
        http,
        CHAT,
        ASK | {"tools": [tool("f", tree, strict=True)], "tool_choice": "required", "max_tokens": 1},
    )
    for kid, is_allowed in (({"kids": [], "h": {"Content-Type": "a"}}, True), ([], False)):
        call = vocabulary.chat_template.format.calls.write(
            [{"name": "f", "arguments": {"kids": [kid]}}]
        )
        assert allows(matcher(), vocabulary.encode(call)) == is_allowed


def test_references_that_multiply_are_followed_only_so_far(monkeypatch):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}
    properties = {f"p{n}": {"$ref": "#/$defs/loop"} for n in range(500)}
    schema = {"$defs": {"loop": loop}, "properties": properties, "anyOf": [{}] * 250}
    visits = spy(monkeypatch, Resolver, "referred_to", lambda *_: None)
    assert parameter_types(schema) == {}
    assert 0 < len(visits) < 10_000


@pytest.mark.parametrize("family", ["gpt-oss"])
async def test_a_model_with_channels_that_reasons_anyway_leaks_no_markup(http, say):
    say("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4")
    _, reply = await post(http, CHAT, ASK | {"reasoning_effort": "none"})
    assert reply["choices"][0]["message"]["content"] == "4"


def test_a_tool_that_is_not_strict_is_left_free_if_its_grammar_would_be_too_long():
    lists = {
        f"p{n}": {"maxItems": n, "type": "array", "items": {"$ref": "#/$defs/a"}} for n in range(99)
    }
    function = Function(
        name="f", parameters={"$defs": {"a": {"const": "a" * 5000}}, "properties": lists}
    )
    reply, allowed = (
        ReplyFormat(format=families()["qwen3-coder"]),
        AllowedCalls([function], True, False, True),
    )
    assert len(Grammar(["tools"], reply, {}, None, allowed).text) < 5000
