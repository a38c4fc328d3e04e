"""`sdcp certs`."""

from pathlib import Path
from typing import Annotated

import typer

from sdcp.cli.common import out
from sdcp.cluster.certs import CERTIFICATE_DAYS, Authority
from sdcp.cluster.config import base_uri
from sdcp.errors import UserError
from sdcp.protocol.identity import Role


def certs(
    folder: Annotated[Path, typer.Argument(help="Holds the CA, which is made if it is missing.")],
    holders: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ROLE=URI]...", help="Such as verifier=https://10.0.0.5:9443."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="Validity.")] = CERTIFICATE_DAYS,
) -> None:
    """Make a certificate authority, and certificates for gateways."""
    parsed = [_parse(holder) for holder in holders or []]
    try:
        authority = Authority(folder)
        out.print(f"CA: {authority.cert_path}")
        for role, uri in parsed:
            place = "".join(c if c.isalnum() or c == "." else "-" for c in uri.partition("//")[2])
            files = authority.issue(f"{role}-{place}", role, uri, days)
            out.print(f"{role} {uri}: {files.cert} {files.key}")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error


def _parse(holder: str) -> tuple[Role, str]:
    role, _, uri = holder.partition("=")
    try:
        return Role(role), base_uri(uri)
    except ValueError:
        raise UserError(
            f"{holder!r} should be ROLE=https://host:port, with one of: {', '.join(Role)}."
        ) from None
