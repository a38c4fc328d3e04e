"""`sdcp draft train` on tiny models."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from sdcp.cli.main import build_app
from sdcp.errors import UserError
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.interface.training import TrainingData
from sdcp_models.loading.load import load
from sdcp_models.training import __main__ as training
from sdcp_models.training.answers import answer_prompts
from sdcp_models.training.distillation import Student
from sdcp_models.training.scoring import Agreement, agreement
from tests import tiny_models
from tests.models.client import Client, speculate

TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return tiny_models.build(folder / "target"), tiny_models.build(folder / "draft", noise=0.2)


def arguments(models, folder, lines=None, count=210):
    rng = random.Random(0)
    texts = ("".join(rng.choices("abcdefgh ", k=12)) for _ in range(count))
    entries = lines or [{"prompt": text} for text in texts]
    (folder / "prompts.jsonl").write_text("\r\n".join(map(json.dumps, entries)), "utf-8-sig")
    places = {"target": models[0], "draft": models[1], "prompts": folder / "prompts.jsonl"}
    flags = [f"--{name}={value}" for name, value in (places | {"out": folder / "new"}).items()]
    return ["draft", "train", *flags, "--max-tokens=48", "--device=cpu"]


def prepare(given):
    """Run the command up to where it would become the training process."""
    with patch("os.execv"):
        return CliRunner().invoke(build_app(["draft"]), given)


def refusal(given):
    result = prepare(given)
    assert isinstance(result.exception, UserError), result.output
    return str(result.exception)


def test_a_stopped_run_goes_on_and_writes_a_better_drafter(models, tmp_path):
    given, work = arguments(models, tmp_path), tmp_path / "new/training"
    # On one core, because torch's threads would spin beside other tests.
    command = [
        "taskset",
        "-c",
        str(max(os.sched_getaffinity(0))),
        sys.executable,
        "-m",
        "sdcp",
        *given,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        while not (done := {f: f.stat().st_mtime_ns for f in work.glob("answers/*.json")}):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.01)
        first.send_signal(signal.SIGSTOP)
        assert "Another run is using" in refusal(given)
        first.terminate()
        first.send_signal(signal.SIGCONT)
        assert "The same command goes on" in first.stderr.read()
    assert "had another --max-tokens" in refusal([*given, "--max-tokens=9"])

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
        while len(list(work.glob("answers/*.json"))) < 210:
            assert second.poll() is None
            time.sleep(0.1)
        assert {file: file.stat().st_mtime_ns for file in done} == done
        report = second.stdout.read()
    assert (second.returncode, work.exists()) == (0, False)
    assert "Trained on 170 answers" in report
    assert "On 40 held-out prompts" in report
    before, after = map(float, re.search(r"with 4 drafted +(\S+) +(\S+)", report).groups())
    assert after > 1.1 * before

    digests = {find_checkpoint(str(f)).tokenizer_digest() for f in (models[0], tmp_path / "new")}
    assert len(digests) == 1
    assert "is already there" in refusal(given)


def test_fine_tuning_that_is_stopped_ends_with_the_same_weights(models, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SAVE_EVERY_S", 0)
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would walk the heap of every earlier test.
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    step, starts, digests = Student.step, [], set()

    def stopping_step(self, answers, start, progress):
        starts.append(start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return step(self, answers, start, progress)

    monkeypatch.setattr(Student, "step", stopping_step)
    for name in ("stopped", "whole"):
        (folder := tmp_path / name).mkdir()
        prepare(arguments(models, folder, count=20))
        if name == "stopped":
            with pytest.raises(KeyboardInterrupt):
                training.train(folder / "new/training")
        training.train(folder / "new/training")
        digests.add(find_checkpoint(str(folder / "new")).weights_digest())
    assert (starts[3], len(digests)) == (starts[2], 1)
    (ordinary := tmp_path / "ordinary").touch()
    assert {file.stat().st_mode for file in (folder / "new").iterdir()} == {ordinary.stat().st_mode}


def test_a_run_goes_on_with_its_own_tokens_and_may_change_its_drafter_at_first(models, tmp_path):
    given, work = arguments(models, tmp_path), tmp_path / "new/training"
    prepare(given)
    job = json.loads((work / "job.json").read_text())
    job["data"]["prompts"][0] = [1, 2, 3]  # as a template with yesterday's date would have given
    (work / "job.json").write_text(json.dumps(job))
    (work / "answers").mkdir()
    (work / "answers/0.json").touch()
    assert prepare([*given, f"--draft={models[0]}"]).exit_code == 0
    assert json.loads((work / "job.json").read_text())["data"] == job["data"]
    (work / "state.pt").touch()
    assert "had another --draft" in refusal(given)


def test_the_report_counts_the_rounds_that_speculation_takes(models):
    prompts = [list(range(start, start + 20)) for start in range(30, 40)]
    data = TrainingData(
        target="", precision="exact", max_tokens=40, stop=[], prompts=prompts, held_out=0
    )
    # The pool holds two of these texts at a time.
    target, drafter = load(str(models[0]), kv_mb=1 / 16), load(str(models[1]), kv_mb=1)
    answers = list(answer_prompts(target, data, range(10), lambda: True))
    rounds = 0
    for answer in answers:
        tiny_models.assert_greedy(models[0], prompts[answer.index], answer.tokens)
        rounds += len(speculate(Client(target), Client(drafter), prompts[answer.index], 40)[1])
    assert agreement(drafter, prompts, answers).tokens_per_pass(4) == 400 / rounds


def test_tokens_a_pass():
    matches = Agreement([[True, True, True, False, False, True]])
    assert [matches.tokens_per_pass(m) for m in (1, 2, 8)] == [6 / 4, 6 / 4, 6 / 3]


@pytest.mark.parametrize(
    ("lines", "more", "message"),
    [
        ([{"prompt": "same"}] * 50, [], "has 1 different prompts"),
        ([{"prompt": "a"}, {"prompt": "b" * 200}], [], "line 2: the prompt and --max-tokens"),
        ([{"messages": [{"role": "king", "content": "a"}]}], [], "line 1: messages.0.role"),
        ([{"prompt": "a", "response_format": {}}], [], "does not follow a response_format"),
        (None, ["--max-tokens=256"], "--max-tokens must be below 256"),
        ([{"prompt": "a", "tools": [TOOL], "tool_choice": "required"}], [], "a forced call"),
        (None, ["--minutes=inf"], "--minutes must be a number"),
        (None, ["--draft=lookup"], "has no weights"),
        (None, ["--device=tpu"], "--device"),
        (None, ["--out=/dev/null/new"], "Cannot write to"),
    ],
)
def test_bad_input_is_refused_before_any_work(models, tmp_path, lines, more, message):
    assert message in refusal([*arguments(models, tmp_path, lines), *more])
    assert not (tmp_path / "new/training").exists()
