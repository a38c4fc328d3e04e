"""The native CPU engine's kinds of arithmetic. docs/models.md describes them."""

from enum import StrEnum
from hashlib import sha256


class Precision(StrEnum):
    EXACT = "exact"
    BF16 = "bf16"
    INT8 = "int8"

    def model_digest(self, weights_digest: str) -> str:
        """Return the model's digest at this precision, since each has its own distribution."""
        if self == Precision.EXACT:
            return weights_digest
        return sha256(bytes.fromhex(weights_digest) + self.encode()).hexdigest()
