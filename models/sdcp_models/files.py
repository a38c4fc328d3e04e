"""Atomic writes, for the gateways and the models alike, and a digest of this package's code."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which only its owner can read, and which replaces `path` after the block.

    A reader finds the old content or all of the new, even after a power cut. If the block raises,
    `path` stays as it was.
    """
    descriptor, name = tempfile.mkstemp(prefix=".new-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def sources_digest(*folders: str) -> str:
    """Return a digest of the Python files under folders of this package, for a cache's key."""
    listings = [sorted((Path(__file__).parent / folder).rglob("*.py")) for folder in folders]
    assert all(listings), f"there is no code in one of {folders}"
    return hashlib.sha256(b"".join(map(Path.read_bytes, chain(*listings)))).hexdigest()
