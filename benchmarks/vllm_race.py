"""Races sdcp on vLLM against `vllm serve`, plain and with its own speculation, in one table.

All three servers run at once, each with a KV pool of the same size, and take turns at each prompt.
"""

import argparse
import asyncio
import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from sdcp.bench.client import Endpoint
from sdcp.bench.measure import System, Workload
from sdcp.bench.prompts import BUILT_IN, read_prompts
from sdcp.bench.report import COLUMNS
from sdcp.cli.commands.bench import measure_with_progress
from sdcp.cli.common import print_rows
from sdcp.cluster.local.triton_server import VLLM_ON_LOOPBACK
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.models.servers import model_servers
from sdcp.cluster.settings.addresses import free_loopback_address
from sdcp.cluster.settings.config import DEFAULT_TARGET, Local
from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import DEFAULT_VLLM_PYTHON
from sdcp_models.checkpoints.heads import head_in

START_S = 1800


def read_arguments(words):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_race", description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default="auto", help="as for sdcp up")
    parser.add_argument("--engine-args", default="", help="vLLM's flags, for all three servers")
    parser.add_argument("--vllm-python", type=Path, default=DEFAULT_VLLM_PYTHON)
    parser.add_argument("--kv-mb", type=int, default=4096, help="of each server's pool")
    parser.add_argument("--spec-tokens", type=int, default=4, help="of vLLM's own drafts")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--runs", type=int, default=3)
    return parser.parse_args(words)


def own_speculation(models, tokens):
    """Return vLLM's speculative config for the drafter that we use."""
    target, *drafters = model_servers(models.local, models.checkpoints)
    if target.head:
        head = head_in(target.head.folder, target.checkpoint)
        return head.speculative_config() | {"num_speculative_tokens": head.draft_tokens(tokens)}
    config = {"method": "ngram", "num_speculative_tokens": tokens}
    for drafter in drafters:
        config |= {"method": "draft_model", "model": str(drafter.checkpoint.folder)}
    return config


@contextmanager
def vllm_serve(arguments, target, folder, *flags):
    address, python = free_loopback_address(), arguments.vllm_python.absolute()
    url, log = f"http://{address.host}:{address.port}", folder / f"vllm-{address.port}.log"
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", target, *flags]
    command += ["--host", address.host, "--port", address.port, "--max-model-len", -1]
    # Even with a pool of a given size, vLLM insists that this share of the GPU is free.
    command += ["--kv-cache-memory-bytes", arguments.kv_mb << 20, "--gpu-memory-utilization", 0.01]
    environment = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **os.environ, **VLLM_ON_LOOPBACK}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "PATH": f"{python.parent}:{os.environ['PATH']}"}
    with log.open("w") as output:
        words = [*map(str, command), *shlex.split(arguments.engine_args)]
        server = subprocess.Popen(words, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_S
        while not answers(f"{url}/health"):
            if server.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"vllm serve did not start:\n{log.read_text()[-3000:]}")
            time.sleep(1)
        yield Endpoint(url)
    finally:
        server.terminate()
        server.wait()


def answers(url):
    with suppress(OSError), urlopen(url, timeout=5):
        return True
    return False


@contextmanager
def sdcp_up(local, folder):
    port, sdcp = free_loopback_address().port, [sys.executable, "-m", "sdcp"]
    settings = local.model_dump(mode="json", exclude_unset=True)
    environment = os.environ | {"SDCP_HOME": str(folder / "home")}
    environment |= {f"SDCP_LOCAL__{name.upper()}": as_text(v) for name, v in settings.items()}
    subprocess.run([*sdcp, "up", "--detach", "--port", str(port)], env=environment, check=True)
    try:
        yield Endpoint(f"http://127.0.0.1:{port}")
    finally:
        subprocess.run([*sdcp, "down"], env=environment, check=True)


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def race(arguments):
    settings = {"target": arguments.target, "drafts": [arguments.draft], "engine": "vllm"}
    settings |= {"engine_args": arguments.engine_args, "vllm_python": arguments.vllm_python}
    local = Local(**settings, target_kv_mb=arguments.kv_mb, draft_kv_mb=arguments.kv_mb // 4)
    models = check_models(local).with_weights()
    target = models.checkpoints[local.target].folder
    speculation = json.dumps(own_speculation(models, arguments.spec_tokens))
    prompts = read_prompts(arguments.prompts) if arguments.prompts else BUILT_IN
    sizes = arguments.streams, arguments.max_tokens, arguments.temperature, arguments.runs
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        ours = stack.enter_context(sdcp_up(local, folder))
        systems = [System("sdcp", ours), System("sdcp, plain", ours, speculate=False)]
        peers = {"vllm, speculating": ["--speculative-config", speculation], "vllm, plain": []}
        for name, flags in peers.items():
            systems.append(
                System(name, stack.enter_context(vllm_serve(arguments, target, folder, *flags)))
            )
        return asyncio.run(measure_with_progress(Workload(prompts, *sizes), systems))


def main(words=None):
    arguments = read_arguments(words)
    if not arguments.vllm_python.is_file():
        print(f"There is no race against vLLM, since there is no {arguments.vllm_python}.")
        return
    try:
        print_rows(COLUMNS, race(arguments), as_json=False)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
