"""The conformance suite against our roles, whole and deliberately broken."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sdcp.conformance import drafter, router, verifier
from sdcp.conformance.rig import Rig
from sdcp.protocol.rules import escalation, session
from sdcp.protocol.rules.draws import Purpose, seeded_draw
from sdcp.protocol.wire.identifiers import Peer
from sdcp.protocol.wire.messages import Action, Verdict
from sdcp.protocol.wire.problems import Problem
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.drafter import proposer
from sdcp.roles.router.instances import registry
from sdcp.roles.verifier import target_sequence
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime.node import now
from tests.simulation.fakes.loop import Process
from tests.simulation.fakes.models import TARGET, TOKENIZER, VOCAB
from tests.simulation.scenario import session_request
from tests.simulation.stories import ask, story
from tests.simulation.world import Machine, SimulatedTransport, World

SUITES = {"verifier": verifier.suite, "drafter": drafter.suite, "router": router.suite}


class WithPaths(SimulatedTransport):
    async def send(self, base_uri, request, timeout_s):
        if base_uri.endswith("/objects"):
            request = replace(request, path=f"objects/{request.path}")
        return await super().send(base_uri.removesuffix("/objects"), request, timeout_s)


def outcomes(role):
    world = World(0)
    # The suite must find the faults by itself.
    world.referee = world.database._on_put = Mock()

    @asynccontextmanager
    async def listen(part, handle):
        machine = Machine(f"played-{part}", len(world.by_uri))
        machine.gateway, machine.process = SimpleNamespace(handle=handle), Process(machine.uri)
        world.by_uri[machine.uri] = machine
        yield machine.uri
        world.kill(machine)

    async def start_session():
        with suppress(Problem):
            await ask(world, session_request(world.rng, 30))

    async def main():
        await asyncio.sleep(1)
        rig = Rig(
            url=getattr(world, f"{role}s")[0].uri,
            transport_of=lambda part, uri: WithPaths(world, Peer(uri, part)),
            listen=listen,
            timeout_s=10,
            target=TARGET,
            tokenizer=TOKENIZER,
            vocab=VOCAB,
            commit_log="etcd://simulated/sessions/{id}",
            objects=f"{world.cache.uri}/objects",
            router=world.routers[0].uri,
            start_session=start_session,
        )
        return [result async for result in SUITES[role].run(rig)]

    return {r.check: (r.outcome, r.detail) for r in world.run(main()) if r.outcome != "pass"}


@pytest.mark.parametrize("role", SUITES)
def test_our_roles_pass_every_check(role):
    assert outcomes(role) == {}


def altered(owner, name, change):
    """A patch whose `change` is given the original, and then its arguments."""
    original = getattr(owner, name)
    return owner, name, lambda *args, **options: change(partial(original), *args, **options)


def believes_the_message(admit, self, proposal, sender, vocab):
    return admit(self, proposal, proposal.drafter, vocab)


def forgets_verdicts(admit, self, *args):
    self._verdicts.clear()
    return admit(self, *args)


def shifts_the_draws(draws, seed, session_id, round_, *args):
    return draws(seed, session_id, round_ - 1, *args)


async def overlooks(action, propose, *args):
    verdict = await propose(*args)
    return verdict.model_copy(update=action(verdict))


async def gives_up(_, node, send):
    return await send(5)


async def tells_the_drafter_only(_, self, assignment):
    return await self.state(assignment.session)


def never_stops(verdict: Verdict):
    return {"action": Action.CONTINUE}


BROKEN = {
    "verifier": [
        ("authorisation", altered(session.Session, "admit", believes_the_message)),
        ("idempotency", altered(session.Session, "admit", forgets_verdicts)),
        ("truncation", (session.Session, "_truncate", lambda s, t: (t, len(t) >= s.remaining))),
        ("opening", (session, "prompt_digest", lambda *_: bytes(32))),
        ("escalation", (escalation, "may_self_decode", lambda *_: True)),
        ("q_preconditions", (QRows, "check", lambda *_: None)),
        ("seeded_draws", altered(target_sequence, "round_draws", shifts_the_draws)),
    ],
    "drafter": [
        ("switching", altered(VerifierClient, "propose", partial(overlooks, never_stops))),
        ("limit", altered(VerifierClient, "propose", partial(overlooks, lambda _: {"m_cap": 8}))),
        ("retrying", altered(proposer, "until_answered", gives_up)),
    ],
    "router": [
        ("expiry", (registry, "_expiry", lambda status: now() + 1000 * status.ttl_ms)),
        ("assigning", altered(VerifierClient, "assign", tells_the_drafter_only)),
    ],
}


@pytest.mark.parametrize(
    ("role", "check", "patch"),
    [pytest.param(role, *case, id=case[0]) for role, cases in BROKEN.items() for case in cases],
)
def test_a_broken_role_fails_the_check_of_its_fault(monkeypatch, role, check, patch):
    monkeypatch.setattr(*patch)
    found = outcomes(role)
    assert found.get(check, ["pass"])[0] == "fail", found


@story()
async def test_drafter_and_verifier_share_no_draw(world):
    request = session_request(world.rng, 30, 1000, seed=7, rule=2)
    await ask(world, request)

    def draws_at(machine, *names):
        requests = [request for batch in machine.server.batches for request in batch]
        return [draw for r in requests for name in names for draw in getattr(r, name, ())]

    drafters = draws_at(world.drafters[0], "draws")
    verifiers = draws_at(world.verifiers[0], "accept_draws", "token_draws")
    places = product(range(31), range(18), Purpose)
    derived = {seeded_draw(7, request.session, *place) for place in places}
    assert min(len(drafters), len(verifiers)) > 10
    assert derived.isdisjoint(drafters)
    assert derived.issuperset(verifiers)


def test_the_table_of_requirements_names_tests_that_exist(pytestconfig):
    root = pytestconfig.rootpath
    table = (root / "docs/conformance.md").read_text().partition("| Section |")[2]
    source = "".join(file.read_text() for file in (root / "tests").rglob("test_*.py"))
    known = set(re.findall(r"def (test_\w+)", source))
    known |= {f"{role}:{r.check}" for role, suite in SUITES.items() for _, r in suite.checks}
    named = set(re.findall(r"`(test_\w+|\w+:\w+)`", table))
    assert len(named) > 30
    assert named <= known
