"""Fine-tunes the draft model towards the target's probabilities along the target's own answers.

Those are the only texts that a drafter is ever asked to continue. The target's top few tokens at a
position teach more than the one that it wrote, which matters when there are few answers.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sdcp_models.checkpoints.checkpoint import CONFIG
from sdcp_models.training.answers import Answer

_STEP_TOKENS = 512
"""The fewest answer tokens in one optimiser step."""
_TEMPERATURE = 0.7
"""The temperature that sharpens the target's distribution, as greedy requests take only its best.
"""
_RELATIVE_RATE = 1e-3
"""The peak learning rate, as a share of the typical weight, which can differ tenfold by model."""
_WARM_UP = 0.05
_LONG_TEXT = 1024
"""The text length past which activations are recomputed and not kept, to bound the memory."""


class Student:
    def __init__(self, folder: Path, device: torch.device, prompts: Sequence[list[int]]) -> None:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(device).train()
        self._device, self._prompts = device, prompts
        # Training the embeddings would push down every token that these few answers lack.
        self._model.get_input_embeddings().requires_grad_(False)
        self._model.get_output_embeddings().requires_grad_(False)
        self._trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        sizes = [p.detach().square().mean().sqrt() for p in self._trained.values() if p.ndim > 1]
        self._peak_rate = _RELATIVE_RATE * float(torch.stack(sizes).median())
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), betas=(0.9, 0.95), weight_decay=0, fused=True
        )

    def step(self, answers: Sequence[Answer], start: int, progress: float) -> tuple[int, float]:
        """Make one update from `answers[start:]`. Return how many answers it used, and the loss.

        `progress` runs from 0 to 1 over the whole training, and sets the learning rate.
        """
        batch, tokens = list[Answer](), 0
        while tokens < _STEP_TOKENS and start + len(batch) < len(answers):
            batch.append(answers[start + len(batch)])
            tokens += len(batch[-1].ids)
        total = 0.0
        for answer in batch:
            loss = self._loss(answer) / tokens
            loss.backward()  # type: ignore[no-untyped-call]
            total += float(loss.detach())
        torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0, error_if_nonfinite=True)
        share = min(0.1 + progress / _WARM_UP, 1 - progress)
        self._optimizer.param_groups[0]["lr"] = share * self._peak_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return len(batch), total

    def _loss(self, answer: Answer) -> torch.Tensor:
        text = self._prompts[answer.index] + answer.tokens[:-1]
        if len(text) > _LONG_TEXT:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        ids = torch.tensor([text], device=self._device)
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
            output = self._model(ids, use_cache=False, logits_to_keep=len(answer.ids))
        best = torch.tensor(answer.ids, device=self._device)
        wanted = (torch.tensor(answer.logprobs, device=self._device) / _TEMPERATURE).softmax(1)
        loss: torch.Tensor = -(wanted * output.logits[0].float().log_softmax(1).gather(1, best))
        return loss.sum()

    def state(self) -> dict[str, Any]:
        return {"weights": self._trained, "optimizer": self._optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])

    def save(self, folder: Path, dtype: str) -> None:
        self._model.to(getattr(torch, dtype)).save_pretrained(folder)
        # safetensors writes files that only their owner can read, and a server may be another user.
        for file in folder.glob("*.safetensors"):
            shutil.copymode(folder / CONFIG, file)
