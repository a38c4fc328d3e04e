"""What one start of a model has worked out, kept in a folder to make the next start quicker.

Nothing here is needed. An entry that is missing, damaged or out of date is worked out again, and
one that cannot be written is left out.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sdcp_models.checkpoints.checkpoint import file_digest
from sdcp_models.checkpoints.derived import file_state
from sdcp_models.files import atomic_write

_VERSION = 1
_SETTLED_S = 2
"""The age in seconds below which a file could change again without getting a new time stamp."""

Arrays = dict[str, NDArray[Any]]


class StartCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str, inputs: object) -> tuple[dict[str, Any], Arrays] | None:
        """Return the named entry's facts and arrays, if it was worked out from these inputs."""
        with (
            suppress(OSError, SafetensorError, LookupError, TypeError, ValueError),
            safe_open(self._file(name), "numpy") as entry,
        ):
            header, names = entry.metadata(), entry.keys()
            arrays = {name: entry.get_tensor(name) for name in names}
            if header["seal"] == _seal(inputs, header["facts"], arrays):
                return json.loads(header["facts"]), arrays
        return None

    def write(self, name: str, inputs: object, facts: Mapping[str, Any], arrays: Arrays) -> None:
        text = json.dumps(facts)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file(name)) as file:
                file.write(save(arrays, {"facts": text, "seal": _seal(inputs, text, arrays)}))

    def file_digest(self, file: Path) -> str:
        name, before = f"digest of {file}", file_state(file)
        if entry := self.read(name, before):
            return str(entry[0]["sha256"])
        is_settled = time.time() - file.stat().st_ctime > _SETTLED_S
        digest = file_digest(file)
        if is_settled and file_state(file) == before:
            self.write(name, before, {"sha256": digest}, {})
        return digest

    def _file(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.safetensors"


def _seal(inputs: object, facts: str, arrays: Arrays) -> str:
    seal = hashlib.sha256(json.dumps([_VERSION, inputs, facts]).encode())
    for name in sorted(arrays):
        seal.update(arrays[name].tobytes())
    return seal.hexdigest()
