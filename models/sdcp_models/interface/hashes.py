"""The two hashes by which a gateway and an engine name a run of tokens."""

import struct
from collections.abc import Sequence
from hashlib import sha256


class PrefixHash:
    """The `prefix` of a positional request, kept up to date so that no token is hashed twice."""

    __slots__ = ("_hash", "length")

    def __init__(self) -> None:
        self.length = 0
        self._hash = sha256()

    def of(self, tokens: Sequence[int], length: int) -> str:
        """Hash `tokens[:length]`. The tokens that earlier calls covered must be unchanged."""
        if length < self.length:
            self.length, self._hash = 0, sha256()
        self._hash.update(_packed(tokens[self.length : length]))
        self.length = length
        return self._hash.hexdigest()


def page_hash(scope: str, previous: Sequence[bytes], tokens: Sequence[int]) -> bytes:
    """Hash the page that follows the pages `previous`. The hash stands for all the text so far,
    and stored pages are found by it, so it must never change.
    """
    parent = previous[-1] if previous else sha256(scope.encode(errors="surrogatepass")).digest()
    return sha256(parent + _packed(tokens)).digest()


def extend_page_hashes(
    hashes: list[bytes], scope: str, tokens: Sequence[int], page_tokens: int
) -> None:
    """Bring `hashes` up to the last whole page of `tokens`."""
    for start in range(len(hashes) * page_tokens, len(tokens) - page_tokens + 1, page_tokens):
        hashes.append(page_hash(scope, hashes, tokens[start : start + page_tokens]))


def _packed(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)
