"""Starts vLLM on a checkpoint, and checks it with a short trial."""

import math
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from timeit import repeat

from sdcp_models.backends.runner import LoadedModel, LoadOptions, SessionSpan, Span
from sdcp_models.backends.vllm.messages import Wishes
from sdcp_models.backends.vllm.process import VllmProcess
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.engines import (
    DEFAULT_VLLM_PYTHON,
    EngineName,
    gpus_used,
    has_recurrent_layers,
    planned_arithmetic,
    suits_batch_invariant_vllm,
)
from sdcp_models.checkpoints.heads import Head, head_in
from sdcp_models.errors import BAD_LOGITS, ModelError, first_line
from sdcp_models.hardware import gpu_index
from sdcp_models.interface.messages import GREEDY, VerifyReply
from sdcp_models.kv.block_tables import BlockTable
from sdcp_models.kv.pages import pages_for
from sdcp_models.sampling.rows import VerifyRows

# These are the defaults for vLLM's K. A recurrent layer keeps a state for each of those tokens.
_DRAFT_TOKENS, _HEAD_TOKENS, _RECURRENT_TOKENS = 16, 6, 4
_MOST_TOKENS_TRACKED = 2**24
_TRIAL_PROMPT = (11, 18, 25)
_TRIAL_TOLERANCE = 0.5
"""The error allowed at start-up in the best token's log probability."""
_TIMINGS = 3


def place(checkpoint: Checkpoint, tokenizer_size: int, options: LoadOptions) -> LoadedModel:
    head = head_in(Path(options.head), checkpoint) if options.head else None
    python = Path(options.vllm_python or DEFAULT_VLLM_PYTHON)
    wishes = _wishes(checkpoint, tokenizer_size, options, head)
    try:
        process = VllmProcess(python, _environment(options), wishes)
    except ModelError as error:
        advice = (
            f". It was loading with its {head.method} head, which --draft lookup leaves out"
            if head
            else ""
        )
        raise ModelError(first_line(error) + advice) from error
    facts = process.facts
    vocab = min(tokenizer_size, facts.vocab)
    runner = VllmRunner(process, vocab, has_head=head is not None)
    try:
        _trial(runner)
    except ModelError:
        process.close()
        raise
    # vLLM wants room for the token that it samples after each text.
    context, costs = facts.context - 1, runner.pool_costs
    # Where layers forget old tokens, the sessions' texts can be longer than the pool.
    text_tokens = costs.pool_tokens / max(1 - costs.window_share, 1e-9)
    text_tokens = min(text_tokens, max(costs.pool_tokens, facts.max_sessions * context))
    words = planned_arithmetic(
        EngineName.VLLM, facts.device, checkpoint.config(), options.engine_args
    )
    return LoadedModel(
        runner=runner,
        pool=None,
        runs_on=facts.device,
        vocab=vocab,
        context=context,
        pages_total=pages_for(max(context, min(int(text_tokens), _MOST_TOKENS_TRACKED))),
        weight_bytes=checkpoint.weight_bytes(),
        page_bytes=0,
        kv_format="vllm",
        arithmetic=(*words, facts.dtype, facts.quantization or "unquantised"),
    )


def _wishes(checkpoint: Checkpoint, vocab: int, options: LoadOptions, head: Head | None) -> Wishes:
    config, weight_bytes = checkpoint.config(), checkpoint.weight_bytes()
    usual = _HEAD_TOKENS if head else _DRAFT_TOKENS
    usual = _RECURRENT_TOKENS if has_recurrent_layers(config) else usual
    if head and head.folder != checkpoint.folder:
        weight_bytes += Checkpoint("", head.folder).weight_bytes()
    return Wishes(
        model=str(checkpoint.folder),
        flags=shlex.split(options.engine_args),
        device=options.device,
        batch_invariant=suits_batch_invariant_vllm(config),
        vocab=vocab,
        head=head.speculative_config() if head else {},
        draft_tokens=head.draft_tokens(usual) if head else usual,
        pool_bytes=int(options.kv_mb * 2**20),
        pool_share=options.kv_share,
        weight_bytes=weight_bytes // gpus_used(options.engine_args),
        others_bytes=int(options.others_mb * 2**20),
    )


def _environment(options: LoadOptions) -> dict[str, str]:
    # If bound to cores, vLLM's threads could not move aside for the drafter and the gateways.
    environment = {"VLLM_CPU_OMP_THREADS_BIND": os.getenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")}
    if options.threads:
        environment["OMP_NUM_THREADS"] = str(options.threads)
    if first := gpu_index(options.device):
        visible = os.getenv("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(first + 64))
        # CUDA reads this list up to the first GPU that does not exist.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(list(gpus)[first:])
    return environment


def _trial(runner: VllmRunner) -> None:
    """Check that our drafts reach the model, and time the head.

    A round's logprobs must be those of plain steps over the same tokens, and it must compute only
    its own tokens. vLLM promises neither, so a changed one is stopped here.
    """
    plain = _TrialSession(runner, "plain")
    expected = [plain.round([]) for _ in range(3)]
    drafting, before = _TrialSession(runner, "drafting"), runner.tokens_computed
    drafting.round([])
    wrong = expected[2].logprob_ids[-1]
    found = drafting.round([expected[1].token, wrong][: runner.process.facts.draft_tokens])
    if runner.tokens_computed - before > len(_TRIAL_PROMPT) + 3:
        raise ModelError("vLLM computes more than a round's own tokens")
    # A near tie may go either way, and the rows after it cannot be compared.
    if drafting.text[: len(_TRIAL_PROMPT) + 2] == plain.text[: len(_TRIAL_PROMPT) + 2]:
        for row, step in zip(found.logprobs(), expected[1:3], strict=False):
            logprob = dict(zip(*row, strict=True)).get(step.token, -math.inf)
            if not abs(logprob - step.logprob_values[0]) <= _TRIAL_TOLERANCE:
                raise ModelError("vLLM gives other logits for a draft than for one token at a time")
    if m := runner.head_tokens:
        runner.head_s = max(0, plain.step_s(m) - plain.step_s(0)) / m
    runner.release("plain")
    runner.release("drafting")


@dataclass
class _TrialSession:
    runner: VllmRunner
    name: str
    text: list[int] = field(default_factory=lambda: list(_TRIAL_PROMPT))
    table: BlockTable = field(default_factory=BlockTable)

    def round(self, draft: list[int], head_tokens: int = 0) -> VerifyReply:
        start, rows = self.table.synced, VerifyRows(GREEDY, draft, logprobs=20)
        span = Span(self.text[start:] + draft, start, [], len(draft) + 1)
        self.runner.run([SessionSpan(self.name, self.table, span, rows, False)], head_tokens)
        if not isinstance(verdict := rows.verdict, VerifyReply):
            raise ModelError(f"its trial failed: {BAD_LOGITS}")
        self.text += [*draft[: verdict.accepted], verdict.token]
        return verdict

    def step_s(self, head_tokens: int) -> float:
        return min(repeat(lambda: self.round([], head_tokens), number=1, repeat=_TIMINGS))
