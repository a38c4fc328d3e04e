"""Streams an answer to the terminal, for `sdcp generate` and `sdcp chat`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.text import Text

from sdcp.bench.client import ChatClient, Endpoint, Message, Reply, text_of
from sdcp.cli.common import err, out

MaxTokens = Annotated[int, typer.Option(min=1)]
Temperature = Annotated[float, typer.Option(min=0, help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same text.")]
Speculate = Annotated[bool, typer.Option(help="Off: the target decodes alone.")]
ShowRounds = Annotated[
    bool, typer.Option("--show-rounds", help="Colour each token by how it came about.")
]

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The styles of the tokens' origins differ in more than colour.
_STYLES = {
    "accepted": "green",
    "corrected": "red underline",
    "added": "cyan bold",
    "self_decoded": "yellow italic",
}


@dataclass(frozen=True, slots=True)
class Terminal:
    server: Endpoint
    model: str | None
    max_tokens: int
    temperature: float
    seed: int | None
    speculate: bool
    show_rounds: bool

    async def show_answer(self, messages: list[Message]) -> Reply:
        async with ChatClient(self.server, self.model) as client:
            try:
                return await client.ask(messages, self._options(), _show_choice)
            finally:
                print(flush=True)

    def show_figures(self, reply: Reply) -> None:
        figures = [f"{reply.tokens} tokens", f"first after {reply.first_token_s:.2f} s"]
        if reply.decoded_tokens:
            figures.append(f"then {reply.decoded_tokens / reply.decode_s:.1f} tokens/s")
        if reply.drafted:
            share = f"{reply.accepted / reply.drafted:.0%}"
            figures.append(f"{reply.accepted} of {reply.drafted} drafts accepted ({share})")
        err.print()
        if self.show_rounds:
            names = (Text(name.replace("_", "-"), style) for name, style in _STYLES.items())
            err.print(Text("  ").join(names))
        err.print(", ".join(figures), style="dim")

    def _options(self) -> dict[str, Any]:
        """Return only the fields that were asked for, so any OpenAI-compatible server will do."""
        ours = {} if self.speculate else {"speculate": False}
        ours |= {"origins": True} if self.show_rounds else {}
        optional = {"seed": self.seed, "sdcp": ours or None}
        options = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        return options | {name: value for name, value in optional.items() if value is not None}


def _show_choice(choice: dict[str, Any]) -> None:
    for span in choice.get("origins") or [{"text": text_of(choice), "origin": ""}]:
        text = _CONTROL_CHARACTERS.sub("", span["text"])
        if out.is_terminal and (style := _STYLES.get(span["origin"])):
            text = out.get_style(style).render(text)
        print(text, end="", flush=True)
