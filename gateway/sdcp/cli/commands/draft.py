from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sdcp.app.draft_trial import rank_drafters
from sdcp.app.training import start_training
from sdcp.bench.measure import Workload
from sdcp.bench.prompts import BUILT_IN, read_prompts
from sdcp.cli import flags
from sdcp.cli.commands.bench import measure_with_progress
from sdcp.cli.common import PROMPTS_FILE, AsJson, ConfigFile, Limit, Runs, err, print_rows
from sdcp.cluster.settings.config import DEFAULT_DRAFT, DEFAULT_TARGET, device_name
from sdcp.cluster.settings.loading import load_config
from sdcp_models.interface.precision import Precision

app = typer.Typer(help="Choose or improve a draft model.", no_args_is_help=True)

_COLUMNS = {
    "draft": "draft",
    "speed_up": "speed-up",
    "decoding_speed_up": "in decoding",
    "acceptance": "acceptance",
    "tokens_per_pass": "tokens a pass",
}


@app.command("try")
@flags.takes(flags.TARGET, flags.PRECISION, flags.ENGINE, flags.CHAT_TEMPLATE)
def try_drafters(
    draft: Annotated[list[str], typer.Option(help="A draft model, auto or lookup. May repeat.")],
    given: flags.Given,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    prompts: Annotated[Path | None, PROMPTS_FILE] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    limit: Limit = None,
    runs: Runs = 1,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Rank draft models by their speed-up of a target, on a cluster that is started for this."""
    texts = (read_prompts(prompts) if prompts else BUILT_IN)[:limit]
    workload = Workload(texts, [1], max_tokens, temperature, runs)
    drafts = list(dict.fromkeys(draft))
    given |= {"local.drafts": drafts, "local.drafters": len(drafts)}
    given |= {"local.devices": [device]} if device else {}
    measure = partial(measure_with_progress, workload)
    print_rows(_COLUMNS, rank_drafters(load_config(config, given), measure, err.print), as_json)


@app.command()
def train(
    prompts: Annotated[Path, PROMPTS_FILE],
    out: Annotated[Path, typer.Option(help="The folder to write the new model to.")],
    target: Annotated[str, typer.Option(help="A hub name or a folder.")] = DEFAULT_TARGET,
    draft: Annotated[str, typer.Option(help="The model to start from.")] = DEFAULT_DRAFT,
    minutes: Annotated[float, typer.Option(min=0.01, help="About the most that it takes.")] = 60,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = 256,
    device: flags.OneDevice = "auto",
    precision: flags.CpuPrecision = Precision.EXACT,
) -> None:
    """Train a draft model on a target's answers to your prompts. Run it again to resume."""
    device = flags.checked("--device", device_name, device)
    start_training(prompts, out, target, draft, minutes, max_tokens, device, precision, err.print)
