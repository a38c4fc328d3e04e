"""`make savings`: what the cache saves and costs, beside a cluster that has it off."""

import asyncio
import json
import random
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from signal import SIGKILL
from statistics import median

from tokenizers import Tokenizer

from sdcp.cluster.models.download import fetch
from sdcp.cluster.settings.config import Local
from tests.cluster.harness import Cluster, eventually

RUNS = 3
PREFIX_TOKENS = 1000
QUESTION_TOKENS = 8
DECODED_TOKENS = 200
DEFAULTS = Local()
_salts = map(str, count())


def default_cluster(folder, kv_cache):
    folder.mkdir()
    local = {"threads": 0, "target_kv_mb": 2048, "draft_kv_mb": 256}
    limits = {"kv_cache": kv_cache, "back_off": True}
    return Cluster(folder, DEFAULTS.target, DEFAULTS.drafts, limits=limits, verifiers=2, **local)


def shared_prefix():
    tokenizer = Tokenizer.from_file(
        str(fetch(DEFAULTS.target, weights=False).folder / "tokenizer.json")
    )
    text = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    return tokenizer.encode(text).ids[:PREFIX_TOKENS]


async def settle(cluster):
    async def all_published():
        held = await cluster.holdings()
        return not (held["sessions"] or held["unpublished_pages"])

    await cluster.healthy()
    await eventually(all_published)


async def first_token_s(cluster, prefix, salt, cached):
    prompt = prefix + random.choices(prefix, k=QUESTION_TOKENS)
    started = time.monotonic()
    answer = await cluster.stream(prompt, 1, cache_salt=salt)
    found = answer.usage["prompt_tokens_details"]["cached_tokens"]
    assert (found > 0.9 * PREFIX_TOKENS) == cached, f"{found} tokens were cached"
    await settle(cluster)
    return answer.arrivals[0] - started


async def levels(cluster, prefix):
    salt = next(_salts)
    times = {"cold": await first_token_s(cluster, prefix, salt, cached=False)}
    times["level 1"] = await first_token_s(cluster, prefix, salt, cached=True)
    tritons = [member.name for member in cluster.members("triton")]
    for level, forgetful in (("level 2", tritons), ("level 3", [*tritons, "cache-1"])):
        await cluster.restart(*forgetful)
        times[level] = await first_token_s(cluster, prefix, salt, cached=True)
    return {f"first token, {name}, s": s for name, s in times.items()} | {
        f"cold / {name}": times["cold"] / s for name, s in times.items() if name != "cold"
    }


async def stall_s(cluster, prefix):
    async def kill(answer):
        cluster.signal((await cluster.locate(answer.session)).verifier, SIGKILL)

    answer = await cluster.stream(prefix, 60, kill, cache_salt=next(_salts))
    await settle(cluster)
    return max(later - earlier for earlier, later in pairwise(answer.arrivals))


async def tokens_per_s(cluster, prefix):
    """Measure decoding without speculation, whose draft lengths differ from run to run."""
    answer = await cluster.stream(prefix, DECODED_TOKENS, speculate=False, cache_salt=next(_salts))
    await settle(cluster)
    return (DECODED_TOKENS - 1) / (answer.arrivals[-1] - answer.arrivals[0])


async def one_run(on, off, prefix):
    figures = {}
    for name, measure in (("decoding, tokens/s", tokens_per_s), ("failover stall, s", stall_s)):
        with_cache, without = [await measure(cluster, prefix) for cluster in (on, off)]
        figures |= {f"{name}, on": with_cache, f"{name}, off": without}
        figures[f"{name}, off / on"] = without / with_cache
    figures |= await levels(on, prefix)
    print(json.dumps(figures), flush=True)
    return figures


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        default_cluster(Path(folder, "on"), "measured") as on,
        default_cluster(Path(folder, "off"), "off") as off,
    ):
        runs = [asyncio.run(one_run(on, off, shared_prefix())) for _ in range(RUNS)]
    medians = {name: round(median(run[name] for run in runs), 3) for name in runs[0]}
    print(json.dumps(medians, indent=2))


if __name__ == "__main__":
    main()
