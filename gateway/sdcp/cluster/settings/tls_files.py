"""Loads the certificate files that settings name, with errors that say what to fix."""

import ssl
from pathlib import Path

from cryptography import x509

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import TlsFiles
from sdcp.errors import UserError


def read_chain(file: Path) -> list[x509.Certificate]:
    try:
        return pem.certificates(pem.read(file))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it holds no PEM certificate"
        raise UserError(f"Cannot read {file}: {reason}. Check the path and its rights.") from error


def client_context(files: TlsFiles) -> ssl.SSLContext:
    read_chain(files.ca)
    read_chain(files.cert)
    try:
        context = ssl.create_default_context(cafile=files.ca)
        context.load_cert_chain(files.cert, files.key, password="")  # OpenSSL then never prompts.
    except OSError as error:
        raise UserError(
            f"Cannot load {files.key} as the key of {files.cert}: {error.strerror}. "
            "Name the unencrypted key that was made with that certificate."
        ) from error
    return context
