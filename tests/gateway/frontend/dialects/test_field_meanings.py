"""A field means what it does at OpenAI and in vLLM, or is refused by name."""

import pytest

from tests.gateway.frontend.posting import CHAT, COMPLETIONS, HELLO, post
from tests.gateway.frontend.tool_calls import tool

RESPONSES = "/v1/responses"
BODIES = {CHAT: HELLO, COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a"}}


@pytest.mark.parametrize("route", BODIES)
async def test_a_seed_of_minus_one_is_no_seed(http, backend, route):
    async def sampling(**fields):
        assert (await post(http, route, BODIES[route] | fields))[0] == 200
        return backend.last.contract.sampling

    assert await sampling(seed=-1) == await sampling()
    assert await sampling(seed=-1, temperature=0) == await sampling(temperature=0)
    assert (await sampling(seed=-2)).seed == 2**64 - 2


async def test_no_choice_is_seeded_by_minus_one(http, backend):
    await post(http, CHAT, HELLO | {"seed": -1, "n": 3})
    assert [session.contract.sampling.seed for session in backend.sessions.values()] == [None] * 3


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{}, {"input": []}, {"input": [], "instructions": ""}],
)
async def test_a_response_with_nothing_to_answer_is_the_clients_fault(http, fields, continues):
    status, reply = await post(http, RESPONSES, fields | {"continue_final_message": continues})
    assert (status, reply["error"]["param"]) == (400, "input")


@pytest.mark.parametrize("route", [*BODIES, f"{CHAT}/x/sampling"])
async def test_metadata_has_openais_limits(http, route):
    async def reply_to(metadata):
        return await post(http, route, BODIES.get(route, {}) | {"metadata": metadata})

    largest = {f"{i:64}": "é" * 512 for i in range(16)}
    assert (await reply_to(largest))[0] == (200 if route in BODIES else 404)
    for metadata in (largest | {"a": ""}, {"k" * 65: ""}, {"a": "v" * 513}, {"a": {}}, ["a"]):
        status, reply = await reply_to(metadata)
        assert (status, reply["error"]["param"].split(".")[0]) == (400, "metadata")


def message(**members):
    return {"messages": [{"role": "assistant", "content": "a"} | members]}


def structured(**members):
    return {"structured_outputs": {"json_object": True, "whitespace_pattern": " *"} | members}


@pytest.mark.parametrize(
    ("asks", "asks_nothing", "name"),
    [
        (message(prefix=True), message(prefix=False, id="1"), "prefix"),
        (message(partial=True), message(partial=False), "partial"),
        (message(images=["aGk="]), message(images=[]), "images"),
        (message(tools=[tool()]), message(tools=[]), "tools"),
        ({"function_call": "none", "tools": [tool()]}, {"function_call": "none"}, "function_call"),
        (
            structured(disable_any_whitespace=True),
            structured(disable_any_whitespace=True, whitespace_pattern=None),
            "disable_any_whitespace",
        ),
    ],
)
async def test_what_would_change_the_answer_is_not_ignored(http, asks, asks_nothing, name):
    assert (await post(http, CHAT, HELLO | asks_nothing))[0] == 200
    status, reply = await post(http, CHAT, HELLO | asks)
    assert status == 400
    assert name in reply["error"]["message"]


async def test_tools_are_not_left_out_of_a_count_in_silence(http):
    status, reply = await post(http, "/tokenize", {"prompt": "a", "tools": [tool()]})
    assert (status, reply["error"]["param"]) == (400, "tools")


async def test_a_refusal_beside_content_reaches_the_prompt(http, prompt):
    await post(http, CHAT, HELLO | message(refusal="No."))
    assert "a\nNo." in prompt()
