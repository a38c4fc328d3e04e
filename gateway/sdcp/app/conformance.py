"""Joins the conformance suite to real certificates, servers and the local cluster."""

import asyncio
import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.server.embedded import serving
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.settings.addresses import free_loopback_address
from sdcp.cluster.settings.loading import load_config
from sdcp.conformance import drafter, router, transport, verifier
from sdcp.conformance.rig import Rig
from sdcp.conformance.suite import Result, Skipped, Suite
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime.ports import Handler

_SUITES: dict[str, Suite[Rig, Any]] = {
    Role.DRAFTER: drafter.suite,
    Role.VERIFIER: verifier.suite,
    Role.ROUTER: router.suite,
}


async def run_suites(
    role: Role, url: str, pki: Path, listen: str | None, timeout_s: float, facts: dict[str, Any]
) -> list[Result]:
    """Test the peer at `url`. `facts` are the fields of `Rig` that describe its cluster."""

    @cache
    def identity(part: Role, uri: str) -> TlsFiles:
        return authority.issue(uuid4().hex, part, uri, days=1)

    @asynccontextmanager
    async def play(part: Role, handle: Handler) -> AsyncIterator[str]:
        uri = f"https://{listen or free_loopback_address()}"
        try:
            async with serving(handle, identity(part, uri), uri):
                yield uri
        except OSError as error:
            raise UserError(f"{error}. Pass --listen with an address of this machine.") from error

    with TemporaryDirectory() as scratch:  # No certificate is left in the user's folder.
        authority = _copy_authority(pki, Path(scratch))
        stranger = Authority(Path(scratch, "stranger")).issue("x", Role.ROUTER, "https://x.invalid")
        trusted = identity(Role.ROUTER, "https://router.conformance.invalid")
        door = transport.Door(url, trusted, stranger, timeout_s)
        if reason := await door.why_closed():
            raise UserError(f"Cannot connect to {url}: {reason}. It and --pki must share a CA.")
        transport_of = cache(lambda part, uri: Http2Transport(identity(part, uri)))
        rig = Rig(url, transport_of, play, timeout_s, **facts)
        runs = transport.suite.run(door), _SUITES[role].run(rig)
        return [result for run in runs async for result in run]


def _copy_authority(pki: Path, folder: Path) -> Authority:
    try:
        for name in ("ca.pem", "ca.key"):
            shutil.copy(pki / name, folder)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}. `sdcp certs DIR` makes a CA.") from error
    return Authority(folder)


async def run_session_command(command: str) -> None:
    try:
        words = shlex.split(command)
        process = await asyncio.create_subprocess_exec(*words, stdout=DEVNULL, stderr=DEVNULL)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot run --start-session: {error}") from error
    try:
        if code := await process.wait():
            raise Skipped(f"--start-session exited with {code}")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def local_cluster_facts() -> dict[str, Any]:
    """Return the defaults of the command's options, as the running local cluster gives them."""
    try:
        members = (home := Home.from_environment()).running_state().members
    except UserError:
        raise UserError("No local cluster is running, so this needs --pki.") from None
    async with AdminClient(load_config(home.operator_config)) as admin:
        status = await admin.describe(members)
    first = {instance["role"]: instance for instance in reversed(status["instances"])}
    model = first["verifier"]
    generate = [sys.executable, "-m", "sdcp", "generate", "Count to 100.", "--temperature", "0"]
    facts = {
        "pki": Path(status["ca"]).parent,
        "target": bytes.fromhex(model["model"] or ""),
        "tokenizer": bytes.fromhex(model["tokenizer"] or ""),
        "vocab": model["vocab"],
        "commit_log": status["commit_log"],
        "objects": f"{first['cache']['uri']}/objects",
        "router": first["router"]["uri"],
        "start_session": shlex.join([*generate, "--max-tokens", "32"]),
    }
    return {name: value for name, value in facts.items() if value}
