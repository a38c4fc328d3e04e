"""How the API is guarded: its keys, its certificate, and where it may listen."""

import re
import socket
import ssl
from ipaddress import ip_address

import aiohttp
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from sdcp.cluster.config import Api
from sdcp.errors import UserError

_BEARER_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # RFC 6750


def check_exposure(api: Api, host: str) -> None:
    """Everything about the API's guards that would stop a front end on `host`."""
    server_context(api)
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host!r}: {error}") from error
    if read_keys(api) or api.allow_unauthenticated:
        return
    if not all(ip_address(address[0]).is_loopback for *_, address in found):
        raise UserError(
            f"On {host}, anyone who can reach this machine could use the API. "
            "Pass --api-keys FILE, or --allow-unauthenticated if that is what you want."
        )


def read_keys(api: Api) -> list[str]:
    """One key a line. Blank lines are skipped, and # starts a comment."""
    if (file := api.keys_file) is None:
        return []
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the API keys in {file} as UTF-8 text: {error}") from error
    keys = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    for number, key in enumerate(keys, start=1):
        if key and not _BEARER_TOKEN.fullmatch(key):
            raise UserError(
                f"{file}, line {number}: expected one key of letters, digits and -._~+/ "
                "with no quotes. The file must be UTF-8."
            )
    if not any(keys):
        raise UserError(f"{file} holds no API key.")
    return [key for key in keys if key]


def server_context(api: Api) -> ssl.SSLContext | None:
    if api.tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(api.tls.cert, api.tls.key, password="")  # never prompt for one
    except OSError as error:
        raise UserError(
            f"Cannot load {api.tls.cert} and {api.tls.key} as a PEM certificate and its "
            f"unencrypted key: {error}"
        ) from error
    return context


def own_trust(api: Api) -> aiohttp.Fingerprint | bool:
    """How our own commands know the API: by its very certificate, whatever names are in it."""
    if api.tls is None:
        return True
    try:
        certificate = x509.load_pem_x509_certificate(api.tls.cert.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the certificate {api.tls.cert}: {error}") from error
    return aiohttp.Fingerprint(certificate.fingerprint(hashes.SHA256()))
