"""Checks of certificates, both in files and as servers present them."""

import asyncio
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.tls_files import client_context, read_chain
from sdcp.errors import UserError

_NOTICE = timedelta(days=14)
_RENEW = "Renew it: see docs/deployment.md#certificates."


def check_holder(certificate: x509.Certificate, name: str, role: str, uri: str | None) -> None:
    roles, uris = pem.roles(certificate), pem.uris(certificate)
    if roles != [role] or (uri and uris != [uri]):
        raise UserError(
            f"{name} was issued for another role or URI ({' '.join(roles + uris) or 'none'}). "
            f"Make one with `sdcp certs FOLDER {role}={uri or 'https://HOST'}`."
        )


def check_chain(files: TlsFiles) -> None:
    """Check that signatures lead from the certificate to a CA in the bundle that is in date.

    `cryptography`'s own verifier applies the rules of the web's PKI. Whatever its extension
    policies, it refuses chains that TLS accepts, such as one under an Ed25519 CA.
    """
    authorities = read_chain(files.ca)
    chain = read_chain(files.cert)
    for link, following in zip(chain, [*chain[1:], None], strict=True):
        if issuers := [ca for ca in authorities if _signed(link, ca)]:
            if (end := max(ca.not_valid_after_utc for ca in issuers)) < datetime.now(UTC):
                raise UserError(f"The CA in {files.ca} expired on {end:%Y-%m-%d}. {_RENEW}")
            return
        if following and not _signed(link, following):
            break
    raise UserError(
        f"{files.cert} was not signed by a CA in {files.ca}. Issue it from the cluster's CA."
    )


def report_validity(report: Report, subject: str, certificate: x509.Certificate, name: str) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now, until = datetime.now(UTC), f"{end:%Y-%m-%d %H:%M} UTC"
    if now < start:
        report.add("FAULT", subject, f"{name} is not valid yet. Check this machine's clock.")
    elif end < now:
        report.add("FAULT", subject, f"{name} expired at {until}. {_RENEW}")
    elif end - now < min(_NOTICE, (end - start) / 4):
        report.add("warning", subject, f"{name} expires at {until}. {_RENEW}")
    else:
        report.add("ok", subject, f"{name} is valid until {end:%Y-%m-%d}")


async def presented_by(address: str, files: TlsFiles, timeout_s: float) -> x509.Certificate:
    """Fetch a server's certificate by a bare TLS handshake, whose errors say more than gRPC's."""
    context = client_context(files)
    context.set_alpn_protocols(["h2"])
    try:
        async with asyncio.timeout(timeout_s):
            _, writer = await asyncio.open_connection(*Address.parse(address), ssl=context)
    except ssl.SSLCertVerificationError as error:
        raise UserError(
            f"The certificate of {address} is refused: {error.verify_message.rstrip('.')}. "
            f"It must be in date, name that host, and come from a CA in {files.ca}."
        ) from error
    except (ssl.SSLError, ConnectionResetError) as error:
        raise UserError(
            f"{address} broke off the TLS handshake ({error.strerror or 'closed'}). "
            f"Check that it serves TLS and trusts the issuer of {files.cert}."
        ) from error
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot connect to {address} ({str(error) or 'timed out'}). "
            "Start it, or check the address and the firewall."
        ) from error
    encoded = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return x509.load_der_x509_certificate(encoded)


def _signed(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    with suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(issuer)
        return True
    return False
