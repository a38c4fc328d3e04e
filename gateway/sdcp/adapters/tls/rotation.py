"""Certificate rotation: watchers of files, and clients that reconnect when those files change."""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import Credentials, TlsFiles

log = logging.getLogger(__name__)

POLL_S = 0.5

Contents = tuple[bytes, ...]
S = TypeVar("S")
T = TypeVar("T")


class Followed:
    """The last good contents of files that change together.

    They are polled, which sees every way of replacing a file, on every file system.
    `accept(in_use, found)` raises to turn a change down.
    """

    def __init__(
        self, files: Sequence[Path], accept: Callable[[Contents, Contents], object]
    ) -> None:
        self._files = files
        self._names = " and ".join(map(str, files))
        self._accept = accept
        self._lock = threading.Lock()
        self.contents: Contents = tuple(map(pem.read, files))
        self._seen: Contents | str = self.contents
        self._reported: Contents | str | None = None
        keep_looking(self)

    def look(self) -> None:
        """Adopt the files once two reads in a row agree, as a writer may be between two files."""
        with self._lock:
            previous, self._seen = self._seen, self._read()
            if self._seen != previous:
                return
            fault = self._adopt(previous)
            if fault and previous != self._reported:
                log.warning("not using the change to %s: %s", self._names, fault)
            self._reported = previous if fault else None

    def catch_up(self) -> None:
        with self._lock:
            self._adopt(self._read())

    def _read(self) -> Contents | str:
        try:
            return tuple(map(pem.read, self._files))
        except OSError as error:
            return str(error)

    def _adopt(self, found: Contents | str) -> str | None:
        """Adopt the files' new contents, or return why not. The next poll tries them again."""
        if isinstance(found, str):
            return found
        if found != self.contents:
            try:
                self._accept(self.contents, found)
            except Exception as error:  # No error of a parser may end the polling.
                return str(error) or repr(error)
            self.contents = found
            log.info("using the new %s", self._names)
        return None


class _Looker(Protocol):
    def look(self) -> None: ...


def keep_looking(looker: _Looker) -> None:
    """Start a thread that calls `looker.look` regularly, until the object is freed."""
    threading.Thread(target=_poll, args=[weakref.ref(looker)], daemon=True).start()


def _poll(reference: "weakref.ref[_Looker]") -> None:
    while followed := reference():
        followed.look()
        del followed
        time.sleep(POLL_S)


class LiveCredentials:
    """The current TLS files. CAs reload separately, so a bad key keeps no old CA trusted."""

    def __init__(self, tls: TlsFiles) -> None:
        self._bundle = Followed([tls.ca], lambda _, new: pem.certificates(*new))
        self._pair = Followed(
            [tls.cert, tls.key], lambda old, new: pem.check_successor(old[0], *new)
        )

    def __call__(self) -> Credentials:
        return Credentials(*self._bundle.contents, *self._pair.contents)


_live: weakref.WeakValueDictionary[TlsFiles, LiveCredentials] = weakref.WeakValueDictionary()
_live_lock = threading.Lock()  # Envoy's listener calls `follow` from another thread.


def follow(tls: TlsFiles) -> LiveCredentials:
    """Return this process's one watcher of these files, so that its listener and clients agree."""
    with _live_lock:
        if (live := _live.get(tls)) is None:
            live = _live[tls] = LiveCredentials(tls)
        return live


class Renewed(Generic[T]):
    """A client that is made again, at its next use, when its credentials have changed.

    The one before is closed after `grace_s`, by when its calls have ended.
    """

    def __init__(
        self,
        credentials: Callable[[], S],
        connect: Callable[[S], T],
        close: Callable[[T], Awaitable[object]],
        grace_s: float,
    ) -> None:
        self._credentials = credentials
        self._connect = connect
        self._close = close
        self._grace_s = grace_s
        self._made_from = credentials()
        self._client = connect(self._made_from)
        self._retiring: dict[asyncio.Task[None], T] = {}

    def get(self) -> T:
        if (credentials := self._credentials()) != self._made_from:
            self._made_from = credentials
            try:
                old, self._client = self._client, self._connect(credentials)
            except (ValueError, RuntimeError) as error:
                log.warning("cannot connect with the new certificates: %s", error)
            else:
                task = asyncio.create_task(self._retire(old))
                self._retiring[task] = old
                task.add_done_callback(self._retiring.pop)
        return self._client

    async def close(self) -> None:
        clients = [self._client, *self._retiring.values()]
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*map(self._close, clients))

    async def _retire(self, client: T) -> None:
        await asyncio.sleep(self._grace_s)
        await self._close(client)
