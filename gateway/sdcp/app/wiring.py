"""Joins each role to its real adapters."""

import logging
from random import SystemRandom
from urllib.parse import urlsplit

from pythonjsonlogger.json import JsonFormatter

from sdcp.adapters.etcd import EtcdStore
from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.server.monitor import Monitor
from sdcp.cluster.home import Home
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.config import Config, required
from sdcp.protocol.wire.identifiers import Role
from sdcp.roles.cache.service import Cache
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.drafter.service import Drafter
from sdcp.roles.drafter.sources.lookup import LookupModel
from sdcp.roles.router.service import Router
from sdcp.roles.verifier.service import Verifier
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Gateway, Model, Monitored, ObjectStore


def start_logging() -> None:
    """Log one JSON object a line, so that no peer's text can forge a line."""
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
    for use, files in config.mutual_tls().items():
        certificates |= {use: files.cert, f"{use}_ca": files.ca}
    await Monitor(role, gateway, certificates).listen(*Address.parse(config.metrics))


def build_node(config: Config) -> Node:
    return Node(
        uri=config.uri or config.api.url,
        transport=Http2Transport(required(config.tls, "tls")),
        rng=SystemRandom(),  # Section 6.4 of the spec wants a secure generator.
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
            return Cache(node, *_buckets(config))


def _logs(config: Config) -> CommitLogs:
    etcd = required(config.etcd, "etcd")
    store = EtcdStore(etcd.endpoints, etcd.tls, config.timing.call_timeout_s)
    return CommitLogs(store, config.name)


def _buckets(config: Config) -> tuple[ObjectStore, ObjectStore]:
    from sdcp.adapters.object_store import AnswerBucket, Bucket

    store, home = config.store, Home.from_environment
    own_folder = urlsplit(required(config.uri, "uri")).netloc.replace(":", "-")
    pages = store.location or str(home().cache / own_folder)
    answers = store.answers or store.location or str(home().root)
    access = store.endpoint, config.timing.model_timeout_s, store.ca
    return Bucket(pages, *access), AnswerBucket(answers, *access)


def _model(config: Config, default_name: str) -> Model:
    from sdcp.adapters.triton import TritonModel  # Only two roles need this slow import.

    triton = required(config.triton, "triton")
    name = triton.model or default_name
    return TritonModel(triton.address, name, triton.tls, config.timing.model_timeout_s)


def _lookup(config: Config) -> Model:
    from sdcp.cluster.models.download import fetch

    checkpoint = fetch(required(config.lookup_tokenizer, "lookup_tokenizer"), weights=False)
    tokenizer = bytes.fromhex(checkpoint.tokenizer_digest())
    return LookupModel(tokenizer, checkpoint.vocab(), checkpoint.vocabulary_digest())
