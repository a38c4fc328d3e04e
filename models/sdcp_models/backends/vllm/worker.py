"""Runs vLLM, and answers the Triton model's questions for logits.

vLLM's own Python runs this file, so it imports nothing of ours. It ends when its parent's socket
closes, or at any error, since vLLM's state is then unknown. Messages hold only built-in types,
because the two sides have different versions of NumPy.

A question is a whole text and how many of its last rows of logits are wanted. vLLM's prefix cache
has the text's full blocks, so it computes only the rest. There are two ways to ask it:

- Several rows come from the prompt logprobs of a new request. That computes the last partial block
  again, because vLLM cannot take a rejected draft back out of a request.
- One row, or none, comes from a request with streaming input, which is left open. If the next
  question extends that text, as in plain decoding, only the new tokens are computed.

Requests go to the engine core directly. `LLMEngine.step` would turn every logit into a Python
object, which for whole rows takes longer than the pass, and it has no streaming input.
"""

import os
import sys
import traceback
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

VERSIONS = ("0.36.0", "0.32.0")

_FIXED = {
    "logprobs_mode": "raw_logits",
    "max_logprobs": -1,
    "enable_prefix_caching": True,
    "async_scheduling": False,  # Each step's tokens come from us, so nothing can be run early.
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
}
# These options would be ignored, or would change the logits without changing the model's digest.
_REFUSED = (
    *("model", "tokenizer", "revision", "hf_config_path", "served_model_name", "load_format"),
    *("generation_config", "override_generation_config", "logits_processors", "enable_lora"),
    *("speculative_config", "structured_outputs_config", "reasoning_parser", "data_parallel_size"),
    *("spec_method", "spec_model", "spec_tokens", "masked_token_ids", "kv_sharing_fast_prefill"),
    "nnodes",  # The other machines' workers would not get our settings, as they do from Ray.
)
_CPU_BLOCK_TOKENS = 32
"""vLLM's block size on a CPU. It is below the default 128, as a round recomputes half a block."""
_MEMORY_FLAGS = ("--gpu-memory-utilization", "--kv-cache-memory-bytes")
_MOST_OF_A_GPU = 0.95
_OPEN_FOR_CALLS = 8
"""The calls after which an unused streaming request to vLLM is closed, to free its KV blocks."""


class Refusal(Exception):
    """The model cannot be served. The message is a clause to follow the model's name."""


@dataclass
class Wishes:
    """The settings that come from the Triton model's parameters. vLLM's flags override them."""

    device: str
    batch_invariant: bool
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


@dataclass
class Question:
    tokens: bytes
    """The whole text, as int32."""
    new_tokens: int
    """The number of the text's tokens that are new since the session's last question."""
    salt: str
    rows: int
    width: int
    """The number of top logits that are wanted from each row, or -1 for all."""
    continues: bool = False
    """Whether the text was sent to vLLM as more input for an open streaming request."""
    found: list[tuple[NDArray[Any], NDArray[Any]]] = field(default_factory=list)
    """The ids and logits of the rows that have come so far, from the last row backwards."""

    @property
    def end(self) -> int:
        """The length of the prefix whose last rows are still wanted."""
        return len(self.tokens) // 4 - len(self.found)

    @property
    def missing(self) -> int:
        return self.rows - len(self.found)

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens > max(1, self.rows)

    def answer(self) -> tuple[bytes, bytes]:
        rows = self.found[::-1]
        ids = np.array([ids for ids, _ in rows], np.int32)
        return ids.tobytes(), np.array([logits for _, logits in rows], np.float32).tobytes()


class Worker:
    def __init__(self, engine: Any, limits_cache_hits: bool) -> None:
        self._engine = engine
        self._limits_cache_hits = limits_cache_hits
        self._tasks = engine.get_supported_tasks()
        self._pipeline = engine.vllm_config.parallel_config.pipeline_parallel_size
        self._names = map(str, count())
        self._calls = 0
        self._open: dict[tuple[str, bytes], tuple[str, int]] = {}
        """Each open request's name and the call that last used it, keyed by salt and text."""
        self._computed = 0

    def facts(self) -> dict[str, Any]:
        config = self._engine.vllm_config
        # vLLM's own count of tokens assumes texts so long that sliding windows save most blocks.
        pool = self._engine.engine_core.engine_core.scheduler.kv_cache_config
        # vLLM 0.32 has a group's block size in its `kv_cache_spec`.
        groups = [getattr(group, "kv_cache_spec", group) for group in pool.kv_cache_groups]
        blocks_a_token = sum(1 / group.block_size for group in groups)
        return {
            "device": config.device_config.device_type,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "quantization": config.model_config.quantization,
            "context": config.model_config.max_model_len,
            "vocab": config.model_config.get_vocab_size(),
            "block_tokens": config.cache_config.block_size,
            "pool_tokens": int(pool.num_blocks / blocks_a_token),
            "batch_tokens": config.scheduler_config.max_num_batched_tokens,
        }

    def check(self) -> None:
        self._engine.model_executor.check_health()

    def forward(self, *fields: tuple[Any, ...]) -> tuple[list[tuple[bytes, bytes]], int]:
        """Return each question's ids and logits, and how many tokens vLLM computed for them all."""
        self._calls, self._computed = self._calls + 1, 0
        questions = [Question(*values) for values in fields]
        batches = [questions]
        if any(question.width < 0 and question.rows > 1 for question in questions):
            # vLLM would sort a whole row of logits for each token of a prompt in the same step.
            batches = [[q for q in questions if q.is_prefill == kind] for kind in (False, True)]
        for asking in batches:
            while asking:
                self._run({self._submit(question): question for question in asking})
                asking = [question for question in asking if question.missing]
        self._close(older_than=self._calls - _OPEN_FOR_CALLS)
        return [question.answer() for question in questions], self._computed

    def _submit(self, question: Question) -> str:
        from vllm import SamplingParams

        tokens = np.frombuffer(question.tokens, np.int32)[: question.end].tolist()
        options: dict[str, Any] = {"logprobs": question.width if question.rows else None}
        name, stays_open = next(self._names), question.rows <= 1
        if stays_open:
            earlier = question.tokens[: -4 * question.new_tokens]
            if continued := self._open.pop((question.salt, earlier), None):
                name, tokens = continued[0], tokens[-question.new_tokens :]
            question.continues = bool(continued)
        elif question.missing > 1:
            options |= {"prompt_logprobs": question.width, "skip_reading_prefix_cache": False}
            if self._limits_cache_hits:
                options["prompt_logprob_start"] = question.end - question.missing
        request = self._engine.input_processor.process_inputs(
            name,
            {"type": "token", "prompt_token_ids": tokens, "cache_salt": question.salt},
            SamplingParams(max_tokens=1, temperature=0, detokenize=False, **options),
            self._tasks,
            resumable=stays_open,
        )
        request.external_req_id = name
        self._engine.engine_core.add_request(request)
        self._computed += len(tokens)
        return name

    def _run(self, waiting: dict[str, Question]) -> None:
        silent_steps = 0
        while waiting:
            step = self._engine.engine_core.get_output()
            for index, output in enumerate(step.outputs):
                question = waiting.pop(output.request_id)
                if not output.new_token_ids:
                    raise RuntimeError(f"vLLM ended a request: {output.finish_reason!r}")
                if question.rows <= 1:
                    self._leave_open(output.request_id, question)
                self._take_rows(question, output, _last_row(step, index, question))
            silent_steps = 0 if step.outputs else silent_steps + 1
            if silent_steps > self._pipeline:
                self._make_room(waiting)
                silent_steps = 0

    def _make_room(self, waiting: dict[str, Question]) -> None:
        """Close all open requests to free their blocks, since vLLM never preempts them."""
        self._close(older_than=self._calls + 1)
        stuck = [name for name, question in waiting.items() if question.continues]
        self._engine.engine_core.abort_requests(stuck)
        for question in map(waiting.pop, stuck):
            waiting[self._submit(question)] = question

    def _take_rows(self, question: Question, output: Any, last_row: Any) -> None:
        cached = output.prefill_stats.num_cached_tokens if output.prefill_stats else 0
        self._computed -= cached
        if last_row is None:
            return
        # vLLM 0.32 may take wanted positions from its cache, and their rows then hold
        # uninitialised memory. They stay missing, and are asked for with a shorter text.
        earlier_rows = min(question.missing, question.end - cached) - 1
        # The first column repeats the token that came next.
        columns = slice(1, None if question.width < 0 else 1 + question.width)
        question.found.append(
            (last_row.logprob_token_ids[0, columns], last_row.logprobs[0, columns])
        )
        if earlier_rows:
            prompt = output.new_prompt_logprobs_tensors
            ids = prompt.logprob_token_ids[-earlier_rows:, columns].cpu().numpy()
            logits = prompt.logprobs[-earlier_rows:, columns].float().cpu().numpy()
            question.found += zip(ids[::-1], logits[::-1], strict=True)

    def _leave_open(self, name: str, question: Question) -> None:
        if twin := self._open.get((question.salt, question.tokens)):
            self._engine.engine_core.abort_requests([twin[0]])
        self._open[question.salt, question.tokens] = name, self._calls

    def _close(self, older_than: int) -> None:
        stale = [text for text, (_, call) in self._open.items() if call < older_than]
        self._engine.engine_core.abort_requests([self._open.pop(text)[0] for text in stale])


def _last_row(step: Any, index: int, question: Question) -> Any:
    if not question.rows:
        return None
    if hasattr(step, "packed_logprobs"):
        return step.packed_logprobs.slice_request(index)
    return step.outputs[index].new_logprobs  # vLLM 0.32 keeps the logprobs here.


def start(model: str, arguments: list[str], wished: dict[str, Any]) -> Worker:
    wishes = Wishes(**wished)
    try:
        import vllm
    except ImportError as error:
        raise Refusal(f"{sys.executable} cannot import vLLM ({error})") from error
    if (version := vllm.__version__.partition("+")[0]) not in VERSIONS:
        raise Refusal(f"it needs vLLM {' or '.join(VERSIONS)}, and {sys.executable} has {version}")
    from vllm.platforms import current_platform

    on_cpu, built_for = current_platform.is_cpu(), current_platform.device_type
    if not built_for:
        raise Refusal("vLLM finds no GPU. For a CPU, see docs/engines.md")
    if wishes.device != "auto" and on_cpu != (wishes.device == "cpu"):
        raise Refusal(f"this vLLM is built for {built_for}, and not {wishes.device}")
    if current_platform.is_cuda() and wishes.batch_invariant:
        os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")
    # The context is the model's own, or as much as the pool holds.
    defaults = {"max_model_len": -1, "language_model_only": True}
    defaults |= {"block_size": _CPU_BLOCK_TOKENS} if on_cpu else {}
    if not any(word.replace("_", "-").startswith(_MEMORY_FLAGS) for word in arguments):
        gpu_bytes = None if on_cpu else current_platform.get_device_total_memory()
        defaults |= wishes.memory_flags(gpu_bytes)
    engine = vllm.LLMEngine.from_engine_args(_engine_args(model, arguments, defaults))
    if not engine.vllm_config.cache_config.enable_prefix_caching:
        raise Refusal("vLLM turned its prefix cache off, so every round would be a whole prefill")
    return Worker(engine, limits_cache_hits=version != "0.32.0")


def _engine_args(model: str, arguments: list[str], defaults: dict[str, Any]) -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise Refusal(f"engine_args: {message}")

    if any(word.partition("=")[0] == "--config" for word in arguments):
        refuse("--config is not read. Give its options as flags")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False, allow_abbrev=False))
    parser.error = refuse
    parser.set_defaults(**_FIXED, **defaults)
    plain, given = parser.parse_args([]), parser.parse_args(arguments)
    for name in (*_FIXED, *_REFUSED):
        if getattr(given, name, None) != getattr(plain, name, None):
            refuse(f"--{name.replace('_', '-')} cannot be set. See docs/engines.md")
    if os.getenv("VLLM_HOST_IP") == "127.0.0.1" and given.distributed_executor_backend == "ray":
        refuse("a local cluster stays on loopback, so several machines need `sdcp repo build`")
    given.model = model
    return EngineArgs.from_cli_args(given)


def main() -> NoReturn:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)  # The parent must see it close if we die.
    try:
        worker = start(*parent.recv())
        parent.send((None, worker.facts()))
        while True:
            method, arguments = parent.recv()
            parent.send((None, getattr(worker, method)(*arguments)))
    except EOFError:
        pass
    except Exception as error:
        if not isinstance(error, Refusal):
            traceback.print_exc()
        parent.send((" ".join(str(error).split())[:600] or repr(error), None))
    # vLLM's workers end when this process does, while a normal exit may wait for a dead one.
    os._exit(0)


if __name__ == "__main__":
    main()
