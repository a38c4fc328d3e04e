"""Ways to see what a compiled grammar allows."""

import numpy as np


def allows(matcher, tokens):
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_walk(matcher, vocabulary, rng):
    """Tokens that the grammar allows, up to a place where it may end."""
    tokens = []
    while not matcher.is_stopped() and not (matcher.is_accepting() and rng.random() < 0.5):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
        if not len(allowed := np.flatnonzero(bits[: vocabulary.size])):
            break
        tokens.append(int(rng.choice(allowed)))
        assert matcher.consume_token(tokens[-1])
    return tokens
