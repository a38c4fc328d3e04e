"""Sessions at a real verifier, for benchmarks that play their router and their drafter."""

import os

from sdcp.protocol.wire.messages import Assignment, Contract, Proposal, SessionOpen, Status
from sdcp.roles.commit_log import CommitLogs

DRAFTS = 4
DRAFTER = "https://drafter.invalid"
STATUS = Status(instance=DRAFTER, role=1, load=0, queue=0, ttl_ms=1000)


async def open_session(as_router, prompt, **limits):
    """Open a greedy session of an empty model, name its drafter, and return its state."""
    models = {"target": bytes(32), "tokenizer": bytes(32)}
    contract = Contract(**models, rule=1, m_max=DRAFTS, fallback=[5], **limits)
    session = os.urandom(16)
    terms = {"session": session, "epoch": 1, "contract": contract, "prompt": prompt}
    log = CommitLogs(None, "local").reference(session)
    state = await as_router.open(SessionOpen(**terms, commit_log=log))
    peers = {"verifier": as_router.uri, "drafter": DRAFTER}
    position = {"round": 0, "committed": 0, "digest": state.digest}
    return await as_router.assign(Assignment(**terms, **peers, **position, m_init=DRAFTS))


def proposal_after(state, tokens):
    """Build the proposal that follows a session's state or its last verdict."""
    return Proposal(
        session=state.session,
        epoch=1,
        round=state.round + 1,
        drafter=DRAFTER,
        base=state.committed,
        base_digest=state.digest,
        tokens=tokens,
        status=STATUS,
    )
