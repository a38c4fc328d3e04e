from types import SimpleNamespace

import pytest

from sdcp.cluster.models.advice import context_notes
from sdcp.protocol.wire.messages import StatusRole


@pytest.mark.parametrize(
    ("limit", "held", "drafted", "expected"),
    [
        (None, 999, 999, []),
        (None, 500, None, ["The context is 500 tokens, where the model allows 1000"]),
        (600, 500, 500, ["The context is 500 tokens, where --max-model-len allows 600"]),
        (400, 500, 400, []),
        (None, 1000, 400, ["Drafting stops at token 400 of a text"]),
        (None, 500, 400, ["The context is 500", "Drafting stops at token 400"]),
    ],
)
def test_a_short_context_gets_a_note(limit, held, drafted, expected):
    checkpoint = SimpleNamespace(context=lambda: 1000)
    target = SimpleNamespace(max_model_len=limit, checkpoint=checkpoint, engine_args="")
    statuses = [
        SimpleNamespace(role=StatusRole.VERIFIER, context=held),
        SimpleNamespace(role=StatusRole.DRAFTER, context=drafted),
    ]
    for note, start in zip(context_notes(target, statuses), expected, strict=True):
        assert note.startswith(start)
