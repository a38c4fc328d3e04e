"""The process behind `sdcp draft train`. Its argument is a work folder with a job in it.

The target answers the held-out prompts, and then others until its share of the time is used. The
draft model is fine-tuned on those others for the rest of the time, or until it has seen each a few
times. The old and the new model are then loaded as a drafter loads them, and scored on the
held-out answers.
"""

import gc
import random
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Never

import torch
from tqdm import tqdm
from transformers.utils.logging import disable_progress_bar

from sdcp_models.checkpoints.checkpoint import INDEX
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.hardware import usable_cores
from sdcp_models.interface.training import JOB_FILE, TrainingJob
from sdcp_models.loading.load import load
from sdcp_models.training.answers import Answer, answer_prompts
from sdcp_models.training.distillation import Student
from sdcp_models.training.scoring import Agreement, agreement
from sdcp_models.training.work_folder import Position, WorkFolder

_ANSWERING_SHARE = 0.5
_TRAINING_SHARE = 0.95
"""The share of a training run's time at which fine-tuning stops, leaving time for the report."""
_MOST_EPOCHS = 3
_SAVE_EVERY_S = 120
_KV_MB = 4096
_GPU_KV_SHARE = 0.5
_REPORTED_DRAFT_LENGTHS = (2, 4, 8)


def train(folder: Path) -> None:
    job = TrainingJob.model_validate_json((folder / JOB_FILE).read_bytes())
    work = WorkFolder(folder)
    if not work.has_state:
        _score(job, job.draft, [])  # A model that cannot draft is refused before the long wait.
        _answer(job, work)
    answers = [work.answers[index] for index in sorted(work.answers)]
    held_out, others = answers[: job.data.held_out], answers[job.data.held_out :]
    before, device = _score(job, job.draft, held_out)
    student = Student(job.draft, device, job.data.prompts)
    epochs = _fine_tune(job, work, student, others)

    out, original = folder.parent, find_checkpoint(str(job.draft))
    student.save(out, original.exact_dtype())
    del student
    original.copy((file for file in original.text_files() if file.name != INDEX), out)
    after, _ = _score(job, out, held_out)
    tokens = sum(len(answer.ids) for answer in others)
    print(f"Trained on {len(others)} answers of {tokens} tokens in all, {epochs:.1f} times each.")
    _report(before, after, out)
    shutil.rmtree(folder)


def _answer(job: TrainingJob, work: WorkFolder) -> None:
    data, seconds = job.data, _ANSWERING_SHARE * 60 * job.minutes
    missing = [index for index in range(len(data.prompts)) if index not in work.answers]

    def goes_on() -> bool:
        """Return whether time is left, or the held-out answers and one more are incomplete."""
        is_short = any(index not in work.answers for index in range(data.held_out + 1))
        return is_short or work.elapsed_s() < seconds

    def show_and_go_on() -> bool:
        done = max(len(work.answers) / len(data.prompts), work.elapsed_s() / seconds)
        _show(bar, done, f"{len(work.answers)} of {len(data.prompts)} prompts")
        return goes_on()

    if not (missing and goes_on()):
        return
    options = {"device": job.device, "precision": data.precision, "kv_share": _GPU_KV_SHARE}
    target = load(str(job.target), kv_mb=_KV_MB, **options)
    with _progress("The target answers") as bar:
        for answer in answer_prompts(target, data, missing, show_and_go_on):
            work.add(answer)
        _show(bar, 1, f"{len(work.answers)} of {len(data.prompts)} prompts")


def _score(
    job: TrainingJob, folder: Path, answers: Sequence[Answer]
) -> tuple[Agreement, torch.device]:
    gc.collect()  # The model that was loaded last holds its memory in cycles.
    torch.cuda.empty_cache()
    drafter = load(str(folder), kv_mb=_KV_MB // 2, device=job.device, quantize=True)
    return agreement(drafter, job.data.prompts, answers), drafter.device


def _fine_tune(
    job: TrainingJob, work: WorkFolder, student: Student, answers: Sequence[Answer]
) -> float:
    """Train the student until the time or the epochs run out, and return the epochs done."""
    torch.set_num_threads(usable_cores())
    position = Position()
    if work.has_state:
        state, position = work.load_state()
        student.restore(state)
    order = [
        answer
        for epoch in range(_MOST_EPOCHS)
        for answer in random.Random(epoch).sample(answers, len(answers))
    ]
    total_s = 60 * job.minutes
    # The answers may have overrun their share of a short time.
    seconds = _TRAINING_SHARE * total_s - min(work.answering_s, _ANSWERING_SHARE * total_s)
    saved_at = time.monotonic()
    started = saved_at - position.seconds
    with _progress("The drafter learns") as bar:
        while (done := max(position.answers_seen / len(order), position.seconds / seconds)) < 1:
            taken, loss = student.step(order, position.answers_seen, done)
            position = Position(position.answers_seen + taken, time.monotonic() - started)
            _show(bar, done, f"loss {loss:.3f}")
            if time.monotonic() - saved_at > _SAVE_EVERY_S:
                work.save_state(student.state(), position)
                saved_at = time.monotonic()
        _show(bar, 1, "done")
    work.save_state(student.state(), position)
    return position.answers_seen / len(answers)


def _progress(title: str) -> "tqdm[Never]":
    form = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
    every_s = 1 if sys.stderr.isatty() else 30
    return tqdm(desc=title, total=1, bar_format=form, mininterval=every_s, miniters=0)


def _show(bar: "tqdm[Never]", done: float, detail: str) -> None:
    bar.set_postfix_str(detail, refresh=False)
    bar.update(min(done, 1) - bar.n)


def _report(before: Agreement, after: Agreement, out: Path) -> None:
    print(f"On {len(before.matches)} held-out prompts, with {before.tokens} tokens of answers:")
    print(f"{'':32}{'before':>8}{'after':>8}")
    print(f"{'First choices accepted':32}{before.share:8.1%}{after.share:8.1%}")
    for m in _REPORTED_DRAFT_LENGTHS:
        old, new = before.tokens_per_pass(m), after.tokens_per_pass(m)
        print(f"{f'Tokens a pass, with {m} drafted':32}{old:8.2f}{new:8.2f}{new / old - 1:+8.1%}")
    if after.share > before.share:
        print(f"The model is in {out}. Pass that folder as --draft.")
    else:
        print(f"The model is in {out}, but it is no better. Give it more prompts or more time.")


if __name__ == "__main__":
    disable_progress_bar()  # type: ignore[no-untyped-call]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        train(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    except (ModelError, OSError) as error:
        sys.exit(f"sdcp: {error}")
