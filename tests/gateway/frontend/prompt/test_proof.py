"""A model's format is proved at start-up, whether it is ours, an operator's or its checkpoint's."""

import json

import pytest

from sdcp.app.model_loading import read_texts
from sdcp.cluster.settings.config import ModelOptions
from sdcp.errors import UserError
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp_models.checkpoints.checkpoint import Checkpoint
from tests.gateway.frontend.families import FAMILIES
from tests.gateway.frontend.grammar.walking import allows
from tests.gateway.frontend.posting import CHAT, post
from tests.gateway.frontend.stand_ins import save_tokenizer
from tests.gateway.frontend.tool_calls import OSLO, tool

ASK = {"messages": [{"role": "user", "content": "?"}], "tools": [tool()]}
SAID = f"Let me see.<ask weather>{OSLO}</ask>"
DESCRIPTION = "[calls]\ncall = '<ask $name>$arguments</ask>'\nbetween = ''\n"
RESPONSE_TEMPLATE = {
    "start_anchor": "<start>assistant\n",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<ask (?P<name>\w+)>",
            "close": "</ask>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@pytest.fixture
def family():
    return "unknown"


@pytest.fixture
def source():
    """The operator's description as bytes, or the checkpoint's as a dictionary."""
    return DESCRIPTION.encode()


@pytest.fixture
def load_with(tmp_path):
    def load_with(source):
        save_tokenizer(tmp_path, **FAMILIES["unknown"])
        (tmp_path / "config.json").write_text("{}")
        options, settings = ModelOptions(), tmp_path / "tokenizer_config.json"
        if isinstance(source, bytes):
            (tmp_path / "format.toml").write_bytes(source)
            options = ModelOptions(model_format=tmp_path / "format.toml")
        else:
            members = json.loads(settings.read_text()) | {"response_template": source}
            settings.write_text(json.dumps(members))
        return read_texts(Checkpoint(str(tmp_path), tmp_path), options)[0]

    return load_with


@pytest.fixture
def vocabulary(load_with, source):
    return load_with(source)


AS_SAVED_ON_WINDOWS = DESCRIPTION.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.parametrize(
    "source", [DESCRIPTION.encode(), AS_SAVED_ON_WINDOWS, RESPONSE_TEMPLATE], ids=len
)
async def test_a_description_makes_a_new_family_call_tools(http, say):
    say(SAID)
    (choice,) = (await post(http, CHAT, ASK))[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Let me see.", "tool_calls")
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "weather", "arguments": OSLO}


async def test_an_operators_description_gives_the_grammar_too(http, vocabulary, matcher):
    await post(http, CHAT, ASK | {"tool_choice": "required", "max_tokens": 1})
    assert allows(matcher(), vocabulary.encode(f"<ask weather>{OSLO}</ask>"))
    assert not allows(matcher(), vocabulary.encode("<ask weather>{}</ask>"))


@pytest.mark.parametrize("source", [RESPONSE_TEMPLATE])
async def test_a_checkpoints_description_reads_reasoning_and_refuses_to_enforce(http, say):
    async def message(said, **fields):
        say(said)
        return (await post(http, CHAT, ASK | fields))[1]["choices"][0]["message"]

    thought = await message("<hm>Easy.</hm>4")
    assert (thought["reasoning"], thought["content"]) == ("Easy.", "4")
    assert (await message(SAID, max_tokens=30))["content"] == "Let me see."
    assert "{oops}</ask> more" in (await message("<ask weather>{oops}</ask> more"))["content"]
    status, reply = await post(http, CHAT, ASK | {"tool_choice": "required"})
    assert (status, reply["error"]["param"]) == (400, "tools")


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ("", "neither"),
        ("[calls", "line 1|end of document"),
        ("version = 2\n" + DESCRIPTION, "version"),
        (DESCRIPTION + "betwen = ''", "calls.betwen"),
        (DESCRIPTION.replace("$name", "name"), r"must have \$name"),
        (DESCRIPTION.replace("<ask", "<call"), "leaves this as text"),
        (DESCRIPTION.replace("</ask>", ""), "leaves this as text: '</ask>"),
        (DESCRIPTION + "arguments = { key = '$key=', between = ',' }", "leaves this as text"),
    ],
)
def test_a_wrong_description_stops_the_start_and_says_why(load_with, description, words):
    with pytest.raises(UserError, match=f"format.toml as the model's format.*({words})"):
        load_with(description.encode())


@pytest.mark.parametrize(
    ("family", "right", "wrong"),
    [
        ("hermes", "</tool_call>", "</tool_call><done>"),
        ("hermes", "f.arguments | tojson", "f.arguments"),
        ("deepseek-v4", "(v is string) | tojson", "'true'"),
    ],
    ids=["markup is left over", "the arguments are no JSON", "a number becomes a string"],
)
def test_a_template_that_does_not_parse_back_refuses_tools(tokenizer_folder, family, right, wrong):
    folder, template = tokenizer_folder(family), FAMILIES[family]["template"]
    assert Vocabulary(folder, template).chat_template.proved.fault is None
    assert Vocabulary(folder, template.replace(right, wrong)).chat_template.proved.fault
