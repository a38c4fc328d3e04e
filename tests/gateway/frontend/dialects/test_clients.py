"""Agent frameworks finish a tool loop, changed in nothing but their base URL."""

import functools

import agents
import anthropic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

pytestmark = pytest.mark.parametrize("family", ["smollm2"])


class Forecast(BaseModel):
    sky: str


def capital(country: str) -> str:
    """Get a country's capital."""
    return {"Peru": "Lima"}[country]


def weather(city: str) -> str:
    """Get the weather in a city."""
    return {"Lima": "Cloudy"}[city]


@pytest.fixture(autouse=True)
def model(backend, vocabulary, say, monkeypatch):
    """It takes each step only if the last one's result is in its prompt."""
    create = backend.create

    def reply_to(request):
        prompt = vocabulary.backend.decode(request.prompt)
        if "weather returned: Cloudy" in prompt:
            say('{"sky": "Cloudy"}')
        elif "capital returned: Lima" in prompt:
            say('<tool_call>[{"name": "weather", "arguments": {"city": "Lima"}}]</tool_call>')
        else:
            say('<tool_call>[{"name": "capital", "arguments": {"country": "Peru"}}]</tool_call>')
        return create(request)

    monkeypatch.setattr(backend, "create", reply_to)


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk(client, backend, api):
    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    tools = list(map(agents.function_tool, (capital, weather)))
    agent = agents.Agent("Forecaster", model=api("tiny", client), tools=tools, output_type=Forecast)
    whole = await agents.Runner.run(agent, "How is the weather in Peru's capital?")
    streamed = agents.Runner.run_streamed(agent, "And now?")
    assert [event async for event in streamed.stream_events()]
    assert whole.final_output == streamed.final_output == Forecast(sky="Cloudy")
    assert len(backend.sessions) == 6


@pytest.fixture
async def claude(http):
    options = {"base_url": str(http.make_url("")), "api_key": "unused", "max_retries": 0}
    async with anthropic.AsyncAnthropic(**options) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_tool_runner(claude, backend, stream):
    def as_tool(function):
        @functools.wraps(function)
        async def call(**arguments):
            return function(**arguments)

        return anthropic.beta_async_tool(call)

    last = await claude.beta.messages.tool_runner(
        model="tiny",
        max_tokens=200,
        messages=[{"role": "user", "content": "How is the weather in Peru's capital?"}],
        tools=[as_tool(capital), as_tool(weather)],
        stream=stream,
    ).until_done()
    assert (last.content[0].text, len(backend.sessions)) == ('{"sky": "Cloudy"}', 3)


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
async def test_pydantic_ai(client, claude, backend, api):
    async def read(_, events):
        async for _ in events:
            pass

    provider = OpenAIProvider(openai_client=client)
    if api is AnthropicModel:
        provider = AnthropicProvider(anthropic_client=claude)
    agent = pydantic_ai.Agent(api("tiny", provider=provider), tools=[capital, weather])
    for handler in (None, read):
        result = await agent.run("The weather in Peru's capital?", event_stream_handler=handler)
        assert result.output == '{"sky": "Cloudy"}'
    assert len(backend.sessions) == 6


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
async def test_langchain(client, use_responses_api, streaming):
    tools = {function.__name__: tool(function) for function in (capital, weather)}
    options = {"use_responses_api": use_responses_api, "streaming": streaming}
    chat = ChatOpenAI(model="tiny", base_url=str(client.base_url), api_key="unused", **options)
    messages = [HumanMessage("How is the weather in Peru's capital?")]
    for _ in range(3):
        messages.append(reply := await chat.bind_tools(list(tools.values())).ainvoke(messages))
        messages += [tools[call["name"]].invoke(call) for call in reply.tool_calls]
    assert (len(messages), messages[-1].text) == (6, '{"sky": "Cloudy"}')
