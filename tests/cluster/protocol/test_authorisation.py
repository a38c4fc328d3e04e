"""Every role against every resource, as the table in docs/protocol.md has them."""

import asyncio
import re
from pathlib import Path

import pytest

from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.certs import Authority
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime.ports import Request
from tests.simulation.world import World

SERVERS = ("router", "verifier", "drafter", "cache")
PAGE = (Path(__file__).parents[3] / "docs/protocol.md").read_text(encoding="utf-8")


def documented(server):
    """The roles that may call each method and path."""
    callers, current = {}, None
    for row in PAGE.partition("| Server | Resource |")[2].partition("\n\n")[0].splitlines()[2:]:
        owner, resources, roles = row.split("|")[1:4]
        current = owner.strip().lower() or current
        if current in (server, "all"):
            # In "`GET`, `DELETE x`" both methods have the one path.
            for method, path in re.findall(r"`([A-Z]+)(?=(?:`, `[A-Z]+)* ([^`?]+))", resources):
                callers[method, path.replace("{name}", "{id}")] = {r for r in Role if r in roles}
    return callers


@pytest.mark.parametrize("server", SERVERS)
def test_the_table_lacks_no_resource(server):
    world = World(0)
    world.run(asyncio.sleep(0.1))
    table = getattr(world, f"{server}s")[0].gateway.resources.table
    assert {(resource.method, resource.path) for resource in table} == documented(server).keys()


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("role", [*Role, "admin", "router,OU=operator"])
async def test_a_role_is_let_in_where_the_table_says_and_nowhere_else(cluster, server, role):
    authority = Authority(cluster.home.root / "certs/gateways")
    transport = Http2Transport(authority.issue("caller", role, "https://caller.invalid"))
    let_in = set()
    for method, path in (callers := documented(server)):
        # With no body and no such session, whoever is let in can change nothing.
        request = Request(method, path.replace("{id}", "A" * 22), {"lease_ms": "0"})
        response = await transport.send(cluster.members(server)[0].uri, request, 30)
        assert response.status < 500
        if response.status != 403:
            let_in.add((method, path))
    assert let_in == {resource for resource, roles in callers.items() if role in roles}
