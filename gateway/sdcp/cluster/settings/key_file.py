"""Reads the file of API keys, and follows it as it changes."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.rotation import keep_looking
from sdcp.runtime import metrics
from sdcp.tenancy.tenants import KeyList, Tenant, parse_key_list

log = logging.getLogger(__name__)

REWRITE_S = 5
"""The seconds for which the key file may be blank or missing while it is being rewritten."""
MOST_FAULTS_NAMED = 20


def read_key_list(file: Path) -> KeyList:
    """Read a key file, or raise OSError. Bytes that are not UTF-8 spoil only their own line."""
    return parse_key_list(pem.read(file).decode(errors="surrogateescape"))


class FollowedKeys:
    """A watcher that passes the key file's valid keys to `use`, at once and at each change.

    No earlier key is kept for want of a good file, since that would undo a revocation.
    """

    def __init__(self, file: Path, use: Callable[[dict[str, Tenant]], None]) -> None:
        self._file = file
        self._use = use
        self._lock = threading.Lock()
        self._in_use: KeyList | str | None = None
        self._seen: KeyList | str = ""
        self._had_text_at = 0.0
        self.catch_up()
        keep_looking(self)

    def look(self) -> None:
        """Adopt the file once two reads in a row agree, since half a line may lack its limits."""
        with self._lock:
            previous, self._seen = self._seen, self._read()
            if not isinstance(self._seen, str):
                self._had_text_at = time.monotonic()
            elif time.monotonic() - self._had_text_at < REWRITE_S:
                return
            if self._seen == previous:
                self._adopt(self._seen)

    def catch_up(self) -> None:
        with self._lock:
            self._seen, self._had_text_at = self._read(), time.monotonic()
            self._adopt(self._seen)

    def _read(self) -> KeyList | str:
        """Return the file's keys, or the reason why there are none."""
        try:
            found = read_key_list(self._file)
        except OSError as error:
            return error.strerror or repr(error)
        return "it is blank" if found.is_blank else found

    def _adopt(self, found: KeyList | str) -> None:
        if found == self._in_use:
            return
        self._in_use = found
        metrics.api_keys_fault.clear()
        metrics.api_keys_fault.labels("all").set(isinstance(found, str))
        if isinstance(found, str):
            log.warning("no API key works until %s is mended: %s", self._file, found)
            self._use({})
            return
        for line, fault in list(found.faults.items())[:MOST_FAULTS_NAMED]:
            metrics.api_keys_fault.labels(line).set(1)
            log.warning("not using line %d of %s: %s", line, self._file, fault)
        self._use(found.tenants)
        log.info("using %d API keys of %s", len(found.tenants), self._file)
