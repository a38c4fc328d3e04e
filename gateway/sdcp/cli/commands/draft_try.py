"""`sdcp draft try`."""

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from rich.progress import Progress

from sdcp.bench.client import Endpoint
from sdcp.bench.measure import System, Workload, measure
from sdcp.bench.prompts import BUILT_IN, read_prompts
from sdcp.cli.common import AsJson, ChatTemplate, ConfigFile, Engine, err, print_table
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.local import preflight
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.saved_models import SavedModels
from sdcp.cluster.local.supervisor import supervise
from sdcp.cluster.models.download import fetch, using
from sdcp.cluster.settings.addresses import free_loopback_address
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp_models.interface.precision import Precision

_COLUMNS = {
    "draft": "draft",
    "speed_up": "speed-up",
    "decoding_speed_up": "in decoding",
    "acceptance": "acceptance",
    "tokens_per_pass": "tokens a pass",
}


def try_drafters(
    draft: Annotated[list[str], typer.Option(help="A draft model, auto or lookup. May repeat.")],
    target: Annotated[str | None, typer.Option(help="A hub name, folder or GGUF file.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help='JSON lines, each with a "prompt" or "messages".')
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Report the median of this many.")] = 1,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="The target's arithmetic on a CPU.")
    ] = None,
    engine: Engine = None,
    chat_template: ChatTemplate = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Rank draft models by their speed-up of a target, on a cluster that is started for this."""
    texts = (read_prompts(prompts) if prompts else BUILT_IN)[:limit]
    workload = Workload(texts, [1], max_tokens, temperature, runs)
    drafts = list(dict.fromkeys(draft))
    local = {"target": target, "drafts": drafts, "drafters": len(drafts), "precision": precision}
    local |= {"engine": engine, "devices": [device] if device else None}
    settings = load_config(config, {"local": local, "api": {"chat_template": chat_template}})
    if not settings.api.chat_template:
        _check_has_chat_template(settings.local.target)
    (models,) = preflight.prepare(settings := _in_private(settings))
    err.print(*models.notes, "Starting a cluster and loading the models.", sep="\n")
    with TemporaryDirectory(prefix="sdcp-") as folder:
        (home := Home(Path(folder))).create()
        plan = Plan(home, settings, [models])
        rows = asyncio.run(_on_cluster(home, plan, settings, models.local.drafts, workload))
    rows.sort(key=lambda row: -row["speed_up"])
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(list(_COLUMNS.values()), [[row[key] for key in _COLUMNS] for row in rows])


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
    """So that it can run beside the cluster that the same file describes."""
    address = free_loopback_address()._asdict()
    api = settings.api.model_copy(update=address | {"keys_file": None, "tls": None})
    local = settings.local.model_copy(update={"models": []})
    return settings.model_copy(update={"api": api, "store": Config().store, "local": local})


async def _on_cluster(
    home: Home, plan: Plan, settings: Config, drafts: list[str], workload: Workload
) -> list[dict[str, Any]]:
    ready, saved = asyncio.Event(), SavedModels.unchanged(settings)
    supervising = supervise(home, plan, saved, lambda left: None if left else ready.set())
    cluster = asyncio.create_task(supervising)
    measuring = asyncio.create_task(_compare(home, plan, ready, drafts, workload))
    await asyncio.wait([cluster, measuring], return_when=asyncio.FIRST_COMPLETED)
    if not measuring.done():
        measuring.cancel()
        await cluster  # This raises if it could not start.
        raise UserError("The cluster was stopped.")
    cluster.cancel()
    await asyncio.wait([cluster])
    return measuring.result()


async def _compare(
    home: Home, plan: Plan, ready: asyncio.Event, drafts: list[str], workload: Workload
) -> list[dict[str, Any]]:
    await ready.wait()
    async with AdminClient(plan.operator) as admin:
        described = await admin.describe(home.running_state().members)
    digests = [entry["model"] for entry in described["instances"] if entry["role"] == "drafter"]
    api = Endpoint(plan.operator.api.url)
    systems = [System("plain", api, speculate=False)]
    systems += [System(name, api, drafter=own) for name, own in zip(drafts, digests, strict=True)]
    with Progress(console=err, transient=True) as progress:
        task = progress.add_task("Measuring", total=len(systems) * workload.requests)
        plain, *results = await measure(systems, workload, lambda: progress.advance(task))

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
