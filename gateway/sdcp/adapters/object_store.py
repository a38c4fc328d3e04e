"""A folder or an S3-compatible bucket, through obstore."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from sdcp.ports import NoAnswer

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3CredentialProvider

_FORMAT_FOLDER = "pages-v1"
# boto3 renews temporary credentials in their last 15 minutes, so it must be asked within those.
_CREDENTIALS_TTL = timedelta(minutes=10)


class Bucket:
    def __init__(
        self, location: str, endpoint: str | None, timeout_s: float, ca: Path | None = None
    ) -> None:
        """S3 credentials come from the usual AWS_* variables, a profile, or the machine's role."""
        self._location = location
        self._endpoint = endpoint
        self._ca = ca
        self._timeout = timedelta(seconds=timeout_s)
        self._opened: LocalStore | S3Store | None = None

    async def sizes(self) -> list[tuple[str, int]]:
        self._opened = None  # a folder that was deleted is made again
        with self._store() as store:
            listed = await store.list().collect_async()
        oldest_first = sorted(listed, key=lambda entry: entry["last_modified"])
        return [(entry["path"], entry["size"]) for entry in oldest_first]

    async def get(self, name: str) -> bytes | None:
        with self._store() as store, suppress(FileNotFoundError):
            return bytes(await (await store.get_async(name)).bytes_async())
        return None

    async def put(self, name: str, body: bytes) -> None:
        with self._store() as store:
            # In one request: a multipart upload that fails leaves parts that no listing shows.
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

    def _open(self) -> LocalStore | S3Store:
        if not self._location.startswith("s3://"):
            folder = Path(self._location) / _FORMAT_FOLDER
            # What a crash left half written. No listing shows it, so no budget would count it.
            for staged in folder.glob("*#*"):
                staged.unlink(missing_ok=True)
            return LocalStore(folder, mkdir=True)
        # A page is deleted by itself, and not every store has the call that deletes many.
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
            f"{self._location.rstrip('/')}/{_FORMAT_FOLDER}",
            config=config,
            client_options=options,
            retry_config={"max_retries": 1},
            credential_provider=credentials,
        )

    @cached_property
    def _profile(self) -> tuple["S3CredentialProvider", str]:
        """The credentials and the endpoint of AWS_PROFILE. obstore does not read AWS's files."""
        import boto3
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            session = boto3.Session()
            credentials = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
            return credentials, session.client("s3").meta.endpoint_url
        except (BotoCoreError, ValueError) as error:
            raise NoAnswer(f"{self._location}: AWS_PROFILE cannot be used: {error}") from error
