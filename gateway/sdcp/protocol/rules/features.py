"""Feature negotiation: the features that a session needs, and those that an instance offers.

An engine names its own features, such as its acceptance rules. The names here are the gateway's.
"""

from collections.abc import Collection, Iterable

from sdcp.protocol.stored.records import Opening
from sdcp.protocol.wire.messages import Rule, Status
from sdcp_models.interface.features import (
    GRAMMAR,
    LOGPROBS,
    PROCESSORS,
    PROMPT_LOGPROBS,
    rule_feature,
)

BACKGROUND = "background"
"""The verifier keeps a session running while nobody reads its output."""

SELF_DECODE = "self-decode"
"""The verifier decodes without a drafter when a router asks it to."""

STANDBY = "standby"
"""A drafter can stay assigned while the verifier decodes alone. Both instances must list this."""

SUMMARY = "summary"
"""The verifier reports on all its sessions in one message."""

PROPOSES_TREES = "proposes-trees"
"""The drafter can add branches to its proposals."""

IN_MEMORY = "in-memory"
"""The verifier publishes no KV pages of a session that has the option `in_memory`."""

PACKED_LOGS = "packed-logs"
"""The verifier can take over a commit log that has packed records. It also opens an ended session
of any model, so that its output can be read when that model's verifiers are gone.
"""

_OF_THE_SPEC = (rule_feature(Rule.GREEDY), rule_feature(Rule.SAMPLING))


def offered_by(status: Status) -> Collection[str]:
    """Return an instance's features: the spec's two acceptance rules, if it lists none."""
    return _OF_THE_SPEC if status.features is None else status.features


def missing_for(
    opening: Opening, offered: Collection[str], speculate: bool = True, packed: bool = False
) -> list[str]:
    """Return the features that a verifier needs for this session and does not offer."""
    processors = opening.options.processors
    needed = {
        rule_feature(opening.contract.rule): True,
        LOGPROBS: opening.options.logprobs is not None,
        BACKGROUND: opening.options.background,
        SELF_DECODE: not speculate,
        IN_MEMORY: bool(opening.options.in_memory),
        PACKED_LOGS: packed,
        PROCESSORS: processors is not None,
        GRAMMAR: processors is not None and processors.grammar is not None,
        PROMPT_LOGPROBS: bool(opening.options.prompt_logprobs),
    }
    return [name for name, is_needed in needed.items() if is_needed and name not in offered]


def is_named_in(drafter: Status, digests: Iterable[bytes] | None) -> bool:
    """Return whether a drafter's model is in `digests`. No list, or no digest, means yes."""
    return digests is None or drafter.model is None or drafter.model in digests


def suits(drafter: Status, verifiers: Iterable[Status]) -> bool:
    """Return whether a drafter has the tokenizer or the vocabulary of any of these verifiers.

    Fine-tunes often save their base's tokenizer again, which changes only its file's digest.
    """
    own = {drafter.tokenizer, drafter.vocabulary} - {None}
    return any(own & {verifier.tokenizer, verifier.vocabulary} for verifier in verifiers)
