"""The conformance checks of a verifier."""

import asyncio

from sdcp.conformance.driven_session import Sessions, driven_sessions
from sdcp.conformance.rig import UNKNOWN_KEY, Map, other_than
from sdcp.conformance.suite import Suite, require, same
from sdcp.protocol.rules.draws import Purpose, seeded_draw
from sdcp.protocol.wire import problems
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action, SessionState, Verdict

suite = Suite(driven_sessions)
check = suite.check


@check("4.2", "An open session is at round 0, with d[0] over the contract's deterministic form")
async def opening(sessions: Sessions) -> None:
    session = sessions.new(sampling={"top_k": 5, "seed": 2**40}, low_ratio=0)
    state = (await session.open()).message(SessionState)
    same("epoch, round and committed", (state.epoch, state.round, state.committed), (1, 0, 0))
    same("digest", state.digest, session.digest)


@check("4.1", "A contract with an unknown key is refused")
async def unknown_contract_key(sessions: Sessions) -> None:
    (await sessions.new(**UNKNOWN_KEY).open()).problem(problems.BadContract)


@check("6.1", "A contract for another target model is refused")
async def wrong_target(sessions: Sessions) -> None:
    (await sessions.new(target=bytes(32)).open()).problem(problems.BadContract)


@check("6.5.2", "A fallback list with continue or finish is refused")
async def bad_fallback(sessions: Sessions) -> None:
    for action in (0, 4):
        (await sessions.new(fallback=[action]).open()).refusal()


@check("5.2", "Unknown keys outside the contract are ignored")
async def unknown_keys(sessions: Sessions) -> None:
    session = sessions.new()
    (await session.open(**UNKNOWN_KEY)).message(SessionState)
    await session.assign(**UNKNOWN_KEY)
    await session.play([1], **UNKNOWN_KEY)


@check("6.3", "Only the authenticated drafter of the latest assignment may propose")
async def authorisation(sessions: Sessions) -> None:
    session = sessions.new()
    first, second = session.drafter, sessions.rig.party(Role.DRAFTER, "https://second.invalid")
    (await session.open()).message(SessionState)
    (await session.propose([1])).problem(problems.NotAssigned)
    await session.assign()
    (await session.propose([1], second)).problem(problems.NotAssigned)
    disguise: Map = {"drafter": first.uri, "status": first.status(role=1)}
    (await session.propose([1], second, **disguise)).problem(problems.NotAssigned)
    session.drafter = second
    await session.assign()
    (await session.propose([1], first)).problem(problems.NotAssigned)
    await session.play([1])


@check("6.3", "A proposal of another epoch is refused")
async def fencing(sessions: Sessions) -> None:
    session = await sessions.start()
    for epoch in (0, 2):
        (await session.propose([1], epoch=epoch)).problem(problems.StaleEpoch)


@check("6.3", "A round that has a verdict gets it again, unchanged")
async def idempotency(sessions: Sessions) -> None:
    session = await sessions.start()
    position: Map = {"round": 1, "base": 0, "base_digest": session.digest}
    verdict = await session.play([1, 2])
    for tokens in ([1, 2], [3]):
        same("a replay", (await session.propose(tokens, **position)).message(Verdict), verdict)
    await session.play([1])


@check("6.3", "Concurrent proposals for one round commit once, and get one verdict")
async def atomicity(sessions: Sessions) -> None:
    session = await sessions.start()
    first, *others = await asyncio.gather(*(session.propose([1]) for _ in range(6)))
    verdict = session.follow(first, [1])
    for reply in others:
        same("a duplicate's verdict", reply.message(Verdict), verdict)
    same("the output", (await session.output()).tokens, session.text)


@check("6.3", "A wrong base, digest or round is refused, and commits nothing")
async def base_check(sessions: Sessions) -> None:
    session = await sessions.start()
    await session.play([1])
    (await session.propose([1], base=len(session.text) + 1)).problem(problems.StaleBase)
    (await session.propose([1], base_digest=bytes(32))).problem(problems.StaleBase)
    (await session.propose([1], round=3)).problem(problems.StaleBase)
    await session.play([1])


@check("6.2", "A proposal longer than m_init or m_max is refused")
async def limit(sessions: Sessions) -> None:
    session = await sessions.start()
    (await session.propose([1] * 9)).problem(problems.Limit)
    await session.assign(m_init=2)
    (await session.propose([1] * 3)).problem(problems.Limit)


@check("6.4", "Rule 1 stops at the first wrong token, and gives one text for any drafts")
async def greedy(sessions: Sessions) -> None:
    text, session = await sessions.greedy_text(), await sessions.start()
    verdict = await session.play([*text[:2], other_than(text[2]), text[3]])
    same("accepted and emitted", (verdict.accepted, verdict.emitted), (2, text[:3]))
    draft = text[3:][: min(4, verdict.m_cap)]
    same("accepted", (await session.play(draft)).accepted, len(draft))
    same("the text", session.text, text[: 4 + len(draft)])


@check("6.3", "Output ends at the first stop token, and at max_new")
async def truncation(sessions: Sessions) -> None:
    text = await sessions.greedy_text()
    for stop, max_new, length in [([text[2]], 24, text.index(text[2]) + 1), ([], 3, 3)]:
        verdict = await (await sessions.start(stop=stop, max_new=max_new)).play(text[:5])
        same("emitted and action", (verdict.emitted, verdict.action), (text[:length], 4))


@check("6.9", "A finished session takes no more proposals")
async def closed(sessions: Sessions) -> None:
    session = await sessions.start(max_new=1)
    await session.play([1])
    (await session.propose([1])).problem(problems.SessionClosed)


@check("6.7", "Output has stable indices and the epoch, and its last message is final")
async def output(sessions: Sessions) -> None:
    text, session = await sessions.greedy_text(), await sessions.start(max_new=5)
    await session.play(text[:2])
    early = await session.output(2)
    same("from, tokens and final", (early.start, early.tokens, early.final), (2, text[1:3], False))
    await session.play(text[3:4])
    late = await session.output()
    same("epoch and tokens", (late.epoch, late.tokens), (1, text[:5]))
    same("final and finish", (late.final, late.finish), (True, 4))


@check("6.5.2", "Low rounds walk the fallback list, past a self_decode that is not permitted")
async def escalation(sessions: Sessions) -> None:
    session = await sessions.start(low_rounds=2, fallback=[1, 3, 2])
    verdicts = [await sessions.miss(session) for _ in range(4)]
    await session.assign()
    verdicts += [await sessions.miss(session) for _ in range(2)]
    same("the series of actions", [int(v.action) for v in verdicts], [0, 1, 0, 2, 0, 5])
    require(verdicts[1].m_cap <= max(1, verdicts[0].m_cap // 2), "reduce did not halve m_cap")
    same("finish", (await session.output()).finish, 5)


@check("6.5.2", "R good rounds reset the position in the fallback list")
async def recovery(sessions: Sessions) -> None:
    session = await sessions.start(low_rounds=1, fallback=[1, 5])
    verdicts = [await play(session) for play in (sessions.miss, sessions.hit, sessions.miss)]
    same("the series of actions", [int(v.action) for v in verdicts], [1, 0, 1])


@check("6.5.2", "A round is low when 100a is less than low_ratio times M")
async def low_ratio(sessions: Sessions) -> None:
    text = await sessions.greedy_text()
    for m, low in [(2, 0), (3, 1)]:
        session = await sessions.start(low_ratio=50)
        verdict = await session.play([text[0], *[other_than(text[1])] * (m - 1)])
        same(f"low, after 1 of {m},", verdict.low, low)


@check("6.5.1", "m_cap grows back once rounds are no longer low", "SHOULD")
async def restoring(sessions: Sessions) -> None:
    session = await sessions.start(low_rounds=1, fallback=[1, 5])
    reduced = await sessions.miss(session)
    caps = [(await sessions.hit(session)).m_cap for _ in range(8)]
    require(max(caps) > reduced.m_cap, f"m_cap stayed at {reduced.m_cap}")


@check("6.5.2", "Self-decoding commits self_max tokens, each as a round of its own")
async def self_decoding(sessions: Sessions) -> None:
    session = await sessions.start(low_rounds=1, fallback=[3, 5], self_load=100, self_max=3)
    same("action", (await sessions.miss(session)).action, Action.SELF_DECODE)

    async def read_period() -> None:
        while len(session.text) < 4:
            tokens = (await session.output(len(session.text) + 1)).tokens
            session.advance(tokens, rounds=len(tokens))

    await sessions.rig.soon(read_period(), "three tokens were not decoded")
    state = await session.assign()
    same("round and committed", (state.round, state.committed), (4, 4))
    await sessions.hit(session)
    same("the text", session.text, (await sessions.greedy_text())[:6])


@check("6.4", "Under rule 2, a proposal without q_rows is refused")
async def q_required(sessions: Sessions) -> None:
    sessions.objects_for_rule_2()
    (await (await sessions.start(rule=2, max_new=1)).propose([1])).refusal()


@check("6.3", "Rows that cannot be fetched, or that exclude a token, commit nothing")
async def q_preconditions(sessions: Sessions) -> None:
    objects = sessions.objects_for_rule_2()
    text = await sessions.greedy_text()
    session = await sessions.start(rule=2, max_new=2, sampling={"temperature_milli": 0})
    absent = f"{objects}/conformance-absent"
    (await session.propose(text[:1], q_rows=absent)).problem(problems.QUnavailable)
    # The bad row lies past a token that is sure to be rejected, where a lazy check never looks.
    wrong = other_than(text[0])
    rows = await session.certain_rows([wrong, 1])
    (await session.propose([wrong, 2], q_rows=rows)).problem(problems.BadProposal)
    await session.play(text[:1])


@check("6.4", "Under rule 2 with a seed, acceptance follows the specified draws")
async def seeded_draws(sessions: Sessions) -> None:
    sessions.objects_for_rule_2()
    best = (await sessions.greedy_text())[0]
    for seed in range(10):
        # The temperature is so high that p is a fair coin between the two best tokens.
        sampling = {"temperature_milli": 10**7, "top_k": 2, "seed": seed}
        session = await sessions.start(rule=2, max_new=2, sampling=sampling)
        verdict = await session.play([best])
        await session.end()
        if abs((draw := seeded_draw(seed, session.id, 1, 1, Purpose.ACCEPTANCE)) - 0.5) > 0.01:
            same(f"accepted, at p = 0.5 and r = {draw:.2f},", verdict.accepted, int(draw < 0.5))
        require(verdict.accepted or verdict.emitted != [best], "the residual gave the draft token")


@check("6.6", "A policy applies from its round on, and never to a round that has passed")
async def policy(sessions: Sessions) -> None:
    sessions.objects_for_rule_2()
    text = await sessions.greedy_text()
    session = await sessions.start(rule=2, max_new=12, sampling={"top_k": 1})
    (await session.change_policy(2, temperature_milli=10**7)).message(SessionState)
    same("emitted, before the policy,", (await session.play(text[:4])).emitted, text[:5])
    (await session.change_policy(1, top_k=1)).refusal()
    await session.end()
    require(session.text != text[:12], "the text stayed greedy at a temperature of 10,000")
