import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from sdcp.cli.common import out
from sdcp.cluster.admin.certs import CERTIFICATE_DAYS, Authority
from sdcp.cluster.settings.addresses import base_uri
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

_SERVERS = ("etcd", "triton")
_CLIENT = "client"
_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)


class _Holder(NamedTuple):
    role: str
    label: str
    place: str  # This goes into the names of the holder's files.
    uri: str
    other_hosts: tuple[str, ...] = ()


def certs(
    folder: Annotated[Path, typer.Argument(help="Holds the CA, which is made if it is missing.")],
    holders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[HOLDER]...",
            help="ROLE=URI for a gateway, such as verifier=https://10.0.0.5:9443. "
            "etcd=HOST,... or triton=HOST,... for a server, and client=NAME for its clients.",
        ),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="Validity.")] = CERTIFICATE_DAYS,
) -> None:
    """Make a certificate authority, and issue certificates. Run it again to renew them."""
    parsed = [_parse(holder) for holder in holders or []]
    roles = {holder.role for holder in parsed}
    _check_apart(folder, roles)
    try:
        authority = Authority(folder)
        _check_apart(folder, roles | authority.issued_roles())
        out.print(f"CA: {authority.cert_path}")
        for role, label, place, uri, other_hosts in parsed:
            name = "".join(c if c.isalnum() or c == "." else "-" for c in place)
            files = authority.issue(f"{role}-{name}", role, uri, days, other_hosts)
            out.print(f"{role} {label}: {files.cert} {files.key}")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error


def _parse(holder: str) -> _Holder:
    role, _, value = holder.partition("=")
    with suppress(ValueError):
        if role in _SERVERS:
            first, *others = map(_host, value.split(","))
            uri = f"https://[{first}]" if ":" in first else f"https://{first}"
            return _Holder(role, value, first, uri, tuple(others))
        if role == _CLIENT and _NAME.fullmatch(value):
            return _Holder(role, value, value, f"https://{value}.invalid")
        uri = base_uri(value)
        return _Holder(Role(role), uri, uri.partition("//")[2], uri)
    raise UserError(
        f"{holder!r} should be ROLE=https://host:port, with one of: {', '.join(Role)}. "
        "For etcd and Triton, use etcd=HOST,... or triton=HOST,... with no port, and client=NAME."
    )


def _host(text: str) -> str:
    return text if _NAME.fullmatch(text.removeprefix("*.")) else str(ip_address(text))


def _check_apart(folder: Path, roles: set[str]) -> None:
    gateways, servers = roles & set(Role), roles & set(_SERVERS)
    if len(servers) > 1 or (gateways and (servers or _CLIENT in roles)):
        raise UserError(
            f"The CA in {folder} would sign for {', '.join(sorted(roles))}. etcd and Triton let in "
            "every certificate of their CA, so use one folder for the gateways, one for etcd and "
            "its clients, and one for Triton and its clients."
        )
