"""Joins each role to its real adapters."""

import logging
import ssl
from random import SystemRandom
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.x509.oid import NameOID
from pythonjsonlogger.json import JsonFormatter

from sdcp.adapters.etcd import EtcdStore
from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.monitor import Monitor
from sdcp.adapters.tls import TlsFiles
from sdcp.cluster.config import Config, Etcd, Triton, required
from sdcp.cluster.home import Home
from sdcp.errors import UserError
from sdcp.ports import Gateway, Model, Monitored, ObjectStore
from sdcp.protocol.identity import Role
from sdcp.roles.cache.service import Cache
from sdcp.roles.common.commit_log import CommitLogs
from sdcp.roles.common.node import Node
from sdcp.roles.drafter.lookup import LookupModel
from sdcp.roles.drafter.service import Drafter
from sdcp.roles.router.service import Router
from sdcp.roles.verifier.service import Verifier

# How `sdcp serve` passes its settings to the Python inside Envoy.
ROLE_VARIABLE = "_SDCP_ROLE"
CONFIG_VARIABLE = "_SDCP_CONFIG"

_NEEDS = {
    Role.ROUTER: ("uri", "etcd"),
    Role.VERIFIER: ("uri", "routers", "etcd", "triton"),
    Role.DRAFTER: ("uri", "routers"),
    Role.CACHE: ("uri",),
    Role.FRONTEND: ("routers",),
}


def start_logging() -> None:
    """One JSON object a line, so that no peer's text can forge a line."""
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter([*names, "message"], rename_fields=names, timestamp="time"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("sdcp").setLevel(logging.INFO)


async def start_monitor(role: Role, config: Config, gateway: Monitored) -> None:
    if config.metrics is None:
        return
    certificates = {"api": config.api.tls.cert} if role == Role.FRONTEND and config.api.tls else {}
    for use, files in _mutual_tls(config).items():
        certificates |= {use: files.cert, f"{use}_ca": files.ca}
    address = urlsplit(f"//{config.metrics}")
    await Monitor(role, gateway, certificates).listen(address.hostname or "", address.port or 0)


def _mutual_tls(config: Config) -> dict[str, TlsFiles]:
    links: dict[str, Config | Etcd | Triton | None]
    links = {"gateway": config, "etcd": config.etcd, "triton": config.triton}
    return {use: link.tls for use, link in links.items() if link and link.tls}


def check_settings(role: Role, config: Config) -> None:
    tls = required(config.tls, "tls")
    for setting in _NEEDS[role]:
        required(getattr(config, setting), setting)
    if role == Role.DRAFTER:
        required(config.triton or config.lookup_tokenizer, "triton or lookup_tokenizer")
    for files in _mutual_tls(config).values():
        _check_readable(files)
    certificate = x509.load_pem_x509_certificate(tls.cert.read_bytes())
    units = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    uris = [
        uri
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier)
    ]
    if [unit.value for unit in units] != [role] or (config.uri and uris != [config.uri]):
        raise UserError(
            f"{tls.cert} was issued for another role or URI. Make one with "
            f"`sdcp certs FOLDER {role}={config.uri or 'https://HOST'}`."
        )


def _check_readable(files: TlsFiles) -> None:
    try:
        ssl.create_default_context(cafile=files.ca).load_cert_chain(files.cert, files.key)
    except OSError as error:
        raise UserError(f"Cannot load {files.ca}, {files.cert} and {files.key}: {error}") from error


def build_node(config: Config) -> Node:
    return Node(
        uri=config.uri or config.api.url,
        transport=Http2Transport(required(config.tls, "tls")),
        rng=SystemRandom(),  # section 6.4 wants a secure generator
        routers=config.routers,
        caches=config.caches,
        timing=config.timing,
        limits=config.limits,
    )


def build_gateway(role: Role, config: Config) -> Gateway:
    node = build_node(config)
    match role:
        case Role.ROUTER:
            return Router(node, _logs(config))
        case Role.VERIFIER:
            return Verifier(node, _model(config, "target"), _logs(config))
        case Role.DRAFTER:
            model = _model(config, "draft") if config.triton else _lookup(config)
            return Drafter(node, model, config.verifiers)
        case _:
            return Cache(node, _bucket(config))


def _logs(config: Config) -> CommitLogs:
    etcd = required(config.etcd, "etcd")
    return CommitLogs(
        EtcdStore(etcd.endpoints, etcd.tls, config.timing.call_timeout_s), config.name
    )


def _bucket(config: Config) -> ObjectStore:
    from sdcp.adapters.object_store import Bucket

    own_folder = urlsplit(required(config.uri, "uri")).netloc.replace(":", "-")
    location = config.store.location or str(Home.from_environment().cache / own_folder)
    return Bucket(location, config.store.endpoint, config.timing.model_timeout_s)


def _model(config: Config, default_name: str) -> Model:
    from sdcp.adapters.triton import TritonModel  # slow to import, and only two roles need it

    triton = required(config.triton, "triton")
    name = triton.model or default_name
    return TritonModel(triton.address, name, triton.tls, config.timing.model_timeout_s)


def _lookup(config: Config) -> Model:
    from tokenizers import Tokenizer

    from sdcp.cluster.checkpoints import fetch

    checkpoint = fetch(required(config.lookup_tokenizer, "lookup_tokenizer"), weights=False)
    vocab = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).get_vocab_size()
    return LookupModel(checkpoint.tokenizer_digest, vocab)
