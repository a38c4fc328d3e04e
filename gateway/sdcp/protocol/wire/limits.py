"""The size limits of one message or cache object. docs/security.md lists every limit."""

from typing import Final

MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_OBJECT_BYTES: Final = 64 << 20
MAX_RECORD_BYTES: Final = 1400 << 10  # An opening must fit in one etcd request, of 1.5 MiB.
MAX_DEPTH: Final = 16
MAX_ITEMS: Final = 8192  # This bounds the CBOR items of a message that holds no prompt.
MAX_TOKENS: Final = 1 << 20
MAX_LOOKUP_NAMES: Final = 4096
MAX_CONTRACT_ENTRIES: Final = {"stop": 4096, "drafters": 4096, "fallback": 65536}
