"""The contract digest (section 4.1) and the committed-prefix chain (section 4.2)."""

import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256

from sdcp.protocol.wire.codec import encode
from sdcp.protocol.wire.limits import MAX_TOKENS
from sdcp.protocol.wire.messages import Contract
from sdcp.protocol.wire.problems import Malformed, TooLarge


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f">{len(tokens)}I", *tokens)


def unpack_tokens(data: bytes) -> list[int]:
    if len(data) % 4:
        raise Malformed("a token object is an array of 4-byte integers")
    if len(data) > 4 * MAX_TOKENS:
        raise TooLarge(f"a token object holds at most {MAX_TOKENS} tokens")
    return list(struct.unpack(f">{len(data) // 4}I", data))


def contract_digest(contract: Contract) -> bytes:
    return sha256(b"SDCP-CONTRACT-1\0" + encode(contract)).digest()


def prompt_digest(contract: Contract, prompt: Sequence[int]) -> bytes:
    """Return d[0], the start of the digest chain, which covers the contract and the prompt."""
    head = b"SDCP-PREFIX-1\0" + contract_digest(contract)
    return sha256(head + pack_tokens([len(prompt), *prompt])).digest()


def extend_digest(digest: bytes, tokens: Iterable[int]) -> bytes:
    """Return the digest chain's value d[n + k], given d[n] and the next k tokens."""
    for token in tokens:
        digest = sha256(digest + token.to_bytes(4)).digest()
    return digest
