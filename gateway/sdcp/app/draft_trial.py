"""Compares draft models for `sdcp draft try`, on a temporary local cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sdcp.bench.client import Endpoint
from sdcp.bench.measure import System
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.local import preflight
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.saved_models import SavedModels
from sdcp.cluster.local.supervisor import supervise
from sdcp.cluster.models.download import fetch, using
from sdcp.cluster.models.servers import heads_among
from sdcp.cluster.settings.addresses import free_loopback_address
from sdcp.cluster.settings.config import Config
from sdcp.errors import UserError

Rows = list[dict[str, Any]]
Measure = Callable[[list[System]], Awaitable[Rows]]


def rank_drafters(settings: Config, measure: Measure, say: Callable[[str], None]) -> Rows:
    """Return each draft model's figures, with the greatest speed-up first."""
    if not settings.api.chat_template:
        _check_has_chat_template(settings.local.target)
    (models,) = preflight.prepare(settings := _in_private(settings))
    if len(models.local.drafts) > 1 and (heads := heads_among(models.local, models.checkpoints)):
        raise UserError(f"The head {min(heads)} would draft in every trial. Try it by itself.")
    say("\n".join([*models.notes, "Starting a cluster and loading the models."]))
    with TemporaryDirectory(prefix="sdcp-") as folder:
        (home := Home(Path(folder))).create()
        plan = Plan(home, settings, [models])
        rows = asyncio.run(_on_cluster(home, plan, settings, models.local.drafts, measure))
    return sorted(rows, key=lambda row: -row["speed_up"])


def _check_has_chat_template(name: str) -> None:
    from sdcp.frontend.prompt.vocabulary import Vocabulary  # transformers is slow to import.

    target = fetch(name, weights=False)
    with using(target.name):
        vocabulary = Vocabulary(target.folder, embedded=target.vocab())
    if not vocabulary.chat_template:
        raise UserError(
            f"The prompts are sent as chats, and {target.name} has no chat template. "
            "Pass one with --chat-template."
        )


def _in_private(settings: Config) -> Config:
    """Change the settings so that they share no port or store with a running cluster."""
    address = free_loopback_address()._asdict()
    api = settings.api.model_copy(update=address | {"keys_file": None, "tls": None})
    local = settings.local.model_copy(update={"models": []})
    return settings.model_copy(update={"api": api, "store": Config().store, "local": local})


async def _on_cluster(
    home: Home, plan: Plan, settings: Config, drafts: list[str], measure: Measure
) -> Rows:
    ready, saved = asyncio.Event(), SavedModels.unchanged(settings)
    supervising = supervise(home, plan, saved, lambda left: None if left else ready.set())
    cluster = asyncio.create_task(supervising)
    measuring = asyncio.create_task(_compare(home, plan, ready, drafts, measure))
    await asyncio.wait([cluster, measuring], return_when=asyncio.FIRST_COMPLETED)
    if not measuring.done():
        measuring.cancel()
        await cluster  # This raises if it could not start.
        raise UserError("The cluster was stopped.")
    cluster.cancel()
    await asyncio.wait([cluster])
    return measuring.result()


async def _compare(
    home: Home, plan: Plan, ready: asyncio.Event, drafts: list[str], measure: Measure
) -> Rows:
    await ready.wait()
    async with AdminClient(plan.operator) as admin:
        described = await admin.describe(home.running_state().members)
    digests = [entry["model"] for entry in described["instances"] if entry["role"] == "drafter"]
    api = Endpoint(plan.operator.api.url)
    systems = [System("plain", api, speculate=False)]
    systems += [System(name, api, drafter=own) for name, own in zip(drafts, digests, strict=True)]
    plain, *results = await measure(systems)

    def ratio(result: dict[str, Any], figure: str) -> float:
        return float(round(result[figure] / (plain[figure] or 1), 2))

    return [
        {
            "draft": result["system"],
            "speed_up": ratio(result, "tokens_per_s"),
            "decoding_speed_up": ratio(result, "decode_tokens_per_s"),
            "acceptance": result["acceptance"],
            "tokens_per_pass": result["tokens_per_pass"],
        }
        for result in results
    ]
