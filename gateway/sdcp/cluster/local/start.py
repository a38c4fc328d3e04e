"""The steps of `sdcp up` before its supervisor runs, in this process or in a detached one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sdcp.cluster.home import Home, replace_file
from sdcp.cluster.local import preflight
from sdcp.cluster.local.child import spawn
from sdcp.cluster.local.process_manager import OnProgress
from sdcp.cluster.local.saved_models import SavedModels, recall, settings_for
from sdcp.cluster.models.selection import Models
from sdcp.cluster.settings.config import Config, LocalModel
from sdcp.errors import UserError
from sdcp_models.checkpoints.hub import cached_revisions, keeping


def check_is_local(settings: Config) -> None:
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


def prepare(
    home: Home, settings: Config, say: Callable[[str], None]
) -> tuple[SavedModels, Config, list[Models[LocalModel]]]:
    """Apply the saved changes of `sdcp model`, check the machine, and download the models."""
    saved, note = recall(home.saved_models, settings)
    if note:
        say(note)
    settings = settings_for(saved, settings)
    # A home folder that has etcd data but no saved revisions served what it last downloaded.
    lacks_revisions = not home.saved_models.exists() and any(home.etcd.iterdir())
    revisions = cached_revisions() if lacks_revisions else saved.revisions
    with saying_how_to_forget(home, saved), keeping(revisions) as used:
        wanted = preflight.prepare(settings)
    return saved.model_copy(update={"revisions": saved.revisions | used}), settings, wanted


@contextmanager
def saying_how_to_forget(home: Home, saved: SavedModels) -> Iterator[None]:
    """Add to an error how to drop the saved models, since `sdcp model remove` needs a cluster."""
    try:
        yield
    except UserError as error:
        if not saved.changes:
            raise
        advice = f"To start without the changes of `sdcp model`, delete {home.saved_models}."
        raise UserError(f"{error}\n{advice}") from error


def detach(home: Home, settings: Config, saved: SavedModels, show: OnProgress) -> None:
    """Start a supervisor in the background, and return once its cluster answers."""
    file, recalled = home.root / "detached.toml", home.root / "detached-models.json"
    replace_file(file, "")  # This makes the file private before the settings are in it.
    saved.write(recalled)
    flags = ["--config", str(settings.save(file)), "--recalled", str(recalled)]
    command, log = [sys.executable, "-P", "-m", "sdcp", "up", *flags], home.log("supervisor")
    supervisor, log_start = spawn(command, {"SDCP_HOME": str(home.root)}, log)
    try:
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
