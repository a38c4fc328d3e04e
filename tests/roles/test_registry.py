"""Which of two statuses of one instance a router believes."""

from random import Random

from sdcp.ports import Entry
from sdcp.protocol import codec
from sdcp.roles.node import Node
from sdcp.roles.router.registry import Registry, StoredStatus
from tests.frontend.stand_ins import verifier


async def test_a_late_copy_from_the_store_does_not_undo_a_withdrawal(monkeypatch):
    clock, status = [100.0], verifier()
    monkeypatch.setattr("sdcp.roles.router.registry.now", lambda: clock[0])
    node = Node("https://router", None, Random(0))
    registry = Registry(node, None, "instances/")
    copy = Entry("instances/verifier", codec.encode(StoredStatus(status=status)), 1)

    registry.report(status.model_copy(update={"ttl_ms": 0}))
    clock[0] += 0.1
    registry.observe(copy, fresh=True)
    assert registry.alive() == []

    # The instance has come back, and reaches only another router.
    clock[0] += node.timing.status_ttl_s
    registry.observe(copy, fresh=True)
    assert registry.alive() == [status]
