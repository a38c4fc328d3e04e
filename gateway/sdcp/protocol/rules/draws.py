"""The verifier's random values (section 6.4)."""

import hmac
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from sdcp.protocol.wire.messages import Contract
from sdcp.protocol.wire.problems import BadContract


class Purpose(IntEnum):
    ACCEPTANCE = 0
    TOKEN = 1


@dataclass(frozen=True, slots=True)
class Draws:
    """All the uniform random numbers that a round can need, so that one model call decides it."""

    acceptance: list[float]
    token: list[float]  # `token[a]` picks the additional token after `a` accepted ones.


def seeded_draw(seed: int, session: bytes, round_: int, i: int, purpose: Purpose) -> float:
    text = b"SDCP-VERIFY-1\0" + session + struct.pack(">IIB", round_, i, purpose)
    mac = hmac.digest(seed.to_bytes(8), text, "sha256")
    return (int.from_bytes(mac[:8]) >> 11) / 2**53


def noise_keys(seed: int, first: int, count: int) -> list[int]:
    """Return the keys of the shared-noise rule's Gumbel noise at `count` indices from `first`."""
    texts = (b"SDCP-NOISE-1\0" + n.to_bytes(8) for n in range(first, first + count))
    return [int.from_bytes(hmac.digest(seed.to_bytes(8), text, "sha256")[:8]) for text in texts]


def noise_seed(contract: Contract) -> int:
    """Return the shared-noise rule's seed, which is the contract's: no policy changes it."""
    if contract.sampling is None or contract.sampling.seed is None:
        raise BadContract(f"rule {contract.rule} needs a seed")
    return contract.sampling.seed


def round_draws(
    seed: int | None, session: bytes, round_: int, m: int, unseeded: Callable[[], float]
) -> Draws:
    def series(count: int, purpose: Purpose) -> list[float]:
        return [
            unseeded() if seed is None else seeded_draw(seed, session, round_, i, purpose)
            for i in range(1, count + 1)
        ]

    return Draws(series(m, Purpose.ACCEPTANCE), series(m + 1, Purpose.TOKEN))
