"""Makes a draft model speak its target's vocabulary, so that gateways see only the one.

If the two give every ordinary token the same id, only their special tokens or their sizes differ,
and the drafter's logits serve as they are. Any other drafter works through text.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sdcp_models.backends.runner import LoadedModel, Runner, Span
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.engine.engine import Engine, Executor
from sdcp_models.interface.grammar import GrammarCompiler


def drafter_for(target: Checkpoint, own: Checkpoint, model: LoadedModel) -> Executor:
    if not own.shares_vocabulary(target):
        # This module imports transformers, which other drafters can start without.
        from sdcp_models.text_drafting.engine import TextDrafter

        return TextDrafter(target, own, model)
    vocab = target.vocab()
    if own.tokenizer_digest() != target.tokenizer_digest():
        model = replace(
            model,
            tokenizer_digest=target.tokenizer_digest(),
            vocabulary_digest=target.vocabulary_digest(),
            grammars=GrammarCompiler.of(target.tokenizer_file(), target.tokenizer_size()),
        )
    runner = (
        _Widened(model.logits_runner, model.vocab, vocab) if vocab > model.vocab else model.runner
    )
    return Engine(replace(model, runner=runner, vocab=vocab))


class _Widened:
    """A draft runner padded to the target's vocabulary. It reads extra ids, but drafts none."""

    def __init__(self, runner: Runner, own_vocab: int, vocab: int) -> None:
        self.max_rows = runner.max_rows
        self._runner = runner
        self._own_vocab = own_vocab
        self._extra = vocab - own_vocab

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        last = self._own_vocab - 1
        known = [replace(span, tokens=[min(t, last) for t in span.tokens]) for span in spans]
        logits = self._runner.forward(known, None if drawn is None else drawn.clamp(max=last))
        own = logits[:, : self._own_vocab]
        return torch.nn.functional.pad(own, (0, self._extra), value=-torch.inf)
