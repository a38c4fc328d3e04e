"""A quick share of `make simulate`, and proof that the simulation can tell right from wrong."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.pages import Seal
from sdcp.protocol.stored.records import PolicyChange
from sdcp.roles.commit_log import LogWriter
from sdcp.roles.router.instances.selection import Selection
from sdcp.roles.verifier.commit import Committer
from sdcp.roles.verifier.speculative_rounds import SpeculativeRounds
from sdcp.roles.verifier.target_sequence import TargetSequence
from tests.simulation import faults
from tests.simulation.fakes.store import Database
from tests.simulation.referee import Violation
from tests.simulation.scenario import simulate


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_seeds_are_safe_and_finish(first):
    traces = {simulate(seed) for seed in range(first, first + 40)}
    assert len(traces) == 40


def test_a_seed_replays_exactly_in_another_process():
    for seed in (3, 10):
        replay = subprocess.run(
            [sys.executable, "-m", "tests.simulation", "--seed", str(seed)],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
            capture_output=True,
            text=True,
            check=True,
        )
        assert replay.stdout.splitlines()[-1] == f"trace {simulate(seed):08x}"


def only_faults(monkeypatch, *kinds):
    """Among all the others, a rare bug takes a hundred seeds or more to show."""
    monkeypatch.setattr(faults, "_FAULTS", kinds)


def release_before_append(monkeypatch):
    async def commit(self, make_record):
        async with self.lock:
            self.check_not_fenced()
            if record := make_record():
                self._release(record)
                await self.writer.append(record)
            return record

    monkeypatch.setattr(Committer, "commit", commit)


def no_epoch_guard(monkeypatch):
    transact = Database.transact

    def unguarded(self, guards, writes):
        if (
            len(writes) == 1
            and "/records/" in writes[0].key
            and transact(self, guards[1:], []).succeeded
        ):
            guards = []
        return transact(self, guards, writes)

    monkeypatch.setattr(Database, "transact", unguarded)


def replay_draws_again(monkeypatch):
    verify = SpeculativeRounds.verify

    async def redraw(self, proposal, sender):
        if not (replay := self._admit(proposal, sender)):
            return await verify(self, proposal, sender)
        session, twin = self._session, TargetSequence(self._verifier, self._committer, False)
        twin._sequence.tokens = session.opening.prompt + session.output[: replay.committed - 1]
        token = (await twin.score(replay.round, session.sampling(replay.round))).token
        return replay.model_copy(update={"emitted": [*replay.emitted[:-1], token]})

    monkeypatch.setattr(SpeculativeRounds, "verify", redraw)
    only_faults(monkeypatch, faults._lose_verdicts)


def policy_forgotten_in_failover(monkeypatch):
    rebuild = Session.__init__

    def forgetful(self, session_id, epoch, opening, records=()):
        rounds = [record for record in records if not isinstance(record, PolicyChange)]
        rebuild(self, session_id, epoch, opening, rounds)

    monkeypatch.setattr(Session, "__init__", forgetful)
    only_faults(monkeypatch, faults._crash_everything)


def unknown_append_taken_for_success(monkeypatch):
    append = LogWriter.append

    async def hopeful(self, *records):
        task = asyncio.create_task(append(self, *records))
        await asyncio.wait([task], timeout=0.4)
        if task.done():
            task.result()

    monkeypatch.setattr(LogWriter, "append", hopeful)
    only_faults(monkeypatch, faults._lose_etcd)


def pages_taken_on_trust(monkeypatch):
    monkeypatch.setattr(Seal, "_mac", lambda *_: b"")
    only_faults(monkeypatch, faults._damage_the_cache, faults._crash_everything)


def failover_by_weights_alone(monkeypatch):
    def successors(self, needs, placed):
        return self.verifiers(replace(needs, identity=None), placed)

    monkeypatch.setattr(Selection, "successors", successors)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (release_before_append, "released before its append"),
        (no_epoch_guard, "a fenced verifier appended|a record was overwritten"),
        (failover_by_weights_alone, "crossed to another identity"),
        (replay_draws_again, "differs from the one in the log"),
        (policy_forgotten_in_failover, "the policy was not applied"),
        (pages_taken_on_trust, "not the t|wrong logprobs|policy was not applied"),
        (unknown_append_taken_for_success, "released before its append|an early final output"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(Violation, match=complaint) as caught:
        list(map(simulate, range(400)))
    assert "Replay it: python -m tests.simulation --seed" in caught.value.__notes__[0]
