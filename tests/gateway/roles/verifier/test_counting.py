"""The counters of proposals are exact whenever the metrics are read."""

from collections import Counter

from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action, Verdict
from sdcp.roles.verifier.journal import count_round, report_proposals
from sdcp.runtime import metrics

PREFIX = "sdcp_spec_decode_num_"


def read():
    report_proposals()
    families = [family for group in metrics.OF_ROLE[Role.VERIFIER] for family in group.collect()]
    return Counter(
        {
            (sample.name.removeprefix(PREFIX), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
            if sample.name.startswith(PREFIX) and sample.name.endswith("_total")
        }
    )


def test_each_proposal_is_counted_once():
    before = read()
    position = {"session": bytes(16), "epoch": 1, "round": 1, "committed": 1, "digest": bytes(32)}
    advice = {"action": Action.CONTINUE, "m_cap": 2, "low": 0, "load": 0}
    for m, accepted in [(2, 1), (2, 1), (1, 0)]:
        verdict = Verdict(**position, **advice, accepted=accepted, emitted=[5] * (accepted + 1))
        count_round(Round(verdict=verdict, drafter="d", m=m, c=0, g=0, j=0))
    after = read()
    assert after == read()
    assert after - before == {
        ("drafts_total", "d"): 3,
        ("draft_tokens_total", "d"): 5,
        ("accepted_tokens_total", "d"): 2,
        ("draft_tokens_per_pos_total", "0"): 3,
        ("draft_tokens_per_pos_total", "1"): 2,
        ("accepted_tokens_per_pos_total", "0"): 2,
    }
