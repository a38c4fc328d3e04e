"""The object store: a folder or an S3-compatible bucket, through obstore."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from sdcp.runtime.ports import Listed, NoAnswer

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3CredentialProvider

# boto3 renews temporary credentials in their last 15 minutes, so it must be asked within those.
_CREDENTIALS_TTL = timedelta(minutes=10)


class Bucket:
    """The object store for KV pages, whose loss in a crash costs only time."""

    _FOLDER = "pages-v1"
    _LONGEST_WRITE_S = 0  # No other process writes in the folder.

    def __init__(
        self, location: str, endpoint: str | None, timeout_s: float, ca: Path | None = None
    ) -> None:
        """Set up the store. S3 credentials come from AWS_* variables, a profile or a role."""
        self._location = location
        self._endpoint = endpoint
        self._ca = ca
        self._timeout = timedelta(seconds=timeout_s)
        self._opened: LocalStore | S3Store | None = None

    async def listing(self) -> AsyncIterator[Listed]:
        self._opened = None  # A folder that was deleted is then made again.
        with self._store() as store:
            if isinstance(store, LocalStore):
                await asyncio.to_thread(self._remove_half_written)
            async for entries in store.list(chunk_size=1000):
                for entry in entries:
                    age_s = time.time() - entry["last_modified"].timestamp()
                    yield Listed(entry["path"], entry["size"], age_s)

    async def get(self, name: str) -> bytes | None:
        with self._store() as store, suppress(FileNotFoundError):
            return bytes(await (await store.get_async(name)).bytes_async())
        return None

    async def put(self, name: str, body: bytes) -> None:
        with self._store() as store:
            # A multipart upload that fails would leave parts that no listing shows.
            await store.put_async(name, body, use_multipart=False)

    async def delete(self, name: str) -> None:
        with self._store() as store, suppress(FileNotFoundError):
            await store.delete_async(name)

    @contextmanager
    def _store(self) -> Iterator[LocalStore | S3Store]:
        try:
            self._opened = self._opened or self._open()
            yield self._opened
        except (BaseError, OSError) as error:
            raise NoAnswer(f"{self._location}: {str(error).splitlines()[0]}") from error

    @property
    def _folder(self) -> Path:
        return Path(self._location) / self._FOLDER

    def _remove_half_written(self) -> None:
        """Delete the partial files of a crash, which no listing shows and so no budget counts."""
        for staged in self._folder.glob("*#*"):
            with suppress(FileNotFoundError):
                if time.time() - staged.stat().st_mtime >= self._LONGEST_WRITE_S:
                    staged.unlink()

    def _open(self) -> LocalStore | S3Store:
        if not self._location.startswith("s3://"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # An existing folder may be readable by others. Another owner's folder stays as it is.
            if self._folder.stat().st_uid == os.geteuid():
                with suppress(OSError):  # Some file systems have no modes.
                    self._folder.chmod(0o700)
            return LocalStore(self._folder)
        # An object is deleted by itself, and not every store has the call that deletes many.
        config: S3Config = {"disable_bulk_delete": True}
        credentials, endpoint = None, self._endpoint
        if os.environ.get("AWS_PROFILE"):
            credentials, profile_endpoint = self._profile
            endpoint = endpoint or profile_endpoint
        if endpoint:
            config["endpoint"] = endpoint
        endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")
        is_plain = bool(endpoint and endpoint.startswith("http://"))
        if is_plain and not (self._endpoint or os.environ.get("AWS_ALLOW_HTTP") == "true"):
            raise NoAnswer(f"{endpoint} is plain HTTP. To allow that, set AWS_ALLOW_HTTP=true")
        options: ClientConfig = {"timeout": self._timeout, "allow_http": is_plain}
        if self._ca:
            options["root_certificate"] = self._ca.read_bytes()
        return S3Store.from_url(
            f"{self._location.rstrip('/')}/{self._FOLDER}",
            config=config,
            client_options=options,
            retry_config={"max_retries": 1},
            credential_provider=credentials,
        )

    @cached_property
    def _profile(self) -> tuple["S3CredentialProvider", str]:
        """Return AWS_PROFILE's credentials and endpoint, since obstore reads no AWS files."""
        import boto3
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            session = boto3.Session()
            credentials = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
            return credentials, session.client("s3").meta.endpoint_url
        except (BotoCoreError, ValueError) as error:
            raise NoAnswer(f"{self._location}: AWS_PROFILE cannot be used: {error}") from error


class AnswerBucket(Bucket):
    """The object store for answers, where a finished write or deletion survives a power cut."""

    _FOLDER = "answers-v1"
    _LONGEST_WRITE_S = 3600  # Other caches may be writing in the same folder.

    async def put(self, name: str, body: bytes) -> None:
        await super().put(name, body)
        await self._flush(self._folder / name, self._folder, self._folder.parent)

    async def delete(self, name: str) -> None:
        await super().delete(name)
        await self._flush(self._folder)

    async def _flush(self, *paths: Path) -> None:
        """Sync these paths to the disk if the store is a folder, since obstore does not."""
        with self._store() as store:
            for path in paths if isinstance(store, LocalStore) else ():
                await asyncio.to_thread(_fsync, path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
