"""`sdcp generate`."""

import asyncio
import re
from typing import Annotated, Any

import typer

from sdcp.bench.client import ChatClient, Reply
from sdcp.cli.common import ApiUrl, err, operator_config

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    prompt: str,
    url: ApiUrl = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    speculate: Annotated[bool, typer.Option(help="Off: the target decodes alone.")] = True,
) -> None:
    """Stream the answer to one prompt. The figures go to standard error."""
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if not speculate:
        options["sdcp"] = {"speculate": False}

    def show(text: str) -> None:
        print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)

    async def ask() -> Reply:
        async with ChatClient(url or operator_config().api.url) as client:
            return await client.ask(prompt, options, show)

    reply = asyncio.run(ask())
    print(flush=True)
    figures = [f"{reply.tokens} tokens", f"first after {reply.first_token_s:.2f} s"]
    if reply.decoded_tokens:
        figures.append(f"then {reply.decoded_tokens / reply.decode_s:.1f} tokens/s")
    if reply.drafted:
        share = f"{reply.accepted / reply.drafted:.0%}"
        figures.append(f"{reply.accepted} of {reply.drafted} drafts accepted ({share})")
    err.print("\n" + ", ".join(figures), style="dim")
