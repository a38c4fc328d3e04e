"""The values that routers keep in etcd: each session's placement and each instance's status."""

from sdcp.protocol.extensions.resources import Memo
from sdcp.protocol.stored.records import Fence, Stored
from sdcp.protocol.wire.messages import ActionCode, Bytes16, Hash32, Status, Uint, Uri


class StoredStatus(Stored):
    status: Status


class Placement(Stored):
    """The verifier and the drafter that a session is assigned to, and its state at the routers."""

    epoch: Uint
    verifier: Uri
    verifier_boot: Bytes16 | None = None
    drafter: Uri | None = None
    drafter_boot: Bytes16 | None = None
    assign_seq: Uint = 0
    identity: Hash32 | None = None
    """The model identity that a verifier must report in order to take this session over."""
    speculate: bool
    memo: Memo | None = None
    group: Bytes16 | None = None
    stored: bool | None = None
    """Whether the ended session goes to the object store, or None if its request did not say."""
    suspended: bool | None = None
    """Whether the session is suspended: nobody reads it, so no instance holds it."""
    counted: Uint | None = None
    """The output tokens that a front end had charged for when it stopped reading."""
    cancelled: bool = False
    finish: ActionCode | None = None

    @property
    def is_at_rest(self) -> bool:
        return bool(self.suspended) or self.finish is not None

    @property
    def fence(self) -> Fence:
        return Fence(epoch=self.epoch, owner=self.verifier, identity=self.identity)

    @property
    def instances(self) -> list[tuple[str, bytes | None]]:
        """The URI and the boot id of the session's verifier, and of its drafter if it has one."""
        drafter = [(self.drafter, self.drafter_boot)] if self.drafter else []
        return [(self.verifier, self.verifier_boot), *drafter]
