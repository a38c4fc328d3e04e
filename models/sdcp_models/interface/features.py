"""The names by which an engine says what it can do.

A verifier passes its engine's list on in its status, and a router gives a session only to a
verifier that lists everything the session needs. They are plain strings so that a gateway can
pass on a name that it does not know.
"""

from sdcp_models.interface.messages import GREEDY, SAMPLING, SHARED_NOISE

LOGPROBS = "logprobs"

PROCESSORS = "logits-processors"
"""The engine takes `prepare` requests, and applies their bias, penalties, min-p and min_tokens."""

GRAMMAR = "grammar"
"""The engine follows the grammar in a `prepare` request."""

PROMPT_LOGPROBS = "prompt-logprobs"
"""The engine takes verify requests with the rule ACCEPT_ALL."""

DECODE = "decode"
"""A verifier should decode without a drafter by `decode` requests, which run many rounds."""

DRAFT_TREES = "draft-trees"
"""The engine takes verify requests with `branches`."""


def rule_feature(rule: int) -> str:
    """Return the name by which an engine says that it applies this acceptance rule."""
    return f"rule-{rule}"


RULE_FEATURES = tuple(map(rule_feature, (GREEDY, SAMPLING, SHARED_NOISE)))
"""The names of the acceptance rules that all our engines apply."""
