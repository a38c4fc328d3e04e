"""The conformance checks of a drafter."""

from sdcp.conformance.rig import UNKNOWN_KEY
from sdcp.conformance.scripted_verifier import ScriptedVerifier, scripted_verifier
from sdcp.conformance.suite import Failed, Skipped, Suite, given, require, same
from sdcp.protocol.wire import problems
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.q_rows import QRows
from sdcp.runtime.ports import Response

suite = Suite(scripted_verifier)
check = suite.check


@check("6.2", "Each proposal extends the last verdict, and drops what that rejected")
async def following(verifier: ScriptedVerifier) -> None:
    proposal = await verifier.begin()
    for accepted in (0, 4, 1):
        verifier.judge(proposal, accepted)
        proposal = await verifier.next_proposal()


@check("6.2", "M stays within m_init, and then within each verdict's m_cap")
async def limit(verifier: ScriptedVerifier) -> None:
    verifier.m_cap = 1
    proposal = await verifier.begin()
    for verifier.m_cap, action in [(8, Action.CONTINUE), (1, Action.REDUCE)]:
        verifier.judge(proposal, 8, int(action))
        proposal = await verifier.next_proposal()


@check("6.2", "At most one proposal is outstanding")
async def one_outstanding(verifier: ScriptedVerifier) -> None:
    first = await verifier.begin()
    for later in await verifier.further_proposals():
        same("a second proposal", (later.round, later.tokens), (first.round, first.tokens))


@check("6.9", "A proposal whose verdict did not arrive is sent again")
async def retrying(verifier: ScriptedVerifier) -> None:
    first = await verifier.begin()
    verifier.answer(Response.of_problem(problems.Unavailable("try again")))
    same("the retry", (await verifier.next_proposal()).tokens, first.tokens)


@check("6.9", "A new drafter starts from the committed prefix in its assignment")
async def taking_over(verifier: ScriptedVerifier) -> None:
    verifier.text, verifier.round = [4, 6, 8, 10, 12], 2
    verifier.judge(await verifier.begin(), 0)
    await verifier.next_proposal()


@check("6.5.2", "It stops proposing after switch")
async def switching(verifier: ScriptedVerifier) -> None:
    verifier.judge(await verifier.begin(), 0, action=2)
    require(not await verifier.further_proposals(), "it proposed again")


@check("5.2", "An unknown action means fail")
async def unknown_action(verifier: ScriptedVerifier) -> None:
    verifier.judge(await verifier.begin(), 0, action=77)
    require(not await verifier.further_proposals(), "it proposed again")


@check("5.2", "Unknown keys outside the contract are ignored")
async def unknown_keys(verifier: ScriptedVerifier) -> None:
    (await verifier.assign(**UNKNOWN_KEY)).status(204)
    verifier.judge(await verifier.next_proposal(), 0, **UNKNOWN_KEY)
    await verifier.next_proposal()


@check("4.1", "A contract with an unknown key is refused")
async def unknown_contract_key(verifier: ScriptedVerifier) -> None:
    (await verifier.assign(UNKNOWN_KEY)).problem(problems.BadContract)


@check("6.4", "Under rule 2, q_rows holds a distribution for each token, which can yield it")
async def q_rows(verifier: ScriptedVerifier) -> None:
    rig = verifier.rig
    objects, vocab = given(rig.objects, "--objects"), given(rig.vocab, "--vocab")
    reply = await verifier.assign({"rule": 2, "sampling": {"temperature_milli": 1000}})
    if reply.has(problems.BadContract):
        raise Skipped("it does not support rule 2")
    proposal = await verifier.next_proposal()
    reference = proposal.q_rows or ""
    require(reference.startswith(f"{objects}/"), f"q_rows is {reference!r}, not under {objects}")
    reader = rig.party(Role.VERIFIER, verifier.uri)
    rows = await reader.send("GET", objects, reference.removeprefix(f"{objects}/"))
    rows.status(200)
    try:
        QRows.from_dense(rows.response.body, vocab).check(proposal.tokens, vocab)
    except problems.BadProposal as fault:
        raise Failed(str(fault)) from fault
