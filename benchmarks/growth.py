"""The gateways' CPU time and memory, at the usual prompt and batch and at ten times each."""

import asyncio
import json
import random
import tempfile
from pathlib import Path

from tests import tiny_models
from tests.cluster.harness import Cluster, peak_bytes, reset_peak

PROMPT, BATCH, TOKENS = 400, 8, 64


async def cost(cluster, prompt_length, batch):
    gateways = [member.process.find() for member in cluster.members() if member.metrics]

    def cpu_s():
        return sum(sum(gateway.cpu_times()[:2]) for gateway in gateways)

    for gateway in gateways:
        reset_peak(gateway)
    before_s, before_bytes = cpu_s(), sum(map(peak_bytes, gateways))
    prompts = (random.choices(range(256), k=prompt_length) for _ in range(batch))
    await asyncio.gather(*(cluster.stream(prompt, TOKENS) for prompt in prompts))
    await cluster.idle(within_s=600)  # This also waits until the pages are published.
    grown_mb = (sum(map(peak_bytes, gateways)) - before_bytes) / 1e6
    return {"CPU, s": round(cpu_s() - before_s, 2), "peak growth, MB": round(grown_mb, 1)}


def main():
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        target, draft = (
            tiny_models.build(Path(folder, name), context=8192, noise=noise)
            for name, noise in (("target", 0), ("draft", tiny_models.DRAFT_NOISE))
        )
        sizes = {"target_kv_mb": 256, "draft_kv_mb": 256, "limits": {"sessions": 128}}
        for prompt, batch in [(p, b) for b in (BATCH, 10 * BATCH) for p in (PROMPT, 10 * PROMPT)]:
            # Each size gets a new cluster, since a process keeps the memory that it once needed.
            with Cluster(tempfile.mkdtemp(dir=folder), target, [draft], **sizes) as cluster:
                asyncio.run(cost(cluster, PROMPT, 1))
                report[f"{batch} prompts of {prompt}"] = asyncio.run(cost(cluster, prompt, batch))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
