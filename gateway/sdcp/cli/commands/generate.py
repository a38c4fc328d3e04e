import asyncio

from sdcp.bench.client import user_turn
from sdcp.cli.common import ApiUrl, ModelName
from sdcp.cli.running_cluster import endpoint
from sdcp.cli.terminal import MaxTokens, Seed, ShowRounds, Speculate, Temperature, Terminal


def generate(
    prompt: str,
    url: ApiUrl = None,
    model: ModelName = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0,
    seed: Seed = None,
    speculate: Speculate = True,
    show_rounds: ShowRounds = False,
) -> None:
    """Stream the answer to one prompt. The figures go to standard error."""
    terminal = Terminal(endpoint(url), model, max_tokens, temperature, seed, speculate, show_rounds)
    terminal.show_figures(asyncio.run(terminal.show_answer([user_turn(prompt)])))
