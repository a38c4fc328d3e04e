"""A model's identity: everything that decides its logits.

The spec's contract names a target by its weights. The same weights give other logits under another
configuration, such as another rotary base, and in other arithmetic, such as bf16 on a GPU beside
float32 on a CPU. So a verifier also reports those two, and one digest of all three. Front ends ask
for that digest, routers keep a session within it, and the session's fence records it.
"""

from hashlib import sha256

from sdcp.protocol.wire.messages import Status
from sdcp_models.interface.messages import InfoReply


def with_identity(status: Status, info: InfoReply) -> Status:
    if not info.configuration:
        return status
    digest, arithmetic = bytes.fromhex(info.configuration), info.arithmetic.split()
    identity = sha256(info.model + digest + " ".join(arithmetic).encode()).digest()
    return status.model_copy(
        update={"identity": identity, "configuration": digest, "arithmetic": arithmetic}
    )
