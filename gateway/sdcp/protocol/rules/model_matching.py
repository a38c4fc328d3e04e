"""The test of whether a verifier runs the model that a served name stands for."""

from collections.abc import Collection
from dataclasses import dataclass

from sdcp.protocol.wire.messages import Status, StatusRole


@dataclass(frozen=True, slots=True)
class Wanted:
    """A description of a model, taken from settings, a model repository or the catalogue.

    Only a running verifier knows its whole identity, since its arithmetic depends on its machine.
    So files can name the weights, the configuration and at most a part of the arithmetic.
    """

    digest: bytes
    """The digest of the model's weights, alone or with its configuration and arithmetic."""
    configurations: Collection[bytes] = ()
    """The digests under which verifiers may report the configuration, if it is known."""
    arithmetic: Collection[str] = ()
    """Words that a verifier's arithmetic must have."""

    def admits(self, status: Status) -> bool:
        if status.role != StatusRole.VERIFIER or self.digest not in (status.model, status.identity):
            return False
        if status.identity in (None, self.digest):
            return True
        is_configured_so = not self.configurations or status.configuration in self.configurations
        return is_configured_so and set(self.arithmetic) <= set(status.arithmetic or ())


def describe_model(verifier: Status) -> str:
    """Describe a verifier's model with its whole digest, which an operator can copy to settings."""
    digest = (verifier.identity or verifier.model or b"").hex()
    return f"{digest} ({' '.join(verifier.arithmetic)})" if verifier.arithmetic else digest
