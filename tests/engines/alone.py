"""Each engine's own greedy text, through its usual interface and with none of our code.

For vLLM this file is also the script that its Python runs.
"""

import json
import os
import subprocess
import sys


def llamacpp(file, prompt, count):
    """The tokens, and each one's lead over the next best."""
    import numpy as np
    from llama_cpp import Llama

    model = Llama(str(file), n_ctx=1024, flash_attn=True, logits_all=True, verbose=False)
    tokens, leads = list(prompt), []
    for _ in range(count):
        model.eval(tokens[model.n_tokens :])
        logits = model.scores[model.n_tokens - 1]
        tokens.append(int(logits.argmax()))
        leads.append(float(np.diff(np.sort(logits)[-2:])[0]))
    return tokens[len(prompt) :], leads


def vllm(python, folder, prompt, count):
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    result = subprocess.run(
        [python, "-P", __file__, json.dumps([str(folder), prompt, count])],
        env=os.environ | settings | {"VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.partition("ANSWER")[2].splitlines()[0])


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    folder, prompt, count = json.loads(sys.argv[1])
    model = LLM(folder, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=16 << 20)
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=2)
    answer = model.generate({"prompt_token_ids": prompt}, greedy)[0].outputs[0]
    best_two = [[entry.logprob for entry in row.values()] for row in answer.logprobs]
    print("ANSWER", json.dumps([list(answer.token_ids), [max(b) - min(b) for b in best_two]]))
