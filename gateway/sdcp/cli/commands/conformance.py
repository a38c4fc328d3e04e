"""`sdcp conformance`."""

import asyncio
import json
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.server.embedded import serving
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cli.common import AsJson, out, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.home import Home
from sdcp.cluster.settings.addresses import base_uri, free_loopback_address
from sdcp.conformance import drafter, router, transport, verifier
from sdcp.conformance.rig import Rig, Skipped
from sdcp.conformance.suite import Result, Suite
from sdcp.errors import UserError
from sdcp.protocol.wire.identity import Role
from sdcp.runtime.ports import Handler


class Tested(StrEnum):
    DRAFTER = "drafter"
    VERIFIER = "verifier"
    ROUTER = "router"


_SUITES: dict[str, Suite[Any]] = {
    Tested.DRAFTER: drafter.suite,
    Tested.VERIFIER: verifier.suite,
    Tested.ROUTER: router.suite,
}


def _digest(text: str) -> bytes:
    if len(digest := bytes.fromhex(text)) != 32:
        raise typer.BadParameter("expected 64 hexadecimal digits")
    return digest


def _option(help_text: str, metavar: str, parser: Any = str) -> Any:
    return typer.Option(help=help_text, metavar=metavar, parser=parser)


def conformance(
    role: Tested,
    url: Annotated[str, typer.Argument(parser=base_uri, metavar="URL", help="Its base URI.")],
    pki: Annotated[
        Path | None, _option("Holds a CA that it trusts, with the key.", "DIR", Path)
    ] = None,
    target: Annotated[bytes | None, _option("The target model's digest.", "HEX", _digest)] = None,
    tokenizer: Annotated[bytes | None, _option("The tokenizer's digest.", "HEX", _digest)] = None,
    vocab: Annotated[int | None, typer.Option(min=16, help="V, the size of a q row.")] = None,
    commit_log: Annotated[str | None, _option("A reference with {id} in it.", "URI")] = None,
    objects: Annotated[
        str | None, _option("A cache, with objects at /NAME.", "URL", base_uri)
    ] = None,
    router: Annotated[
        str | None, _option("Where a drafter learns of verifiers.", "URL", base_uri)
    ] = None,
    start_session: Annotated[str | None, _option("Has the router start one.", "COMMAND")] = None,
    listen: Annotated[str | None, _option("Where it can reach us.", "HOST:PORT")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for each step.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Test any SDCP drafter, verifier or router. Options default to the local cluster's."""
    facts: dict[str, Any] = {} if pki else _local_cluster()
    pki = pki or facts.pop("pki")
    chosen = {"target": target, "tokenizer": tokenizer, "vocab": vocab, "commit_log": commit_log}
    chosen |= {"objects": objects, "router": router}
    chosen["start_session"] = start_session and partial(_run, start_session)  # type: ignore[assignment]
    facts |= {name: value for name, value in chosen.items() if value}
    needed = {Tested.VERIFIER: ["target", "tokenizer", "commit_log"], Tested.ROUTER: []}
    for name in needed.get(role, ["target", "tokenizer"]):
        if name not in facts:
            raise UserError(f"Testing a {role} needs --{name.replace('_', '-')}.")
    with TemporaryDirectory() as scratch:
        results = asyncio.run(
            _test(role, url, _Identities(pki, Path(scratch)), listen, timeout, facts)
        )
    outcomes = Counter(result.outcome for result in results)
    if as_json:
        print(
            json.dumps({"role": role, "url": url, "results": list(map(asdict, results))}, indent=2)
        )
    else:
        print_table(
            ["", "section", "check", "rule"],
            [[r.outcome, r.section, r.check, r.rule] for r in results],
        )
        for result in filter(lambda result: result.detail, results):
            out.print(f"\n{result.outcome}: {result.check}: {result.detail}")
        out.print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    raise typer.Exit(1 if outcomes["fail"] else 0)


class _Identities:
    """Certificates for the parts that the suite plays. None is left in the user's folder."""

    def __init__(self, pki: Path, scratch: Path) -> None:
        try:
            for name in ("ca.pem", "ca.key"):
                shutil.copy(pki / name, scratch)
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}. `sdcp certs DIR` makes a CA."
            ) from error
        self._authority = Authority(scratch)
        self.stranger = Authority(scratch / "stranger").issue("x", Role.ROUTER, "https://x.invalid")
        self._issued: dict[tuple[Role, str], TlsFiles] = {}

    def of(self, role: Role, uri: str) -> TlsFiles:
        if (role, uri) not in self._issued:
            self._issued[role, uri] = self._authority.issue(f"{len(self._issued)}", role, uri, 1)
        return self._issued[role, uri]


async def _test(
    role: Tested,
    url: str,
    identities: _Identities,
    listen: str | None,
    timeout_s: float,
    facts: dict[str, Any],
) -> list[Result]:
    @asynccontextmanager
    async def play(part: Role, handle: Handler) -> AsyncIterator[str]:
        uri = f"https://{listen or free_loopback_address()}"
        try:
            async with serving(handle, identities.of(part, uri), uri):
                yield uri
        except OSError as error:
            raise UserError(f"{error}. Pass --listen with an address of this machine.") from error

    trusted = identities.of(Role.ROUTER, "https://router.conformance.invalid")
    door = transport.Door(url, trusted, identities.stranger, timeout_s)
    if reason := await door.why_closed():
        raise UserError(f"Cannot connect to {url}: {reason}. It and --pki must share a CA.")
    transport_of = cache(lambda part, uri: Http2Transport(identities.of(part, uri)))
    rig = Rig(url, transport_of, play, timeout_s, **facts)
    suites = transport.suite_for(door), _SUITES[role]
    return [result for suite in suites async for result in suite.run(rig)]


async def _run(command: str) -> None:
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


def _local_cluster() -> dict[str, Any]:
    try:
        members = Home.from_environment().running_state().members
    except UserError:
        raise UserError("No local cluster is running, so this needs --pki.") from None
    status = with_admin(None, lambda admin: admin.describe(members))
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
        "start_session": partial(_run, shlex.join([*generate, "--max-tokens", "32"])),
    }
    return {name: value for name, value in facts.items() if value}
