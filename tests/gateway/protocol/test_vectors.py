"""Results from an independent implementation. tests/models checks its rule 2 rounds."""

import json
from pathlib import Path

import pytest

from sdcp.protocol.rules import escalation
from sdcp.protocol.rules.draws import Purpose, round_draws, seeded_draw
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import contract_digest, extend_digest, prompt_digest
from sdcp.protocol.wire.messages import Contract
from tests.gateway.protocol import samples

VECTORS = json.loads((Path(__file__).parents[2] / "vectors.json").read_bytes())


@pytest.mark.parametrize("chain", VECTORS["chains"])
def test_contract_encoding_and_digest_chain(chain):
    """Sections 4.1 and 4.2."""
    fields = dict(chain["contract"])
    for name in {"target", "tokenizer", "scope"} & fields.keys():
        fields[name] = bytes.fromhex(fields[name])
    if "drafters" in fields:
        fields["drafters"] = list(map(bytes.fromhex, fields["drafters"]))
    contract = codec.validate(Contract, fields)
    assert codec.encode(contract).hex() == chain["cbor"]
    assert contract_digest(contract).hex() == chain["contract_digest"]
    start = prompt_digest(contract, chain["prompt"])
    output = chain["output"]
    assert [extend_digest(start, output[:n]).hex() for n in range(len(output) + 1)] == chain["d"]


@pytest.mark.parametrize("draw", VECTORS["draws"])
def test_seeded_draws(draw):
    """Section 6.4."""
    place = draw["seed"], bytes.fromhex(draw["session"]), draw["round"]
    assert seeded_draw(*place, draw["i"], Purpose(draw["purpose"])) == draw["u"]
    draws = round_draws(*place, draw["i"], unseeded=None)
    assert (draws.acceptance, draws.token)[draw["purpose"]][draw["i"] - 1] == draw["u"]


@pytest.mark.parametrize("ladder", VECTORS["escalation"])
def test_escalation(ladder):
    """Section 6.5.2."""
    contract = samples.contract(**{k: v for k, v in ladder.items() if k != "rounds"})
    counters = escalation.Counters()
    for step in ladder["rounds"]:
        low = escalation.is_low(contract, step["a"], step["m"])
        action, counters = escalation.escalate(contract, counters, low, step["load"])
        assert (action, *counters) == (step["action"], step["c"], step["g"], step["j"])
