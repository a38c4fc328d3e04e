"""The logs of a local cluster, which last from run to run within a bounded size.

Each process writes straight to its file, so that it can go on while the supervisor is dead. A full
log therefore cannot be renamed. Its text is moved to NAME.log.1, in place of the text before it.
"""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sdcp.cluster.home import private_opener

MAX_LOG_BYTES = 64 << 20


def rotate_if_full(log: Path, pause_of_writers: AbstractContextManager[None]) -> None:
    """Move a full log's text to NAME.log.1, pausing its writers only to copy the last lines."""
    if log.stat().st_size < MAX_LOG_BYTES:
        return
    with log.open("r+b") as full, open(f"{log}.1", "wb", opener=private_opener) as earlier:
        shutil.copyfileobj(full, earlier)
        with pause_of_writers:
            shutil.copyfileobj(full, earlier)
            earlier.flush()
            full.truncate(0)


@contextmanager
def paused(leader: int) -> Iterator[None]:
    """Pause a child of this process, together with its process group."""
    os.killpg(leader, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, leader, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        os.killpg(leader, signal.SIGCONT)
