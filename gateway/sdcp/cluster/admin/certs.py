"""A certificate authority in a folder, and the certificates that it issues."""

import ipaddress
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.settings.addresses import Address
from sdcp.errors import UserError
from sdcp_models.files import atomic_write

CA_DAYS = 3650
CERTIFICATE_DAYS = 365


class Authority:
    """The CA in a folder, which is made if it is missing. An existing CA is never replaced."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cert_path, key_path = folder / "ca.pem", folder / "ca.key"
        if not self.cert_path.exists():
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._create(key_path)
        try:
            key = serialization.load_pem_private_key(pem.read(key_path), None)
            bundle = pem.certificates(pem.read(self.cert_path))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot use the CA in {folder}: {error}") from error
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise UserError(f"{key_path} must be an elliptic-curve key.")
        own = [ca for ca in bundle if ca.public_key() == key.public_key()]
        if not own:
            raise UserError(f"{self.cert_path} has no certificate of {key_path}. Put it back.")
        self._key, self._cert = key, own[0]

    def issued_roles(self) -> set[str]:
        """Return the roles of the certificates in the folder that this CA issued."""
        roles: set[str] = set()
        for file in self.folder.glob("*.pem"):
            with suppress(OSError, ValueError):
                certificate = pem.certificates(pem.read(file))[0]
                if certificate.issuer == self._cert.subject != certificate.subject:
                    roles.update(pem.roles(certificate))
        return roles

    def issue(
        self,
        name: str,
        role: str,
        uri: str,
        days: float = CERTIFICATE_DAYS,
        other_hosts: Sequence[str] = (),
    ) -> TlsFiles:
        """Issue a certificate: its URI SAN names the holder, and its OU gives the role."""
        key = ec.generate_private_key(ec.SECP256R1())
        unit = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role)
        subject = x509.Name([unit, x509.NameAttribute(NameOID.COMMON_NAME, name[:64])])
        hosts = [Address.parse(uri).host, *other_hosts]
        names = [x509.UniformResourceIdentifier(uri), *map(_host_name, hosts)]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(subject, self._cert.subject, key, days, is_ca=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer_id, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        files = TlsFiles(
            ca=self.cert_path, cert=self.folder / f"{name}.pem", key=self.folder / f"{name}.key"
        )
        _save(certificate, files.cert, key, files.key)
        return files

    def _create(self, key_path: Path) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sdcp {os.urandom(4).hex()}")])
        certificate = _builder(name, name, key, CA_DAYS, is_ca=True).sign(key, hashes.SHA256())
        _save(certificate, self.cert_path, key, key_path)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))  # Clocks differ between machines.
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _save(
    certificate: x509.Certificate, cert_path: Path, key: ec.EllipticCurvePrivateKey, key_path: Path
) -> None:
    """Write a certificate and its key before replacing either, so a full disk keeps the pair."""
    encoding, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    files = [  # The last is replaced first, so a CA's certificate never exists without its key.
        (cert_path, certificate.public_bytes(encoding), 0o644),
        (key_path, key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, plain), 0o600),
    ]
    with ExitStack() as replacements:
        for path, content, mode in files:
            file = replacements.enter_context(atomic_write(path.resolve()))
            file.write(content)
            file.flush()
            _copy_access(path, file.fileno(), mode)
            os.fsync(file)  # A full disk may show only here, while both old files are in place.


def _copy_access(old: Path, descriptor: int, default_mode: int) -> None:
    """Copy a file's owner and mode, so that a server of another user can read the renewed one."""
    if not old.exists():
        os.fchmod(descriptor, default_mode)
        return
    status = old.stat()
    os.fchown(descriptor, status.st_uid, status.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
