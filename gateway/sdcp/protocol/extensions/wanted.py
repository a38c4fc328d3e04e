"""Which verifiers a model's name stands for."""

from collections.abc import Collection
from dataclasses import dataclass

from sdcp.protocol.wire.messages import Status, StatusRole


@dataclass(frozen=True, slots=True)
class Wanted:
    """What settings, a repository or the catalogue say of the model behind a name.

    Only a running verifier knows its whole identity, since its arithmetic depends on its machine.
    So files can name the weights, the configuration and at most a part of the arithmetic.
    """

    digest: bytes
    """The digest of a whole identity, which settles everything, or else of the weights."""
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
    """For a message that tells an operator which digest to set, so that digest is whole."""
    digest = (verifier.identity or verifier.model or b"").hex()
    return f"{digest} ({' '.join(verifier.arithmetic)})" if verifier.arithmetic else digest
