"""A vLLM worker that computes nothing. vLLM's Python imports this, and runs it as the baseline.

Its logits have only a few columns, whatever the vocabulary. The work on whole rows is a GPU's, and
the number of operations that the host issues for it does not depend on their width.
"""

import statistics
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

WIDTH = 64
_LOGITS = torch.zeros(1024, WIDTH)


class EmptyWorker(CPUWorker):
    def execute_model(self, step):
        runner, self.step = self.model_runner, step
        runner.finish_requests(step)
        runner.add_requests(step)
        runner.model_state.compute_sample_logits = lambda states: _LOGITS[: len(states)]
        return None if step.num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, _):
        counts = self.step.num_scheduled_tokens
        names, sample = list(counts), self.model_runner.sample
        if not isinstance(sample, partial):  # vLLM alone, whose sampler then costs it nothing.
            sampled = [[1] * min(count, 3) for count in counts.values()]
            return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        starts = np.cumsum([0, *counts.values()])
        batch = SimpleNamespace(req_ids=names, query_start_loc_np=starts)
        output, lengths, _ = sample(torch.zeros(starts[-1], 1), batch, None)
        rows = zip(output.sampled_token_ids.tolist(), lengths.tolist(), strict=True)
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=[row[:n] for row, n in rows])
        return SimpleNamespace(get_output=lambda: result)

    def take_draft_token_ids(self):
        names = list(self.step.num_scheduled_tokens)
        return DraftTokenIds(names, [[-1] * self.vllm_config.num_speculative_tokens for _ in names])


def main(folder, sessions, drafts, steps):
    """Print the median time of a speculative step in vLLM's engine core."""
    from vllm import EngineArgs, LLMEngine, SamplingParams

    arguments = EngineArgs(
        folder,
        worker_cls="benchmarks.empty_vllm.EmptyWorker",
        speculative_config={"method": "ngram", "num_speculative_tokens": drafts},
        **{"enforce_eager": True, "skip_tokenizer_init": True, "disable_log_stats": True},
        **{"kv_cache_memory_bytes": 64 << 20, "max_num_batched_tokens": 8192, "block_size": 32},
    )
    engine = LLMEngine.from_engine_args(arguments)
    for number in range(sessions):
        params = SamplingParams(max_tokens=4 * steps, ignore_eos=True, detokenize=False)
        engine.add_request(str(number), {"prompt_token_ids": [number] * 100}, params)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        engine.engine_core.get_output()
        seconds.append(time.perf_counter() - began)
    print("STEP_S", statistics.median(seconds))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
