"""The names by which an engine says what it can do.

A verifier passes its engine's list on in its status, and a router gives a session only to a
verifier that lists everything the session needs. They are plain strings so that a gateway can
pass on a name that it does not know.
"""

LOGPROBS = "logprobs"

PROCESSORS = "logits-processors"
"""The engine takes `prepare` requests, and applies their bias, penalties, min-p and min_tokens."""

GRAMMAR = "grammar"
"""It also follows their grammars."""

PROMPT_LOGPROBS = "prompt-logprobs"
"""It takes verify requests with the rule ACCEPT_ALL."""

DRAFT_TREES = "draft-trees"
"""It takes verify requests with `branches`."""


def rule_feature(rule: int) -> str:
    """The engine applies this acceptance rule."""
    return f"rule-{rule}"


FIRST_RELEASE_FEATURES = (*map(rule_feature, (1, 2, 65280)), LOGPROBS)
"""What an engine can do if it lists nothing, as those of release 0.2.0 do."""
