"""Self-decoded rounds share appends, an ended log is folded, and both read as they were written."""

import asyncio
import zlib

import cbor2
import pytest

from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.rules.session import Score, Session
from sdcp.protocol.stored.packing import Packed
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import Role, to_base64url
from sdcp.protocol.wire.problems import Malformed, Unavailable
from sdcp.roles.commit_log import History, LogWriter
from sdcp.roles.router.placements import Placements
from sdcp.runtime.ports import Put
from tests.simulation.fakes.loop import Process
from tests.simulation.fakes.models import OTHER_TARGET
from tests.simulation.faults import drop_feature
from tests.simulation.scenario import greedy_answer, session_request, with_options
from tests.simulation.stories import GOOD, ask, holder, logs_of, story
from tests.simulation.world import TIMING, Machine

FOUR_PASSES = TIMING.model_copy(update={"batch_s": 0.33})


def entries_of(world, request):
    name = to_base64url(request.session)
    return [entry for key, entry in world.database.entries.items() if name in key]


def size(entries):
    return sum(len(entry.key) + len(entry.value) for entry in entries)


async def ask_and_wait_for_the_fold(world, request):
    tokens, last = await ask(world, request)
    before = entries_of(world, request)
    await asyncio.sleep(2 * TIMING.check_s)
    return tokens, last, before


@story(drafters=[GOOD])
async def test_a_folded_log_takes_under_a_third_of_the_bytes_and_holds_every_record(world):
    request = session_request(world.rng, 250)
    *_, before = await ask_and_wait_for_the_fold(world, request)
    after = entries_of(world, request)
    assert len(after) == 3  # the placement, the fence and the log
    assert size(after) < size(before) / 3
    history, log = await logs_of(world).read(request.session), world.referee.logs[request.session]
    assert (history.opening, history.records) == (log.opening, log.records)
    assert await logs_of(world).committed(request.session) == 250


@story(drafters=[], timing=FOUR_PASSES)
async def test_self_decoded_rounds_share_appends_but_the_first_token_waits_for_none(world):
    request = session_request(world.rng, 41, speculate=False)
    tokens, last, _ = await ask_and_wait_for_the_fold(world, request)
    assert (tokens, last.tally.rounds) == (greedy_answer(request), 41)
    _, first, *others = map(cbor2.loads, world.referee.logs[request.session].values)
    assert first["kind"] == "round"
    assert 8 <= len(others) <= 14


@story(verifiers=2, drafters=[], timing=FOUR_PASSES)
async def test_a_packed_log_fails_over_only_to_a_verifier_that_reads_it(world):
    request = session_request(world.rng, 60, speculate=False)

    async def leave_only_one_that_cannot_for_a_while():
        own = await holder(world, request, "verifier")
        (other,) = set(world.verifiers) - {own}
        drop_feature(other, "packed-logs")
        await asyncio.sleep(1)
        world.kill(own)
        await asyncio.sleep(5)
        assert world.referee.logs[request.session].epoch == 1
        world.boot(own)

    tokens, _ = await ask(world, request, leave_only_one_that_cannot_for_a_while)
    assert tokens == greedy_answer(request)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_log_of_plain_records_is_carried_on_packed_and_folded(version):
    @story(drafters=[], timing=FOUR_PASSES)
    async def check(world):
        request, logs = session_request(world.rng, 30, speculate=False), logs_of(world)
        opening = Opening(contract=request.contract, prompt=request.prompt)
        placement = Placement(epoch=1, verifier="https://gone", speculate=False)
        stored = opening.model_copy(update={"v": version})
        await Placements(logs).create(request.session, placement, stored, None)
        session = Session(request.session, 1, opening)
        writer = LogWriter(logs, request.session, History(placement.fence, opening, [], 1))
        world.by_uri[placement.verifier] = gone = Machine(Role.VERIFIER, "gone")
        gone.process = Process(placement.verifier)
        for token in greedy_answer(request)[:5]:
            session.apply(record := session.self_decoded(Score(0, token), 0))
            await writer.append(record)

        tokens, last, _ = await ask_and_wait_for_the_fold(world, request)
        assert (tokens, last.epoch) == (greedy_answer(request), 2)
        first, *values = map(cbor2.loads, world.referee.logs[request.session].values)
        kinds = [value["kind"] for value in values]
        assert (first["v"], kinds[:5], "packed" in kinds) == (version, ["round"] * 5, True)
        assert len(entries_of(world, request)) == 3

    check()


@story()
async def test_an_audit_finds_a_changed_token_in_a_folded_log(world):
    request, logs = session_request(world.rng, 20, speculate=False), logs_of(world)
    tokens, *_ = await ask_and_wait_for_the_fold(world, request)
    key = logs.folded_key(request.session)
    folded = codec.decode(Packed, world.database.entries[key].value)
    world.database._on_put = lambda *_: None

    async def faults_with(records):
        damaged = codec.encode(folded.model_copy(update={"records": records}))
        world.database.transact([], [Put(key, damaged)])
        log = await logs.read(request.session)
        return list(find_faults(request.session, log.fence, log.opening, log.records))

    first, other = (b"emitted\x81" + bytes([token]) for token in (tokens[0], tokens[0] ^ 1))
    changed = zlib.decompress(folded.records).replace(first, other, 1)
    assert await faults_with(folded.records) == []
    assert await faults_with(zlib.compress(changed)) == ["record 20 breaks the digest chain"]
    with pytest.raises(Malformed, match="damaged"):
        await faults_with(folded.records[:-9])


@story(other_verifiers=1)
async def test_an_ended_answer_is_read_after_its_model_has_gone_but_is_not_scored(world):
    plain = session_request(world.rng, 20, target=OTHER_TARGET)
    scored = with_options(session_request(world.rng, 5, target=OTHER_TARGET), prompt_logprobs=True)
    await ask(world, scored)
    tokens, *_ = await ask_and_wait_for_the_fold(world, plain)
    world.kill(world.verifiers[1])
    await asyncio.sleep(TIMING.status_ttl_s)
    await (reader := SessionReader(*world.front_end(), plain)).find()
    again = [token async for output in reader.outputs() for token in output.tokens]
    assert again == tokens == greedy_answer(plain)
    with pytest.raises(Unavailable):
        await world.front_end()[1].prompt_logprobs(scored.session, 1)


@story(other_verifiers=1)
async def test_a_running_answer_waits_for_its_own_model(world):
    request = session_request(world.rng, 60, target=OTHER_TARGET)

    async def lose_its_only_verifier_for_a_while():
        world.kill(world.verifiers[1])
        await asyncio.sleep(5)
        assert world.referee.logs[request.session].epoch == 1
        world.boot(world.verifiers[1])

    tokens, _ = await ask(world, request, lose_its_only_verifier_for_a_while)
    assert tokens == greedy_answer(request)
