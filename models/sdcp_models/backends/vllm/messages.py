"""What the Triton model and vLLM's process send each other. No logit is among it."""

import copyreg
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sdcp_models.interface.messages import Refusal, SamplingParams, SparseRows, VerifyReply
from sdcp_models.sampling.rows import VerifyRows

_MOST_OF_A_GPU = 0.95


@dataclass
class Wishes:
    """The settings that come from the Triton model's parameters. vLLM's flags override them."""

    model: str
    flags: list[str]
    device: str
    batch_invariant: bool
    vocab: int
    """The tokenizer's size. Logits past it are padding."""
    head: dict[str, str]
    """The `method` and `model` of vLLM's speculative config, which is empty without a head."""
    draft_tokens: int
    """The most drafted tokens of one session in one step, which is vLLM's K."""
    pool_bytes: int
    pool_share: float
    """The KV pool's share of a GPU's spare memory. With 0, `pool_bytes` sizes the pool."""
    weight_bytes: int
    """The size of the weights on each GPU."""
    others_bytes: int

    def memory_flags(self, gpu_bytes: int | None) -> dict[str, Any]:
        if gpu_bytes is None:
            return {"kv_cache_memory_bytes": self.pool_bytes}
        if not self.pool_share:
            # Even with a pool of a given size, vLLM insists that this share of the GPU is free.
            return {"kv_cache_memory_bytes": self.pool_bytes, "gpu_memory_utilization": 0.01}
        spare = max(0, gpu_bytes - self.weight_bytes - self.others_bytes)
        share = (self.weight_bytes + self.pool_share * spare) / gpu_bytes
        return {"gpu_memory_utilization": min(share, _MOST_OF_A_GPU)}


class CacheGroup(NamedTuple):
    """Layers that share a block table. All groups take their blocks from one pool."""

    block_tokens: int
    window_tokens: int | None = None
    state_blocks: int | None = None
    """The blocks that each request holds, if the group's size does not grow with the text."""


class Facts(NamedTuple):
    device: str
    dtype: str
    quantization: str | None
    context: int
    vocab: int
    batch_tokens: int
    max_sessions: int
    draft_tokens: int
    blocks: int
    groups: list[CacheGroup]


class Ask(NamedTuple):
    """Keep `keep` tokens of the session's text, add `tokens`, and judge the draft in `rows`."""

    session: str
    scope: str | None
    keep: int
    tokens: list[int]
    known: int
    """The number of leading tokens whose KV the engine believes vLLM to have."""
    rows: VerifyRows | None
    most_lost: int | None
    """Compute nothing if vLLM lacks more than this many of the `known` tokens."""


class Answer(NamedTuple):
    verdict: VerifyReply | Refusal | None
    head_draft: list[int]
    lost: int


def _flattened(rows: VerifyRows) -> tuple[Any, ...]:
    """Pickle the rows as built-in values, since their classes and arrays are slow to pickle."""
    params, q = rows.sampling, rows.q
    return _rebuilt, (
        params and (params.temperature, params.top_k, params.top_p),
        q and (q.lengths, np.asarray(q.ids, "i4").tobytes(), np.asarray(q.probs, "f4").tobytes()),
        *(rows.rule, rows.guesses, rows.draws, rows.noise_keys, rows.edits),
        *(rows.accept_draws, rows.logprobs),
    )


def _rebuilt(params: Any, q: Any, *others: Any) -> VerifyRows:
    rule, guesses, draws, noise_keys, edits, accept_draws, logprobs = others
    q = q and SparseRows(q[0], np.frombuffer(q[1], "i4"), np.frombuffer(q[2], "f4"))
    params = params and SamplingParams(*params)
    return VerifyRows(rule, guesses, params, draws, noise_keys, edits, accept_draws, q, logprobs)


copyreg.pickle(VerifyRows, _flattened)
