"""The names and the stored format of KV pages. docs/storage.md describes both."""

import hmac

import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from sdcp.protocol.wire.messages import Contract
from sdcp.protocol.wire.problems import Malformed

_VERSION = bytes([1])


def scope_of(contract: Contract, session: bytes) -> str:
    """Return the scope in which a session shares KV pages. By default it shares with no other."""
    return (contract.scope or session).hex()


class Seal:
    """A key that names and signs KV pages, so that nobody else can forge one or guess its text."""

    def __init__(self, secret: bytes, model: bytes, kv_format: str) -> None:
        text = b"SDCP-PAGE-1\0" + model + kv_format.encode()
        self._key = hmac.digest(secret, text, "sha256")

    def object_name(self, page: bytes) -> str:
        return blake3(b"\0" + page, key=self._key).hexdigest()

    def close(self, page: bytes, content: bytes | memoryview) -> bytes:
        tensors = {"kv": content, "mac": self._mac(page, content), "v": _VERSION}
        return save({name: np.frombuffer(data, np.uint8) for name, data in tensors.items()})

    def open(self, page: bytes, body: bytes) -> bytes:
        try:
            # The tensors are read as bytes, since NumPy refuses some shapes.
            tensors = dict(deserialize(body))  # type: ignore[no-untyped-call]
            content, mac, version = (bytes(tensors[name]["data"]) for name in ("kv", "mac", "v"))
        except (SafetensorError, KeyError) as error:
            raise Malformed(f"it is cut short or garbled: {error}") from error
        if version != _VERSION or not hmac.compare_digest(mac, self._mac(page, content)):
            raise Malformed("it does not match its digest")
        return content

    def _mac(self, page: bytes, content: bytes | memoryview) -> bytes:
        return blake3(b"\1" + page, key=self._key).update(content).digest()
