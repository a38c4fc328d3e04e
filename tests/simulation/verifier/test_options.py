"""Sessions with logits processors, a prediction, or their prompt's logprobs.

The referee checks every committed token and every logprob, so these check the rest.
"""

import asyncio

import pytest
from scipy.stats import binomtest

from sdcp.frontend.sessions.contracts import LOW_ROUNDS_OF_AN_AGENT
from sdcp.protocol.wire.messages import Action, Processors
from sdcp.protocol.wire.problems import BadContract, NotFound
from sdcp.roles.drafter.sources.lookup import LookupModel
from sdcp.roles.scheduling.failures import MAX_TRIES
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    NO_TOKEN_LEFT,
    DraftRequest,
    PrepareRequest,
    VerifyRequest,
)
from tests.simulation.fakes.models import PLAIN_SAMPLING, TOKENIZER, VOCAB, ToyServer, distribution
from tests.simulation.faults import drop_feature
from tests.simulation.router.test_liveness import restart
from tests.simulation.scenario import (
    greedy_answer,
    read_prompt_logprobs,
    session_request,
    with_options,
    with_prediction,
)
from tests.simulation.stories import BACKING_OFF, GOOD, USELESS, ask, holder, rounds_of, story
from tests.simulation.world import LIMITS, TIMING


def processed(world, max_new=40, **settings):
    return with_options(session_request(world.rng, max_new), processors=Processors(**settings))


def sent(machine, kind):
    return [r for batch in machine.server.batches for r in batch if isinstance(r, kind)]


def fail_prepare_calls(machine, count):
    run, left = machine.server.run, iter(range(count))

    def failing(requests):
        if isinstance(requests[0], PrepareRequest) and next(left, None) is not None:
            return NoAnswer("the call was lost")
        return run(requests)

    machine.server.run = failing


# Processors


@story(verifiers=2, drafters=[GOOD])
async def test_a_successor_and_a_restarted_model_go_on_with_the_same_processors(world):
    request = processed(world, 100, frequency_penalty=2.0, grammar="..5.")

    async def fault():
        world.kill(await holder(world, request, "verifier"))
        for machine in world.verifiers + world.drafters:
            world.loop.call_later(1, machine.server.lose_kv)

    tokens, final = await ask(world, request, fault)
    assert (tokens, final.epoch) == (greedy_answer(request), 2)
    assert final.tally.accepted > 0.6 * len(tokens)


@story(drafters=[GOOD])
async def test_a_grammar_that_compiles_slowly_holds_up_no_other_session(world):
    world.verifiers[0].server.compile_s = 10 * TIMING.stall_s
    slow = asyncio.create_task(ask(world, request := processed(world, grammar="1.")))
    await asyncio.sleep(0.1)
    await ask(world, processed(world, frequency_penalty=1.0))
    assert not world.referee.logs[request.session].tokens
    tokens, final = await slow
    assert (len(tokens), final.epoch) == (40, 1)


@story(drafters=[GOOD])
async def test_a_session_with_no_token_left_ends_alone_and_says_why(world):
    bad = processed(world, grammar="5", logit_bias={5: -100.0})
    (_, failed), (tokens, _) = await asyncio.gather(ask(world, bad), ask(world, processed(world)))
    assert (failed.finish, len(tokens)) == (Action.FAIL, 40)
    assert (failed.code, failed.reason) == (NO_TOKEN_LEFT, "The toy has nothing to say.")


@story(drafters=[GOOD])
async def test_a_lost_prepare_call_costs_a_session_neither_its_drafter_nor_its_verifier(world):
    for machine in world.verifiers + world.drafters:
        fail_prepare_calls(machine, MAX_TRIES - 1)
    _, final = await ask(world, processed(world, frequency_penalty=1.0))
    assert (final.finish, final.epoch, len(world.referee.assignments)) == (Action.FINISH, 1, 1)


@story(drafters=[])
async def test_settings_that_a_sound_model_always_fails_on_end_their_session(world):
    fail_prepare_calls(world.verifiers[0], 10**6)
    _, final = await ask(world, processed(world, frequency_penalty=1.0))
    assert "could not prepare" in final.reason
    assert world.verifiers[0].gateway.fit()


@story(drafters=[GOOD])
async def test_a_drafter_whose_model_has_no_grammars_drafts_without_them(world):
    drafter = world.drafters[0]
    drafter.server.features = tuple(name for name in drafter.server.features if name != "grammar")
    await asyncio.sleep(1)
    _, final = await ask(world, processed(world, grammar="..5."))
    assert (final.finish, sent(drafter, PrepareRequest)) == (Action.FINISH, [])
    assert 0 < final.tally.accepted < final.tally.proposed


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_forced_tokens_keep_a_poor_drafter_drafting_and_earn_it_no_credit(world):
    _, final = await ask(world, processed(world, 240, grammar="12345."))
    assert final.tally.rounds < 50
    assert world.drafters[0].gateway.accept_milli() < 300


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("logits-processors", {"processors": Processors(min_tokens=1)}),
        ("grammar", {"processors": Processors(grammar="1.")}),
        ("prompt-logprobs", {"prompt_logprobs": True}),
        ("in-memory", {"in_memory": True}),
    ],
)
def test_a_session_goes_only_to_verifiers_with_its_feature(feature, options):
    @story(verifiers=3)
    async def check(world):
        lacking, *others = world.verifiers
        drop_feature(lacking, feature)
        await asyncio.sleep(1)
        request = with_options(session_request(world.rng, 100), **options)

        async def kill():
            world.kill(await holder(world, request, "verifier"))

        assert (await ask(world, request, kill))[1].epoch == len(world.referee.opens) == 2
        for machine in others:
            world.kill(machine)
        await asyncio.sleep(2 * TIMING.status_ttl_s)
        with pytest.raises(BadContract, match=f"every verifier .* lacks support for {feature}$"):
            await ask(world, with_options(session_request(world.rng, 5), **options))

    check()


# Predictions


def predicted(world, edit=list, **terms):
    request = session_request(world.rng, 240, **terms)
    return with_prediction(request, edit(greedy_answer(request)))


@story(drafters=[GOOD])
async def test_a_right_prediction_takes_few_rounds_and_no_draft_model(world):
    _, final = await ask(world, predicted(world))
    assert (final.tally.rounds <= 5, sent(world.drafters[0], DraftRequest)) == (True, [])


@story(verifiers=2, drafters=[USELESS])
async def test_a_new_drafter_finds_the_place_in_the_prediction_after_a_failover(world):
    request = predicted(world, lambda answer: answer[5:])

    async def fault():
        await asyncio.sleep(1)
        world.kill(await holder(world, request, "verifier"))
        restart(world, world.drafters[0])

    _, final = await ask(world, request, fault)
    last = [record for record in await rounds_of(world, request) if record.verdict.epoch == 2]
    assert (final.epoch, [r.verdict.accepted for r in last]) == (2, [r.m for r in last])


@story(drafters=[GOOD])
async def test_under_rule_2_a_predicted_token_is_accepted_with_the_targets_probability(world):
    request = session_request(world.rng, 1, temperature_milli=1000)
    request, accepted = with_prediction(request, greedy_answer(request)), 0
    for _ in range(100):
        _, final = await ask(world, request.model_copy(update={"session": world.rng.randbytes(16)}))
        accepted += final.tally.accepted
    assert not sent(world.drafters[0], DraftRequest)
    assert binomtest(accepted, 100, max(distribution(request.prompt, PLAIN_SAMPLING))).pvalue > 1e-3


@pytest.mark.parametrize("limits", [LIMITS, BACKING_OFF], ids=["always drafting", "backing off"])
def test_drafts_get_short_once_a_prediction_keeps_failing(limits):
    def spoil(answer):
        return [(t + (n > 100 and n % 6 == 0)) % VOCAB for n, t in enumerate(answer)]

    @story(drafters=[USELESS], limits=limits)
    async def check(world):
        await ask(world, request := predicted(world, spoil, low_rounds=99))
        rounds = await rounds_of(world, request)
        assert max(r.m for r in rounds) > 10
        assert max(r.m for r in rounds if r.verdict.committed > 160) <= 16

    check()


@pytest.mark.parametrize("low_rounds", [2, 99], ids=["the fallback list", "does not pay"])
def test_a_poor_draft_model_does_not_make_an_edit_outlast_itself(low_rounds):
    @story(drafters=[USELESS], limits=BACKING_OFF)
    async def check(world):
        if low_rounds == 99:
            await ask(world, session_request(world.rng, 100, low_rounds=99))
        request = predicted(world, lambda answer: answer[:40] + answer[60:], low_rounds=low_rounds)
        await ask(world, request)
        rounds = await rounds_of(world, request)
        slow = [r.verdict.committed for r in rounds if len(r.verdict.emitted) == 1]
        assert 60 <= max(position for position in slow if position < 239) <= 80
        assert any(record.drafter is None for record in rounds[1:])

    check()


@story(drafters=[GOOD])
async def test_a_prediction_outside_the_vocabulary_fails_no_answer(world):
    tokens, final = await ask(world, with_prediction(session_request(world.rng, 9), [2**64 - 1]))
    assert (len(tokens), final.finish) == (9, Action.FINISH)


@pytest.mark.parametrize("copy_starts", [40, 60, 80])
def test_an_agents_copy_is_drafted_soon_after_a_long_stretch_without_drafts(copy_starts):
    @story(drafters=[GOOD], limits=BACKING_OFF)
    async def check(world):
        world.drafters[0].server = LookupModel(TOKENIZER, VOCAB)
        restart(world, world.drafters[0])
        await asyncio.sleep(1)
        request = session_request(world.rng, copy_starts + 80, low_rounds=LOW_ROUNDS_OF_AN_AGENT)
        quotable = greedy_answer(request)[copy_starts:]
        await ask(world, request := with_options(request, quotable=quotable))
        rounds = await rounds_of(world, request)
        assert any(record.drafter is None for record in rounds[1:])
        assert sum(record.verdict.committed > copy_starts for record in rounds) < 28

    check()


# A prompt's logprobs


async def long_prompt(world, max_new):
    """Create a session whose prompt takes about five seconds to score."""
    for machine in world.verifiers:
        machine.server = ToyServer(world.loop, context=1024)
        restart(world, machine)
    await asyncio.sleep(1)
    request = session_request(world.rng, max_new, prompt_length=700)
    await world.front_end()[1].create(request := with_options(request, prompt_logprobs=True))
    return request


def chunks_scored(world):
    return sum(r.rule == ACCEPT_ALL for m in world.verifiers for r in sent(m, VerifyRequest))


@pytest.mark.parametrize("max_new", [0, 5])
def test_a_successor_scores_the_prompt_again(max_new):
    @story(verifiers=2, drafters=[])
    async def check(world):
        request = await long_prompt(world, max_new)
        world.loop.call_later(2, world.kill, await holder(world, request, "verifier"))
        logprobs, last = await read_prompt_logprobs(*world.front_end(), request.session)
        assert [place.ids for place in logprobs] == [[token] for token in request.prompt[1:]]
        assert (last.epoch, last.reason) == (2, None)

    check()


@story(drafters=[])
async def test_a_cancellation_stops_the_scoring_and_tells_its_reader(world):
    request = await long_prompt(world, 5)
    reading = asyncio.create_task(read_prompt_logprobs(*world.front_end(), request.session))
    await asyncio.sleep(1)
    await world.front_end()[1].cancel(request.session)
    before = chunks_scored(world)
    assert (await reading)[1].reason == "cancelled"
    await asyncio.sleep(1)
    assert (chunks_scored(world), world.verifiers[0].server.sessions()) == (before, 0)


@story(drafters=[])
async def test_scoring_for_a_finished_session_stops_when_nobody_reads_it(world):
    request = await long_prompt(world, 0)
    verifier = VerifierClient(world.front_end()[0].transport, world.verifiers[0].uri, 1)
    assert not (await verifier.prompt_logprobs(request.session, 1, 1)).final
    await asyncio.sleep(6)
    assert (chunks_scored(world) < 700 // 64, world.verifiers[0].server.sessions()) == (True, 0)


@story(drafters=[])
async def test_a_prompt_of_one_token_has_no_logprobs_and_a_session_must_ask_for_them(world):
    plain = session_request(world.rng, 1)
    scored = with_options(session_request(world.rng, 1, prompt_length=1), prompt_logprobs=True)
    await asyncio.gather(ask(world, plain), ask(world, scored))
    verifier = VerifierClient(world.front_end()[0].transport, world.verifiers[0].uri, 1)
    output = await verifier.prompt_logprobs(scored.session, 1, 1)
    assert (output.logprobs, output.final) == ([], True)
    with pytest.raises(NotFound, match="did not ask"):
        await verifier.prompt_logprobs(plain.session, 1, 1)
