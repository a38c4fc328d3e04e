"""Valid messages to start from."""

from sdcp.protocol.rules.session import Score, Session
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Action, Assignment, Contract, Proposal, Status

SESSION = bytes(range(16))
DRAFTER, OTHER_DRAFTER = "https://drafter-1", "https://drafter-2"
STOP, VOCAB = 2, 100


def contract(**terms):
    usual = {"target": bytes(32), "tokenizer": bytes(32), "rule": 1, "m_max": 8, "max_new": 50}
    return Contract(**usual | {"stop": [STOP], "low_rounds": 3, "fallback": [Action.FAIL]} | terms)


def assignment(session, drafter=DRAFTER, **changes):
    fields = {
        "session": session.id,
        "epoch": session.epoch,
        "contract": session.contract,
        "verifier": "https://verifier",
        "drafter": drafter,
        "prompt": session.opening.prompt,
        "round": session.round,
        "committed": len(session.output),
        "digest": session.digest,
        "m_init": session.contract.m_max,
    }
    return Assignment(**fields | changes)


def active_session(**terms):
    session = Session(SESSION, 1, Opening(contract=contract(**terms), prompt=[1, 3]))
    session.assign(assignment(session))
    return session


def proposal(session, tokens, drafter=DRAFTER, **changes):
    fields = {
        "session": session.id,
        "epoch": session.epoch,
        "round": session.round + 1,
        "drafter": drafter,
        "base": len(session.output),
        "base_digest": session.digest,
        "tokens": tokens,
        "status": Status(instance=drafter, role=1, load=0, queue=0, ttl_ms=1000),
    }
    return Proposal(**fields | changes)


def play(session, tokens, accepted, additional=9, load=0):
    """A whole round. Returns its record."""
    message = proposal(session, tokens, session.drafter)
    assert session.admit(message, session.drafter, VOCAB) is None
    record = session.judge(message, Score(accepted, additional), load)
    session.apply(record)
    return record
