import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from sdcp.bench.client import ChatClient, Endpoint
from sdcp.bench.measure import System, Workload, measure
from sdcp.bench.prompts import BUILT_IN, read_prompts
from sdcp.bench.report import COLUMNS, prepare_folder, write_report
from sdcp.cli.common import PROMPTS_FILE, ApiUrl, AsJson, Limit, ModelName, Runs, err, print_rows
from sdcp.cli.running_cluster import endpoint
from sdcp.errors import UserError


def bench(
    url: ApiUrl = None,
    prompts: Annotated[Path | None, PROMPTS_FILE] = None,
    model: ModelName = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="Also without speculation.")] = False,
    drafters: Annotated[
        bool, typer.Option("--drafters", help="Also with each draft model alone.")
    ] = False,
    peer: Annotated[
        list[str] | None, typer.Option(help="Another server's URL. May repeat.")
    ] = None,
    streams: Annotated[list[int] | None, typer.Option(min=1, help="At once. May repeat.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    limit: Limit = None,
    runs: Runs = 1,
    report: Annotated[Path | None, typer.Option(help="A folder for a table and a plot.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure time to first token and tokens a second, for any OpenAI-compatible server."""
    texts = (read_prompts(prompts) if prompts else BUILT_IN)[:limit]
    systems = [System(url or "sdcp", endpoint(url), model)]
    if baseline and any(prompt.fields for prompt in texts):
        systems.append(System("prompt alone", systems[0].endpoint, model, text_only=True))
    if baseline:
        systems.append(System("no speculation", systems[0].endpoint, model, speculate=False))
    if drafters:
        systems += asyncio.run(_with_each_drafter(systems[0]))
    systems += [System(address, Endpoint(address)) for address in peer or []]
    if report:
        prepare_folder(report)
    workload = Workload(texts, streams or [1], max_tokens, temperature, runs)
    results = asyncio.run(measure_with_progress(workload, systems))
    print_rows(COLUMNS, results, as_json)
    if report:
        write_report(report, results)
        err.print(f"The table and the plot are in {report}.")


async def measure_with_progress(workload: Workload, systems: list[System]) -> list[dict[str, Any]]:
    with Progress(console=err, transient=True) as progress:
        task = progress.add_task("Measuring", total=len(systems) * workload.requests)
        return await measure(systems, workload, lambda: progress.advance(task))


async def _with_each_drafter(system: System) -> list[System]:
    async with ChatClient(system.endpoint, system.model) as client:
        names = await client.drafters()
    if not names:
        raise UserError(
            f"--drafters needs sdcp with a drafter, and {system.endpoint.url} has none."
        )
    return [replace(system, name=f"drafter {name}", drafter=own) for own, name in names.items()]
