"""Runs a workload on several systems in turn, so that a noisy moment is shared between them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import count, islice
from statistics import median
from typing import Any

from sdcp.bench.client import ChatClient, Endpoint, Reply, user_turn
from sdcp.bench.prompts import Prompt

# What a server does after its answers must not slow the next. So there is a pause for each stream,
# or for a share of the time that the answers took if that is longer.
_PAUSE_S, _PAUSE_SHARE = 0.3, 0.2


@dataclass(frozen=True, slots=True)
class System:
    name: str
    endpoint: Endpoint
    model: str | None = None
    speculate: bool = True
    text_only: bool = False
    """Whether the system is sent only a prompt's messages, without fields such as a prediction."""
    drafter: str | None = None
    """The digest of the only draft model that this system may use."""


@dataclass(frozen=True, slots=True)
class Workload:
    prompts: Sequence[Prompt]
    streams: Sequence[int]
    max_tokens: int
    temperature: float
    runs: int

    def groups(self, streams: int) -> list[list[tuple[int, Prompt]]]:
        """Split the prompts into groups that start together, repeating some to fill the last.

        Each prompt is paired with the number of times that it has come before.
        """
        supply = ((repeat, prompt) for repeat in count() for prompt in self.prompts)
        return [list(islice(supply, streams)) for _ in range(0, len(self.prompts), streams)]

    @property
    def requests(self) -> int:
        return self.runs * sum(streams * len(self.groups(streams)) for streams in self.streams)

    def options(self, system: System) -> dict[str, Any]:
        options = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        if system.drafter:
            return options | {"sdcp": {"drafter": system.drafter}}
        return options if system.speculate else options | {"sdcp": {"speculate": False}}


@dataclass(slots=True)
class _Run:
    replies: list[Reply] = field(default_factory=list)
    seconds: float = 0
    # Prompts repeat from run to run, and from system to system, which a cache would flatter.
    salt: str = field(default_factory=secrets.token_hex)

    def figures(self) -> dict[str, float | None]:
        def total(name: str) -> float:
            return float(sum(getattr(reply, name) for reply in self.replies))

        return {
            "tokens": total("tokens"),
            "first_token_s": median(reply.first_token_s for reply in self.replies),
            "prefill_tokens_per_s": total("prefilled_tokens") / total("first_token_s"),
            "decode_tokens_per_s": total("decoded_tokens") / (total("decode_s") or 1),
            "tokens_per_s": total("tokens") / self.seconds,
            "acceptance": total("accepted") / (total("drafted") or 1),
            "tokens_per_pass": total("tokens") / total("passes") if total("passes") else None,
        }


async def measure(
    systems: Sequence[System], workload: Workload, on_reply: Callable[[], None]
) -> list[dict[str, Any]]:
    """Return a row for each number of streams and system, with the medians over the runs."""

    async def ask(
        client: ChatClient, system: System, run: _Run, repeat: int, prompt: Prompt
    ) -> Reply:
        salt = f"{run.salt}-{repeat}"
        options = workload.options(system) | ({"cache_salt": salt} if salted[client] else {})
        options |= {} if system.text_only else prompt.fields
        reply = await client.ask(prompt.messages, options)
        on_reply()
        return reply

    rows, took_s = [], 0.0
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(ChatClient(s.endpoint, s.model)) for s in systems
        ]
        salted = {client: await client.takes_salt() for client in clients}
        for client, system in zip(clients, systems, strict=True):
            warm_up = workload.options(system) | {"max_tokens": 16}
            await client.ask([user_turn("Count to ten.")], warm_up)
        for streams in workload.streams:
            runs = [[_Run() for _ in range(workload.runs)] for _ in systems]
            turns = list(zip(clients, systems, runs, strict=True))
            for number in range(workload.runs):
                for group in workload.groups(streams):
                    turns.reverse()  # A drifting machine then favours no system.
                    for client, system, own in turns:
                        await asyncio.sleep(max(_PAUSE_S * streams, _PAUSE_SHARE * took_s))
                        run, started = own[number], time.perf_counter()
                        run.replies += await asyncio.gather(
                            *(ask(client, system, run, *entry) for entry in group)
                        )
                        took_s = time.perf_counter() - started
                        run.seconds += took_s
            rows += [_row(s, streams, own) for s, own in zip(systems, runs, strict=True)]
    return rows


def _row(system: System, streams: int, runs: Sequence[_Run]) -> dict[str, Any]:
    figures = [run.figures() for run in runs]
    medians = {name: _median([run[name] for run in figures]) for name in figures[0]}
    return {"system": system.name, "streams": streams, **medians, "runs": figures}


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(median(known), 3) if known else None
