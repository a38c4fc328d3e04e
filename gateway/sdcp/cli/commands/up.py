import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from sdcp.cli import flags
from sdcp.cli.common import ConfigFile, err, out
from sdcp.cluster.home import Home
from sdcp.cluster.local import preflight, start
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.process_manager import OnProgress
from sdcp.cluster.local.saved_models import SavedModels, with_models
from sdcp.cluster.local.supervisor import remove_orphans, supervise
from sdcp.cluster.models.advice import precision_note
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.loading import load_config
from sdcp.cluster.settings.settings_file import SettingsFile
from sdcp.errors import UserError
from sdcp_models.hardware import detect_cpu


@flags.takes(
    flags.TARGET,
    flags.DRAFTS,
    *flags.DEVICES,
    flags.PRECISION,
    flags.ENGINE,
    *flags.ENGINE_OPTIONS,
    flags.Flag("local.verifiers", int, "Default: 1."),
    flags.Flag("local.drafters", int, "Default: one for each --draft."),
    flags.Flag("local.routers", int, "Default: 1."),
    flags.Flag("local.caches", int, "Default: 1."),
    flags.Flag("local.etcd_nodes", int, "Default: 1."),
    flags.Flag("api.host", str, "The API's address. Default: loopback."),
    flags.Flag("api.port", int, "The API's port. Default: 8080."),
    flags.MODEL_NAME,
    *flags.MODEL_OPTIONS,
    *flags.API_SECURITY,
)
def up(
    given: flags.Given,
    config: ConfigFile = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it answers.")] = False,
    # With this, `--detach` hands its supervisor the saved models that it has already applied.
    recalled: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start a cluster on this machine and supervise it."""
    if config and SettingsFile(config).has_instances:
        raise UserError(f"{config} has [instances] tables. Start each of those with `sdcp serve`.")
    start.check_is_local(settings := load_config(config, given))
    home = Home.from_environment()
    with home.exclusive():
        remove_orphans(home)
        if recalled and (saved := SavedModels.read(recalled)):
            wanted = preflight.prepare(settings)
        else:
            saved, settings, wanted = start.prepare(home, settings, err.print)
        targets = [model_servers(models.local, models.checkpoints)[0] for models in wanted]
        notes = [note for models in wanted for note in models.notes]
        notes += filter(None, (precision_note(target, detect_cpu()) for target in targets))
        for note in dict.fromkeys(notes):
            err.print(note)
        if not detach:
            logging.basicConfig(format="%(asctime)s %(message)s")
            with (
                _progress(home, settings, "Ctrl-C stops it.") as show,
                start.saying_how_to_forget(home, saved),
            ):
                plan = Plan(home, settings, wanted, saved.pools_mb)
                asyncio.run(supervise(home, plan, saved, show))
            return
    pinned = with_models(settings, [models.pinned() for models in wanted])
    with _progress(home, settings, "`sdcp down` stops it.") as show:
        start.detach(home, pinned, saved, show)


@contextmanager
def _progress(home: Home, settings: Config, how_to_stop: str) -> Iterator[OnProgress]:
    """Yield a function that shows who is still starting, or the API's URL once nobody is."""
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    err.print("Starting the cluster and loading the models.")
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("starting")

        def show(waiting_for: Sequence[str]) -> None:
            progress.update(task, description=f"waiting for {', '.join(waiting_for)}")
            if not waiting_for:
                progress.stop()
                for note in state.notes if (state := home.read_state()) else ():
                    err.print(note)
                out.print(f"The API is at {settings.api.url}/v1. {how_to_stop}")

        yield show
