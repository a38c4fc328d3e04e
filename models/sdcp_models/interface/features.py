"""The names by which an engine says what it can do.

A verifier passes its engine's list on in its status, and a router gives a session only to a
verifier that lists everything the session needs. They are plain strings so that a gateway can
pass on a name that it does not know.
"""

LOGPROBS = "logprobs"


def rule_feature(rule: int) -> str:
    """The engine applies this acceptance rule."""
    return f"rule-{rule}"


FIRST_RELEASE_FEATURES = (*map(rule_feature, (1, 2, 65280)), LOGPROBS)
"""What an engine can do if it lists nothing, as those of release 0.2.0 do."""
