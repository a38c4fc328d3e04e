"""Checks and tokenizes the input of `sdcp draft train`, and becomes the training process."""

import fcntl
import json
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path

from pydantic import ValidationError

from sdcp.bench.prompts import Prompt, read_prompts
from sdcp.cluster.home import replace_file
from sdcp.cluster.local.preflight import installed_version
from sdcp.cluster.models.download import fetch, using, with_weights
from sdcp.cluster.models.servers import target_device
from sdcp.cluster.settings.config import LOOKUP
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.interface import training
from sdcp_models.interface.precision import Precision

_FEWEST_PROMPTS = 10
_MOST_HELD_OUT = 40
_LONGEST_TEXT = 4096


def start_training(
    prompts: Path,
    out: Path,
    target: str,
    draft: str,
    minutes: float,
    max_tokens: int,
    device: str,
    precision: Precision,
    say: Callable[[str], None],
) -> None:
    device = target_device(device, precision)
    installed_version("torch", "Training", "models")
    if not math.isfinite(minutes):
        raise UserError(f"--minutes must be a number, and not {minutes}.")
    work = out.resolve() / training.WORK_FOLDER
    is_empty = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    if not (is_empty or (work / training.JOB_FILE).exists()):
        raise UserError(f"{out} is already there. Remove it, or pass another --out.")
    if draft == LOOKUP:
        raise UserError(f"{LOOKUP} has no weights to train. Pass a model as --draft.")
    models = {name: fetch(name, weights=False) for name in dict.fromkeys([target, draft])}
    if len({_vocabulary_digest(model) for model in models.values()}) > 1:
        raise UserError(f"Training needs one vocabulary, and {draft} and {target} have two.")
    if gguf := [name for name, checkpoint in models.items() if checkpoint.is_gguf()]:
        raise UserError(f"Training needs safetensors weights, and {gguf[0]} is GGUF.")
    given = read_prompts(prompts)
    tokens, stop = _tokenized(prompts, given, models[target], models[draft], max_tokens)
    say(f"Read {len(tokens)} different prompts. Loading the models.")
    teacher, student = with_weights(models[target]), with_weights(models[draft])
    data = training.TrainingData(
        target=teacher.weights_digest(),
        precision=precision,
        max_tokens=max_tokens,
        stop=stop,
        prompts=tokens,
        held_out=min(_MOST_HELD_OUT, len(tokens) // 5),
    )
    as_given = json.dumps([(prompt.messages, prompt.fields) for prompt in given])
    job = training.TrainingJob(
        data=data,
        prompts_digest=sha256(as_given.encode()).hexdigest(),
        draft_digest=student.weights_digest(),
        target=teacher.folder,
        draft=student.folder,
        device=device,
        minutes=minutes,
    )
    with _locked(work):
        _write_job(work, job)
        os.execv(sys.executable, [sys.executable, "-P", "-m", "sdcp_models.training", str(work)])


def _vocabulary_digest(model: Checkpoint) -> str:
    with using(model.name):
        return model.vocabulary_digest()


def _tokenized(
    file: Path, given: Sequence[Prompt], target: Checkpoint, draft: Checkpoint, max_tokens: int
) -> tuple[list[list[int]], list[int]]:
    """Return the prompts' tokens as the API makes them, in a fixed shuffle, and the stop tokens.

    A prompt that comes twice is kept once, so that none is both trained on and held out.
    """
    # These are imported here, because transformers takes a second to import.
    from sdcp.frontend.dialects.openai.conversation import ConversationFields
    from sdcp.frontend.errors import ApiError
    from sdcp.frontend.prompt.tokenizing import TooLong, chat_tokens
    from sdcp.frontend.prompt.vocabulary import Vocabulary

    vocabulary = Vocabulary(target.folder)
    longest = min(_LONGEST_TEXT, *(model.context() or _LONGEST_TEXT for model in (target, draft)))
    if max_tokens >= longest:
        raise UserError(
            f"--max-tokens must be below {longest}, the longest text that is trained on."
        )
    unique = set()
    for prompt in given:
        place = f"{file}, line {prompt.line}"
        if "response_format" in prompt.fields:
            raise UserError(f"{place}: training does not follow a response_format. Remove it.")
        # A prediction changes no answer.
        fields = {name: value for name, value in prompt.fields.items() if name != "prediction"}
        try:
            body = json.dumps({"messages": prompt.messages} | fields).encode()
            chat = ConversationFields.parse(body).conversation()
            if (calls := chat.allowed_calls()) and calls.must_be_enforced:
                raise UserError(f"{place}: training does not follow strict tools or a forced call.")
            unique.add(tuple(chat_tokens(chat, vocabulary, longest - max_tokens + 1)))
        except TooLong as error:
            fault = f"the prompt and --max-tokens together are over {longest} tokens"
            raise UserError(f"{place}: {fault}.") from error
        except ApiError as error:
            raise UserError(f"{place}: {error}") from error
    if len(unique) < _FEWEST_PROMPTS:
        need = f"Training needs {_FEWEST_PROMPTS}, and gains little from fewer than some hundreds."
        raise UserError(f"{file} has {len(unique)} different prompts. {need}")
    return random.Random(0).sample(sorted(map(list, unique)), len(unique)), vocabulary.stop_tokens


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    """Lock the work folder. The training process inherits the lock, and holds it until it ends."""
    with ExitStack() as undo:
        try:
            work.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold users' prompts.
            undo.callback(os.close, lock := os.open(work, os.O_RDONLY))
            os.set_inheritable(lock, True)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        except BlockingIOError:
            raise UserError(f"Another run is using {work}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {work}: {error.strerror}.") from error


def _write_job(work: Path, job: training.TrainingJob) -> None:
    """Write the job's file, refusing flags that would spoil the work of an unfinished run."""
    file, advice = work / training.JOB_FILE, f"Remove {work.parent}, or pass another --out."
    if any(work.glob(f"{training.ANSWERS_FOLDER}/*.json")):
        try:
            earlier = training.TrainingJob.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise UserError(f"{file} cannot be read. {advice}") from error
        data, before, has_trained = job.data, earlier.data, (work / training.STATE_FILE).exists()
        changes = {
            "--prompts": job.prompts_digest != earlier.prompts_digest,
            "--target": (data.target, data.stop) != (before.target, before.stop),
            "--precision": data.precision != before.precision,
            "--max-tokens": data.max_tokens != before.max_tokens,
            "--draft": has_trained and job.draft_digest != earlier.draft_digest,
        }
        if flags := [flag for flag, differs in changes.items() if differs]:
            raise UserError(f"The unfinished run had another {' and '.join(flags)}. {advice}")
        job = job.model_copy(update={"data": earlier.data})
    replace_file(file, job.model_dump_json())
