"""The manual's links, its list of commands and settings, and its defaults and limits."""

import re
from pathlib import Path
from typing import get_args

import pytest

from sdcp.adapters.server import asgi, envoy
from sdcp.cli.main import COMMANDS
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.layers import setting_places
from sdcp.frontend.dialects.responses.routes import MAX_REFERRED_RESPONSES
from sdcp.frontend.grammar import building, checking
from sdcp.frontend.request import constraints, conversation, json_body, sampling
from sdcp.protocol.extensions import resources
from sdcp.protocol.rules.session import MAX_POLICIES
from sdcp.protocol.wire import limits, messages
from sdcp.roles.verifier.speculative_rounds import MAX_WAITING_PROPOSALS
from sdcp.runtime.tuning import Limits, Timing
from sdcp_models.sampling.grammar.parser import MAX_MASK_S

ROOT = Path(__file__).parents[1]
INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def max_length(annotated):
    return get_args(annotated)[1].metadata[0].max_length


API_LIMITS = {
    "A body": [json_body.MAX_BODY_BYTES],
    "Keys, strings, arrays and objects in a body": [json_body.MAX_ITEMS],
    "Keys in one object": [json_body.MAX_KEYS],
    "Digits in a number": [json_body.MAX_DIGITS],
    "`messages`": [conversation.MAX_MESSAGES],
    "`tools`": [conversation.MAX_TOOLS],
    "Characters in a schema, regex, grammar or list of choices": [
        constraints.MAX_SCHEMA_CHARACTERS
    ],
    "Characters in a request's whole grammar, with its tools": [messages.MAX_GRAMMAR_CHARACTERS],
    "Rules in GBNF": [building.MAX_GBNF_RULES],
    "Nesting of a schema or of a call's arguments": [constraints.MAX_SCHEMA_DEPTH],
    "CPU seconds to compile a grammar": [checking.MAX_COMPILE_S],
    "CPU seconds to follow it for one token": [MAX_MASK_S],
    "`logit_bias` and the model's suppressed tokens": [messages.MAX_BIASES],
    "`stop_token_ids`": [sampling.MAX_STOP_TOKENS],
    "`stop`": [sampling.MAX_STOP_STRINGS, sampling.MAX_STOP_LENGTH],
    "Alternatives in `logprobs`": [messages.MAX_ALTERNATIVES],
    "A stored response's conversation": [resources.MAX_ATTACHMENT_BYTES],
    "Responses whose items one request refers to": [MAX_REFERRED_RESPONSES],
}
GATEWAY_LIMITS = {
    "A message": [limits.MAX_MESSAGE_BYTES],
    "A cache object, a page or a response": [limits.MAX_OBJECT_BYTES],
    "A log's opening record": [limits.MAX_RECORD_BYTES],
    "A memo": [max_length(resources.Memo)],
    "CBOR nesting": [limits.MAX_DEPTH],
    "CBOR items, in a message without a prompt": [limits.MAX_ITEMS],
    "Characters in a URI": [max_length(messages.Uri)],
    "Tokens in a proposal": [messages.M_LIMIT],
    "Tokens in a prompt by reference": [limits.MAX_TOKENS],
    "A contract's `stop`, `drafters` and `fallback`": [*limits.MAX_CONTRACT_ENTRIES.values()],
    "Streams on a connection": [envoy.MAX_STREAMS_PER_CONNECTION],
    "One caller's requests in progress": [asgi.MAX_REQUESTS_A_CALLER],
    "One caller's bodies that are arriving": [asgi.MAX_ARRIVING_BYTES_A_CALLER],
    "Proposals that wait for one session": [MAX_WAITING_PROPOSALS],
    "Policy changes in one session": [MAX_POLICIES],
}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    if page.parent == INDEX.parent and page != INDEX:
        assert f"({page.name})" in INDEX.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\(([^:)#]*)(?:#(.+?))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_command_and_setting_is_described():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`sdcp {name}" not in page] == []
    assert [p for p in setting_places(Config) if not re.search(rf"\b{p[-1]}\b", page)] == []


def second_column(page, heading):
    """The first two cells of each row of the table under a heading."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").partition(f"# {heading}\n")[2]
    table = re.search(r"^\|---.*\n((?:\|.*\n)+)", text, re.M)[1]
    return dict(re.findall(r"^\| (.+?) \| (.+?) \|", table, re.M))


def numbers(text):
    units = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}
    found = re.findall(r"(\d[\d.]*)(?: (KiB|MiB))?", text.replace(",", ""))
    return [float(number) * units[unit] for number, unit in found]


@pytest.mark.parametrize(("table", "settings"), [("timing", Timing()), ("limits", Limits())])
def test_the_defaults_are_those_of_the_code(table, settings):
    documented = second_column("configuration.md", f"`[{table}]`")
    defaults = {f"`{name}`": value for name, value in settings.model_dump().items()}
    assert documented.keys() == defaults.keys()
    for name, value in defaults.items():
        if isinstance(value, bool | str):
            assert documented[name].strip("`") == str(value).lower()
        elif value is not None:
            assert numbers(documented[name]) == [value], name


def test_the_limits_are_those_of_the_code():
    for documented, actual in (
        (second_column("api.md", "Limits"), API_LIMITS),
        (second_column("security.md", "Limits between gateways"), GATEWAY_LIMITS),
    ):
        assert {what: numbers(documented[what]) for what in actual} == actual
