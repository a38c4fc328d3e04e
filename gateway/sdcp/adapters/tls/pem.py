"""The parsing of PEM certificates, and the checks that a new one may replace the one in use."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID

from sdcp.protocol.wire.identifiers import Role


def read(file: Path) -> bytes:
    return file.read_bytes().replace(BOM_UTF8, b"")  # Each part of a bundle can have a BOM.


@contextmanager
def in_memory(content: bytes) -> Iterator[int]:
    """Yield the descriptor of a file in memory, for libraries that take keys only from files."""
    with os.fdopen(os.memfd_create("sdcp"), "wb") as file:
        file.write(content)
        file.flush()
        yield file.fileno()


def certificates(content: bytes) -> list[x509.Certificate]:
    """Parse PEM certificates. Raise ValueError for a truncated one, which the parser skips."""
    try:
        found = x509.load_pem_x509_certificates(content)
    except ValueError:
        found = []
    last_line = content.strip().rpartition(b"\n")[2]
    cut = last_line.startswith(b"-") and not last_line.startswith(b"-----END")
    if not found or cut or len(found) != content.count(b"-----BEGIN CERTIFICATE"):
        raise ValueError("a certificate is incomplete, or not in PEM form")
    return found


def roles(certificate: x509.Certificate) -> list[str]:
    units = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    return [str(unit.value) for unit in units]


def uris(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except x509.ExtensionNotFound:
        return []
    return names.value.get_values_for_type(x509.UniformResourceIdentifier)


def check_pair(chain: bytes, key: bytes) -> x509.Certificate:
    certificate = certificates(chain)[0]
    try:
        public = load_pem_private_key(key, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("the key is incomplete, encrypted or not in PEM form") from None
    if public != certificate.public_key():
        raise ValueError("the key is not the certificate's")
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.now(UTC) <= end:
        raise ValueError(f"the certificate is valid only from {start} to {end}")
    return certificate


def check_successor(previous: bytes, chain: bytes, key: bytes) -> None:
    """Check a renewed certificate and key. A running gateway must keep its role and its URI."""
    new, old = check_pair(chain, key), x509.load_pem_x509_certificate(previous)
    if set(roles(old)) & set(Role):
        check_key_type(new)
        if (roles(new), uris(new)) != (roles(old), uris(old)):
            raise ValueError("the certificate was issued for another role or URI")


def check_key_type(certificate: x509.Certificate) -> None:
    """Refuse a type of key that Envoy would drop without a word at our log level."""
    match certificate.public_key():
        case rsa.RSAPublicKey(key_size=bits) if bits >= 2048:
            pass
        case ec.EllipticCurvePublicKey(curve=ec.SECP256R1() | ec.SECP384R1() | ec.SECP521R1()):
            pass
        case _:
            raise ValueError("the key must be P-256, P-384, P-521, or RSA of at least 2048 bits")
