"""Which of two statuses of one instance a router believes."""

from random import Random

import pytest

from sdcp.protocol.stored.routing import StoredStatus
from sdcp.protocol.wire import codec
from sdcp.roles.router.instances.registry import Registry
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Entry, NoAnswer
from tests.gateway.frontend.stand_ins import verifier


async def test_a_late_copy_from_the_store_does_not_undo_a_withdrawal(monkeypatch):
    clock, status = [100.0], verifier()
    monkeypatch.setattr("sdcp.roles.router.instances.registry.now", lambda: clock[0])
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


@pytest.mark.parametrize("reports", [True, False])
async def test_unanswered_calls_expire_only_an_instance_that_has_not_reported(monkeypatch, reports):
    clock, status = [100.0], verifier()
    monkeypatch.setattr("sdcp.roles.router.instances.registry.now", lambda: clock[0])
    registry = Registry(Node("https://router", None, Random(0)), None, "instances/")
    copy = Entry("instances/verifier", codec.encode(StoredStatus(status=status)), 1)
    registry.observe(copy, fresh=True)

    async def time_out():
        clock[0] += 0.1
        if reports:
            registry.observe(copy, fresh=True)
        raise NoAnswer("the call timed out")

    with pytest.raises(NoAnswer):
        await registry.call(status.instance, time_out)
    assert registry.alive() == [status] * reports
