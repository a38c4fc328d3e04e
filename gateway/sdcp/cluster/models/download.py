"""Finds or downloads a model's files, and turns their faults into errors for the user."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError
from sdcp_models.checkpoints.locating import find_checkpoint


@contextmanager
def using(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error


def fetch(name: str, weights: bool) -> Checkpoint:
    with using(name):
        return find_checkpoint(name, weights)


def with_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its weights, asking the hub only if they are not here yet."""
    with suppress(CheckpointError):  # `fetch` reports the error below.
        if not checkpoint.missing_files(weights=True):
            return checkpoint
    return fetch(checkpoint.name, weights=True)


def absolute_source(source: str) -> str:
    """Make a model's path absolute, without resolving links. A hub name stays as it is."""
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else source
