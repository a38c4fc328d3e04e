"""The certificates of Envoy's listener, which it gets and renews by file-based secret discovery.

Envoy is not pointed at the operator's files: it would miss a write in place, and take a bundle
that is half written. It reads checked copies from two descriptors of files in memory, and reads
them again whenever something is renamed in a private folder, which holds only an empty file.
"""

import fcntl
import json
import logging
import os
import tempfile
import time
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import Credentials, TlsFiles
from sdcp.adapters.tls.rotation import POLL_S, follow
from sdcp.errors import UserError
from sdcp.runtime.tuning import Section

log = logging.getLogger(__name__)

_FOLDER_PREFIX = "sdcp-envoy-"
_BELL = "changed"
_SECRET = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret"


class Secrets(Section):
    """The listener's certificates, set up before the exec into Envoy and kept current after it."""

    tls: TlsFiles
    folder: Path
    descriptors: dict[str, int]

    @classmethod
    def create(cls, tls: TlsFiles) -> Self:
        credentials = tls.read()
        try:
            pem.check_key_type(pem.certificates(credentials.cert)[0])
        except ValueError as error:
            raise UserError(f"Cannot serve with {tls.cert}: {error}.") from error
        descriptors = {name: os.memfd_create("sdcp") for name in _secrets(credentials)}
        secrets = cls(tls=tls, folder=_private_folder(), descriptors=descriptors)
        secrets._publish(credentials)
        return secrets

    def tls_context(self) -> dict[str, Any]:
        return {
            "tls_certificate_sds_secret_configs": [self._source("tls_certificate")],
            "validation_context_sds_secret_config": self._source("validation_context"),
        }

    def keep_current(self) -> None:
        live, published = follow(self.tls), None
        while True:
            time.sleep(POLL_S / 2)
            if (credentials := live()) != published:
                published = credentials
                try:
                    self._publish(credentials)
                except OSError as error:
                    log.error("restart this gateway to serve its new certificates: %s", error)

    def _source(self, name: str) -> dict[str, Any]:
        source = {
            "path": f"/dev/fd/{self.descriptors[name]}",  # Envoy refuses the same under /proc
            "watched_directory": {"path": str(self.folder)},
        }
        return {"name": name, "sds_config": {"path_config_source": source}}

    def _publish(self, credentials: Credentials) -> None:
        for name, secret in _secrets(credentials).items():
            resources = [{"@type": _SECRET, "name": name, name: secret}]
            with pem.in_memory(json.dumps({"resources": resources}).encode()) as descriptor:
                os.dup2(descriptor, self.descriptors[name])  # dup2 is atomic, and survives exec.
        (self.folder / "next").touch()
        (self.folder / "next").replace(self.folder / _BELL)


def _secrets(credentials: Credentials) -> dict[str, dict[str, Any]]:
    ca, cert, key = ({"inline_bytes": b64encode(part).decode()} for part in credentials)
    return {
        "tls_certificate": {"certificate_chain": cert, "private_key": key},
        "validation_context": {"trusted_ca": ca},
    }


def _private_folder() -> Path:
    """Make a folder that is locked while this process lives, and remove those of dead gateways."""
    try:
        parent = Path(tempfile.gettempdir())
    except FileNotFoundError:  # A container with a read-only root has no temporary folder.
        parent = Path("/dev/shm")
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        # A folder without its `changed` file may be one that its owner has yet to lock.
        with suppress(OSError):
            if (folder / _BELL).exists():
                os.close(_lock(folder))
                (folder / _BELL).unlink()
                folder.rmdir()
    try:
        folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent))
        os.set_inheritable(_lock(folder), True)
    except OSError as error:
        raise UserError(f"Set TMPDIR to a local folder that can be written: {error}") from error
    return folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
