import asyncio
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sdcp.app.conformance import local_cluster_facts, run_session_command, run_suites
from sdcp.cli.common import AsJson, out, print_json, print_table
from sdcp.cluster.settings.addresses import base_uri
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role


def _digest(text: str) -> bytes:
    if len(digest := bytes.fromhex(text)) != 32:
        raise typer.BadParameter("expected 64 hexadecimal digits")
    return digest


def _option(help_text: str, metavar: str, parser: Any = str) -> Any:
    return typer.Option(help=help_text, metavar=metavar, parser=parser)


def conformance(
    role: Literal["drafter", "verifier", "router"],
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
    facts: dict[str, Any] = {} if pki else asyncio.run(local_cluster_facts())
    pki = pki or facts.pop("pki")
    chosen = {"target": target, "tokenizer": tokenizer, "vocab": vocab, "commit_log": commit_log}
    chosen |= {"objects": objects, "router": router, "start_session": start_session}
    facts |= {name: value for name, value in chosen.items() if value}
    if command := facts.get("start_session"):
        facts["start_session"] = partial(run_session_command, command)
    needed = [] if role == "router" else ["target", "tokenizer"]
    for name in [*needed, "commit_log"] if role == "verifier" else needed:
        if name not in facts:
            raise UserError(f"Testing a {role} needs --{name.replace('_', '-')}.")
    results = asyncio.run(run_suites(Role(role), url, pki, listen, timeout, facts))
    outcomes = Counter(result.outcome for result in results)
    if as_json:
        print_json({"role": role, "url": url, "results": list(map(asdict, results))})
    else:
        rows = [[r.outcome, r.section, r.check, r.rule] for r in results]
        print_table(["", "section", "check", "rule"], rows)
        for result in filter(lambda result: result.detail, results):
            out.print(f"\n{result.outcome}: {result.check}: {result.detail}")
        out.print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    raise typer.Exit(1 if outcomes["fail"] else 0)
