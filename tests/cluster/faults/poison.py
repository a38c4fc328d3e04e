"""Appended to a model.py, this makes the engine raise on any pass that holds a certain prompt."""

from sdcp_models.engine import engine

POISON = [66] * 6
_forward_all = engine.forward_all


def _forward_unless_poisoned(runner, spans, drawn=None):
    if any(span.tokens[: len(POISON)] == POISON for span in spans):
        raise RuntimeError("this pass is poisoned")
    return _forward_all(runner, spans, drawn)


engine.forward_all = _forward_unless_poisoned
