"""`sdcp up`."""

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from sdcp.cli.common import (
    AllowUnauthenticated,
    ApiKeys,
    ChatTemplate,
    ConfigFile,
    Devices,
    DraftDevices,
    Drafts,
    Engine,
    EngineArgs,
    GenerationConfig,
    MaxModelLen,
    ServedModelName,
    TargetPrecision,
    TlsCert,
    TlsKey,
    VllmPython,
    api_guards,
    api_model,
    err,
    out,
)
from sdcp.cluster.home import Home, replace_file
from sdcp.cluster.local import preflight
from sdcp.cluster.local.logs import open_log
from sdcp.cluster.local.plan import Plan, child_environment
from sdcp.cluster.local.saved_models import SavedModels, recall, settings_for, with_models
from sdcp.cluster.local.supervisor import remove_orphans, supervise
from sdcp.cluster.models.precision_advice import advice
from sdcp.cluster.models.selection import Models
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.config import Config, LocalModel
from sdcp.cluster.settings.loading import load_config
from sdcp.cluster.settings.settings_file import SettingsFile
from sdcp.errors import UserError
from sdcp_models.checkpoints.hub import cached_revisions, keeping
from sdcp_models.hardware import detect_cpu


def up(
    target: Annotated[
        str | None, typer.Option(help="A hub name, folder, LoRA adapter or GGUF file.")
    ] = None,
    draft: Drafts = None,
    device: Devices = None,
    draft_device: DraftDevices = None,
    precision: TargetPrecision = None,
    engine: Engine = None,
    engine_args: EngineArgs = None,
    vllm_python: VllmPython = None,
    verifiers: Annotated[int | None, typer.Option(help="Default: 1.")] = None,
    drafters: Annotated[int | None, typer.Option(help="Default: one for each --draft.")] = None,
    routers: Annotated[int | None, typer.Option(help="Default: 1.")] = None,
    caches: Annotated[int | None, typer.Option(help="Default: 1.")] = None,
    etcd_nodes: Annotated[int | None, typer.Option(help="Default: 1.")] = None,
    host: Annotated[str | None, typer.Option(help="The API's address. Default: loopback.")] = None,
    port: Annotated[int | None, typer.Option(help="The API's port. Default: 8080.")] = None,
    served_model_name: ServedModelName = None,
    max_model_len: MaxModelLen = None,
    chat_template: ChatTemplate = None,
    generation_config: GenerationConfig = None,
    api_keys: ApiKeys = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    config: ConfigFile = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it answers.")] = False,
    # With this, `--detach` hands its supervisor the saved models that it has already applied.
    recalled: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start a cluster on this machine and supervise it."""
    if config and SettingsFile(config).has_instances:
        raise UserError(f"{config} has [instances] tables. Start each of those with `sdcp serve`.")
    local = {
        "target": target,
        "drafts": draft or None,
        "verifiers": verifiers,
        "routers": routers,
        "drafters": drafters,
        "caches": caches,
        "etcd_nodes": etcd_nodes,
        "precision": precision,
        "engine": engine,
        "engine_args": engine_args,
        "vllm_python": vllm_python,
    }
    local |= {"devices": device or None, "draft_devices": draft_device or None}
    api_flags = api_guards(api_keys, tls_cert, tls_key, allow_unauthenticated)
    api_flags |= api_model(served_model_name, max_model_len, chat_template, generation_config)
    api_flags |= {"host": host, "port": port}
    settings = load_config(config, {"local": local, "api": api_flags})
    if settings.api.models or settings.shards or settings.draining_shards:
        raise UserError(
            "api.models, shards and draining_shards are for `sdcp serve frontend`. "
            "A local cluster takes further models in [[local.models]]."
        )
    if settings.api.draft_digests:
        raise UserError("api.draft_digests is for `sdcp serve frontend`. Use --draft here.")
    for model in settings.local_models():
        if 0 < len(model.drafter_models()) < len(model.drafts):
            raise UserError("--drafters is less than the number of draft models. Leave it out.")
    home = Home.from_environment()
    with home.exclusive():
        remove_orphans(home)
        if recalled and (saved := SavedModels.read(recalled)):
            wanted = preflight.prepare(settings)
        else:
            saved, settings, wanted = _prepare(home, settings)
        targets = [model_servers(models.local, models.checkpoints)[0] for models in wanted]
        notes = [note for models in wanted for note in models.notes]
        for note in filter(
            None, dict.fromkeys([*notes, *(advice(t, detect_cpu()) for t in targets)])
        ):
            err.print(note)
        if not detach:
            logging.basicConfig(format="%(asctime)s %(message)s")
            with (
                _progress(home, settings, "Ctrl-C stops it.") as show,
                _saying_how_to_forget(home, saved),
            ):
                plan = Plan(home, settings, wanted, saved.pools_mb)
                asyncio.run(supervise(home, plan, saved, show))
            return
    _detach(home, with_models(settings, [models.pinned() for models in wanted]), saved)


def _prepare(home: Home, settings: Config) -> tuple[SavedModels, Config, list[Models[LocalModel]]]:
    saved, note = recall(home.saved_models, settings)
    if note:
        err.print(note)
    settings = settings_for(saved, settings)
    # Earlier releases saved no revisions, and served what they last downloaded.
    is_upgrade = not home.saved_models.exists() and any(home.etcd.iterdir())
    revisions = cached_revisions() if is_upgrade else saved.revisions
    with _saying_how_to_forget(home, saved), keeping(revisions) as used:
        wanted = preflight.prepare(settings)
    return saved.model_copy(update={"revisions": saved.revisions | used}), settings, wanted


@contextmanager
def _saying_how_to_forget(home: Home, saved: SavedModels) -> Iterator[None]:
    """`sdcp model remove` cannot help with a saved model that keeps the cluster from starting."""
    try:
        yield
    except UserError as error:
        if not saved.changes:
            raise
        advice = f"To start without the changes of `sdcp model`, delete {home.saved_models}."
        raise UserError(f"{error}\n{advice}") from error


def _detach(home: Home, settings: Config, saved: SavedModels) -> None:
    file, recalled = home.root / "detached.toml", home.root / "detached-models.json"
    replace_file(file, "")  # It is private before the settings are in it.
    saved.write(recalled)
    flags = ["--config", str(settings.save(file)), "--recalled", str(recalled)]
    with open_log(log := home.log("supervisor")) as output:
        log_start = output.tell()
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "sdcp", "up", *flags],
            env=child_environment() | {"SDCP_HOME": str(home.root)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with _progress(home, settings, "`sdcp down` stops it.") as show:
            while supervisor.poll() is None:
                if (state := home.read_state()) and state.supervisor.pid == supervisor.pid:
                    show(state.waiting_for)
                    if not state.waiting_for:
                        return
                time.sleep(0.1)
    except KeyboardInterrupt:
        supervisor.terminate()
        supervisor.wait()
        raise
    report = log.read_bytes()[log_start:].decode(errors="replace").strip()
    raise UserError(report.rpartition("sdcp: ")[2] or "The cluster was stopped while starting.")


@contextmanager
def _progress(
    home: Home, settings: Config, how_to_stop: str
) -> Iterator[Callable[[Sequence[str]], None]]:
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
