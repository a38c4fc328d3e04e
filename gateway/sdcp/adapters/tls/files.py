"""The three files of one side of a mutual TLS connection."""

from pathlib import Path
from typing import NamedTuple

import grpc

from sdcp.adapters.tls import pem
from sdcp.runtime.tuning import Section

# A restarted peer is back within a second or two; gRPC's default backoff grows to two minutes.
GRPC_RECONNECT_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Keepalive also drops a connection whose data goes unacknowledged for 10 s, which we want. The
    # pings themselves are rare, because both servers punish frequent ones.
    ("grpc.keepalive_time_ms", 600_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
]


class Credentials(NamedTuple):
    ca: bytes
    cert: bytes
    key: bytes

    def for_grpc(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.cert)


def grpc_channel(address: str, credentials: Credentials | None) -> grpc.aio.Channel:
    if credentials is None:
        return grpc.aio.insecure_channel(address, GRPC_RECONNECT_OPTIONS)
    return grpc.aio.secure_channel(address, credentials.for_grpc(), GRPC_RECONNECT_OPTIONS)


class TlsFiles(Section):
    ca: Path
    cert: Path
    key: Path

    def read(self) -> Credentials:
        return Credentials(*map(pem.read, (self.ca, self.cert, self.key)))

    def grpc_credentials(self) -> grpc.ChannelCredentials:
        return self.read().for_grpc()
