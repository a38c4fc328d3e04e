"""One seed's run: clients and faults, then a healed cluster that must finish and tidy up."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from functools import partial
from random import Random

from sdcp.frontend.sessions.contracts import default_contract
from sdcp.frontend.sessions.fair_queue import FairQueue
from sdcp.frontend.sessions.reader import SessionReader, retry
from sdcp.protocol.extensions.resources import UNKNOWN_MODEL, SessionRequest
from sdcp.protocol.wire.messages import (
    M_LIMIT,
    Action,
    ContractSampling,
    Options,
    Processors,
    Sampling,
    Status,
    StatusRole,
)
from sdcp.protocol.wire.problems import BadContract, Problem
from sdcp.roles.verifier.identity import with_identity
from sdcp.rpc.peers import VerifierClient
from sdcp_models.interface.messages import InfoRequest
from tests.simulation.fakes.models import (
    ADDED_FEATURES,
    OTHER_TARGET,
    TARGET,
    TOKENIZER,
    TWIN,
    VOCAB,
    ToyServer,
    greedy,
)
from tests.simulation.faults import FAULTS_END_S, POISON, heal, inject_fault, is_poisoned
from tests.simulation.referee import engine_features_for, processor_of, require
from tests.simulation.world import LIMITS, TIMING, World

FINISH_WITHIN_S = 30
TIDY_WITHIN_S = 80
SMALL_CONTEXT = 48  # too small for about a third of the sessions
TIDINESS_CHECKED_EVERY = 10  # seeds: waiting out the retention triples a run's cost


def session_request(rng, max_new, temperature_milli=0, speculate=True, prompt_length=5, **terms):
    sampling = ContractSampling(temperature_milli=temperature_milli, seed=terms.pop("seed", None))
    contract = default_contract(TARGET, TOKENIZER, max_new, [], sampling, speculate)
    return SessionRequest(
        session=rng.randbytes(16),
        contract=contract.model_copy(update=terms),
        prompt=[rng.randrange(VOCAB) for _ in range(prompt_length)],
        speculate=speculate,
    )


@asynccontextmanager
async def reading(node, routers, request):
    """Create a session and yield its reader, as a front end does for a client."""
    reader = SessionReader(node, routers, request)
    await reader.create()
    try:
        yield reader
    finally:
        reader.abandon()


def with_options(request, **options):
    return request.model_copy(update={"options": request.options.model_copy(update=options)})


def with_prediction(request, prediction):
    """As from the front end, such a request permits the longest drafts."""
    contract = request.contract.model_copy(update={"m_max": M_LIMIT})
    return with_options(request, prediction=prediction).model_copy(update={"contract": contract})


def identity_of(verifier):
    status = Status(instance=verifier.uri, role=StatusRole.VERIFIER, load=0, queue=0, ttl_ms=0)
    return with_identity(status, verifier.server._execute(InfoRequest())).identity


def greedy_answer(request):
    text = list(request.prompt)
    for _ in range(request.contract.max_new):
        text.append(greedy(text, processor_of(request), request.contract.target))
    return text[len(request.prompt) :]


async def read_prompt_logprobs(node, routers, session):
    """Return all of a prompt's logprobs, read across failovers, and the last message."""
    logprobs = []
    while True:
        try:
            location = await routers.locate(session)
            if location.at_rest and location.finish is None:
                location = await routers.resume(session)
            verifier = VerifierClient(node.transport, location.verifier, node.timing.call_timeout_s)
            start, wait_s = len(logprobs) + 1, node.timing.output_wait_s
            if location.finish is None:
                output = await verifier.prompt_logprobs(session, start, wait_s)
            else:
                output = await routers.prompt_logprobs(session, start)
        except Problem:
            await asyncio.sleep(0.1)
            continue
        logprobs += output.logprobs
        if output.final:
            return logprobs, output


def simulate(seed, verbose=False):
    """Run one seed, and return a checksum of every message's time and path."""
    rng = Random(seed)
    drafters = [
        {"error": rng.choice([0, 0.2, 0.5, 1]), "context": rng.choice([24, 256, 256])}
        for _ in range(rng.choice([0, 1, 1, 2, 2]))
    ]
    limits = LIMITS.model_copy(update={"back_off": rng.random() < 0.5})
    world = World(
        seed,
        rng.randint(1, 3),
        verifiers := rng.randint(1, 3),
        drafters,
        limits=limits,
        caches=rng.randint(1, 2),
        twin_verifiers=rng.choice([0, 0, 1, 2]),
        other_verifiers=rng.choice([0, 0, 1, 2]),
        timing=TIMING.model_copy(update={"batch_s": rng.choice([0, 0.1, 0.3])}),
    )
    for machine in world.verifiers[1:verifiers]:
        machine.server = ToyServer(world.loop, context=rng.choice([SMALL_CONTEXT, 256]))
    for machine in world.verifiers + world.drafters:
        machine.server.pool_tokens = rng.choice([150, 10_000, 10_000])
        machine.server.fails_on = is_poisoned
    for machine in world.verifiers[1:verifiers] + world.drafters:
        lacking = rng.choice([(), (), ADDED_FEATURES, ("grammar",), ("prompt-logprobs",)])
        machine.server.features = tuple(f for f in machine.server.features if f not in lacking)
        if rng.random() < 0.4:
            machine.server.become_vllm(head_tokens=rng.choice([0, 3]))
    try:
        world.run(_scenario(world, seed % TIDINESS_CHECKED_EVERY == 0), verbose)
    except Exception as error:
        error.add_note(f"Seed {seed}. Replay it: python -m tests.simulation --seed {seed}")
        raise
    return world.network.trace


async def _scenario(world, check_tidiness):
    rng = world.rng
    clients = [asyncio.create_task(_client(world, number)) for number in range(rng.randint(2, 4))]
    faults = [asyncio.create_task(inject_fault(world)) for _ in range(rng.randint(0, 12))]
    await asyncio.sleep(FAULTS_END_S)
    for fault in faults:
        fault.result() if fault.done() else fault.cancel()
    heal(world)
    await asyncio.sleep(0)  # for the processes that it booted to start

    def all_ended():
        logs = world.referee.logs.values()
        return all(client.done() for client in clients) and all(log.ending for log in logs)

    await _eventually(all_ended, FINISH_WITHIN_S, "an answer did not finish after the faults")
    for client in clients:
        client.result()
    if check_tidiness:
        await _eventually(lambda: is_idle(world), TIDY_WITHIN_S, "something was left behind")
        await _check_stored(world)


def _is_stored(session):
    return session[0] % 3 == 0


async def _check_stored(world):
    routers = world.front_end()[1]
    for session, log in world.referee.logs.items():
        if _is_stored(session):
            output = await retry(partial(routers.output, session, 1), FINISH_WITHIN_S)
            require(output.final and output.tokens == log.tokens, "a stored answer is not its log")


async def _eventually(condition, within_s, complaint):
    for _ in range(2 * within_s):
        if condition():
            return
        await asyncio.sleep(0.5)
    require(False, complaint)


def is_idle(world):
    instances = world.verifiers + world.drafters
    return not (
        any(not re.search("/(instances|routers|secrets)/", key) for key in world.database.entries)
        or any(m.gateway.sessions() or m.server.sessions() for m in instances)
        or any(m.gateway._held.all for m in world.verifiers)
        or any(m.gateway._placements.all for m in world.routers if not m.is_lost)
        or any(len(m.gateway.publisher) for m in instances)
        or any(m.gateway._memory.leased for m in world.caches)
    )


# Clients


async def _client(world, number):
    rng = world.rng
    node, routers = world.front_end(number)
    node.every(world.timing.check_s, routers.try_failed_by_reading)
    speculate = rng.random() < 0.85
    terms = {"stop": rng.choice([[], [], [3]]), "seed": rng.choice([None, 7])}
    terms["scope"] = rng.choice([None, bytes(16), bytes(16)])
    has_two_models = world.verifiers[-1].server._digest == OTHER_TARGET
    terms["target"] = rng.choice([TARGET, OTHER_TARGET]) if has_two_models else TARGET
    if speculate:  # short periods and a long ladder, so that every action is reached
        ladder = rng.choices([Action.REDUCE, Action.SWITCH, Action.SELF_DECODE], k=40)
        terms |= {
            "low_rounds": rng.randint(1, 3),
            "self_max": rng.randint(1, 6),
            "fallback": ladder,
        }
    request = session_request(
        rng, rng.randint(1, 40), rng.choice([0, 1000]), speculate, rng.randint(1, 40), **terms
    )
    if request.contract.sampling and rng.random() < 0.3:  # section 6.4's own use of a seed
        request = request.model_copy(
            update={"contract": request.contract.model_copy(update={"rule": 2})}
        )
    shared = [place % VOCAB for place in range(rng.choice([0, len(request.prompt)]))]
    options = Options(logprobs=rng.choice([None, 0]))
    prompt = shared or request.prompt
    if rng.random() < 0.05:
        prompt = POISON + prompt[len(POISON) :]
    request = request.model_copy(update={"options": options, "prompt": prompt})
    request = _with_extensions(rng, request)
    # A front end names an identity. Another client may name only the weights, as the spec does.
    if terms["target"] == TARGET and rng.random() < 0.7:
        asked = rng.choice([m for m in world.verifiers if m.server._digest in (TARGET, TWIN)])
        request = request.model_copy(update={"identity": identity_of(asked)})
    request = request.model_copy(update={"stored": _is_stored(request.session)})
    scored_first = rng.random() < 0.5
    hang_up_after = rng.randint(1, 20) if rng.random() < 0.45 else None
    comes_back = rng.random() < 0.7
    await asyncio.sleep(rng.uniform(0.5, FAULTS_END_S - 2))
    if request.contract.rule != 1 and rng.random() < 0.6:
        node.spawn(_change_policy(world, routers, request.session))

    async def check_prompt_logprobs():
        logprobs, last = await read_prompt_logprobs(node, routers, request.session)
        whole = len(logprobs) == len(prompt) - 1
        require(whole or is_poisoned(prompt), f"the prompt's logprobs ended so: {last.reason}")

    received, accepted, scored = [], False, request.options.prompt_logprobs
    try:
        async with reading(node, routers, request) as answer:
            accepted = True
            if request.identity:
                began_on_twin = world.referee.logs[request.session].began_on_twin
                require(began_on_twin == (asked.uri in world.referee.twins), "the wrong identity")
            if scored and scored_first:
                await check_prompt_logprobs()
            async for output in answer.outputs():
                received += output.tokens
                if hang_up_after and len(received) >= hang_up_after:
                    if not comes_back:
                        return
                    output = await _come_back(world, number, answer, received)
                    break
            if scored and not scored_first:
                await check_prompt_logprobs()
    except Problem as problem:
        # Only the first verifier is sure to suit every request, and it may have been down.
        length = len(request.prompt) + request.contract.max_new
        demanding = length > SMALL_CONTEXT or engine_features_for(request.options)
        unheard_of = has_two_models and problem.code == UNKNOWN_MODEL
        unsuited = isinstance(problem, BadContract) and (demanding or unheard_of)
        require(not accepted and (problem.transient or unsuited), f"an answer failed: {problem!r}")
        return
    committed = world.referee.logs[request.session]
    require(received == committed.tokens, "the client's tokens are not the log's")
    if is_poisoned(prompt):
        require("made it fail" in output.reason, f"a poisoned answer ended so: {output.reason}")
    else:
        require(output.finish == Action.FINISH, f"an answer failed: {output.reason}")


async def _come_back(world, number, reader, received):
    """Stop reading, and later read the rest at another front end. Returns the final message."""
    rng = world.rng
    if rng.random() < 0.7:  # Otherwise the front end has died, and tells nobody.
        with suppress(Problem):
            await reader.suspend()
    await asyncio.sleep(rng.choice([0, 0.1, 1, 5]))
    node, routers = world.front_end(number)
    reader = SessionReader(node, routers, reader.request, partial(FairQueue().run, b""))
    await retry(reader.find, FAULTS_END_S + FINISH_WITHIN_S)
    outputs = [output async for output in reader.outputs()]
    again = [token for output in outputs for token in output.tokens]
    require(again[: len(received)] == received, "a resumed answer began otherwise")
    received[:] = again
    return outputs[-1]


def _with_extensions(rng, request):
    if rng.random() < 0.35:
        processors = Processors(
            frequency_penalty=rng.choice([None, 2.0]),
            logit_bias=rng.choice([None, {0: -100.0, 1: 1.5}]),
            min_tokens=rng.choice([None, 10]),
            grammar=rng.choice([None, "..5.", "7788.."]),
        )
        request = with_options(request, processors=processors)
    if rng.random() < 0.25:
        prediction = greedy_answer(request)
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(prediction) + 1)
            prediction[at : at + rng.randint(0, 4)] = rng.choices(range(VOCAB), k=rng.randint(0, 4))
        request = with_prediction(request, prediction)
    if rng.random() < 0.2:
        request = with_options(request, prompt_logprobs=True)
    return request


async def _change_policy(world, routers, session):
    await asyncio.sleep(world.rng.uniform(0.05, 0.5))
    with suppress(Problem):
        await routers.change_policy(session, Sampling(top_k=1))
        require(world.referee.logs[session].policies, "a policy was acknowledged but not logged")
