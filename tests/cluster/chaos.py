"""`make chaos`: faults against real processes, while clients compare every answer.

Network faults are firewall rules, so the run moves into a network namespace of its own first.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from statistics import median

import aiohttp
import psutil
from rich.progress import track

from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp_models.checkpoints.locating import find_checkpoint
from tests import tiny_models
from tests.cluster.harness import CONTEXT, Cluster, Refused, Streamed, build_pair, eventually

LENGTH = 120
# Greedy under rule 1, greedy under rule 2 with its rows in the cache, and the target alone.
MODES = [{}, {"temperature": 1, "top_k": 1}, {"speculate": False}]
FAULTS_AT_ONCE = 2
_NO_RESPONSE = (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError)


@cache
def digest_of(model):
    return find_checkpoint(model).weights_digest()


class Clients:
    def __init__(self, cluster, rng, prompts, terminated, models):
        self._models = models
        self.counts = Counter()
        self._terminated = terminated
        self.stopping = False
        self._cluster = cluster
        self._rng = rng
        self.prompts = [rng.choices(range(256), k=rng.randint(1, 700)) for _ in range(prompts)]
        self.expected = {}

    async def learn_undisturbed_answers(self):
        for prompt, model in itertools.product(self.prompts, self._models):
            answer = await self._cluster.stream(prompt, LENGTH, speculate=False, model=model)
            tiny_models.assert_greedy(model, prompt, answer.tokens)
            self.expected[digest_of(model), tuple(prompt)] = answer.tokens

    async def keep_asking(self):
        while not self.stopping:
            prompt, mode = self._rng.choice(self.prompts), self._rng.choice(MODES)
            model, answer = self._rng.choice(self._models), Streamed()
            await self._read_whole(answer, prompt, model=model, **mode)
            assert answer.tokens == self.expected[digest_of(model), tuple(prompt)], "it changed"
            self.counts[f"answers of {Path(model).name}"] += 1
            self.counts["cached tokens"] += answer.usage["prompt_tokens_details"]["cached_tokens"]

    async def _read_whole(self, answer, prompt, **options):
        """Over as many connections as it takes. Now and then the client hangs up on purpose."""
        while not answer.usage:
            front_end = self._cluster.member("frontend-1").process
            hang_up_at = len(answer.tokens) + self._rng.randint(1, 4 * LENGTH)
            self.counts["resumed"] += answer.event_id is not None
            try:
                await self._cluster.stream(
                    prompt, LENGTH, so_far=answer, hang_up_at=hang_up_at, **options
                )
            except Refused as refusal:
                assert refusal.status == 503, refusal  # noqa: PT017
                self.counts["refused before starting"] += 1
                await asyncio.sleep(0.5)
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.2)
            except aiohttp.ClientError as error:
                # A connection that arrives just as a draining front end stops listening is closed
                # before any response. A break in a response raises another kind of error.
                if isinstance(error, _NO_RESPONSE) and front_end in self._terminated:
                    self.counts["closed before starting"] += 1
                    continue
                # Only the front end's own death may break a connection.
                await asyncio.sleep(1)
                assert not (front_end and front_end.find()), "a living front end dropped an answer"
                self.counts["cut off with the front end"] += 1
            else:
                assert answer.error is None, answer.error


class Faults:
    def __init__(self, cluster, rng, network_faults):
        self.counts = Counter()
        self.terminated = []
        self._cluster = cluster
        self._rng = rng
        self._kinds = [self.kill, self.kill, self.terminate, self.pause]
        if network_faults:
            self._kinds += [self.partition, self.lose_packets]
        self._deck = []
        self._busy = []
        self._tables = 0

    async def inject(self):
        """Victims come from a shuffled deck, so that every process gets its share."""
        member, fault = await eventually(self._next_victim), self._rng.choice(self._kinds)
        if member.role == "cache" and self._rng.random() < 0.6:
            fault = self._rng.choice([self.damage_store, self.lose_store])
        self._deck.remove(member.name)
        self._busy.append(member.name)
        self.counts[f"{member.role} {fault.__name__}"] += 1
        await fault(member, self._rng.choice([0.3, 1.5, 4.5]))
        self._busy.remove(member.name)

    async def _next_victim(self):
        if all(name in self._busy for name in self._deck):
            names = [member.name for member in self._cluster.members()]
            self._deck += self._rng.sample(names, len(names))
        members = (self._cluster.member(name) for name in self._deck if name not in self._busy)
        return next((m for m in members if m.process and m.process.find()), None)

    async def kill(self, member, _):
        processes = [process := member.process.find(), *process.children()]
        self._rng.choice(processes).send_signal(SIGKILL)  # Triton's server, or its Python

    async def terminate(self, member, _):
        self.terminated.append(member.process)
        member.process.find().send_signal(SIGTERM)

    async def pause(self, member, duration_s):
        process = member.process.find()
        process.send_signal(SIGSTOP)
        await asyncio.sleep(duration_s)
        with suppress(psutil.NoSuchProcess):
            process.send_signal(SIGCONT)

    async def lose_router(self, member, prompt):
        """It stays frozen until the other has its share, and has dealt with a verifier's death."""
        self.counts["router lost with its share"] += 1
        member.process.find().send_signal(SIGSTOP)
        async with self._cluster.console() as console:
            key = f"{console.logs.routing}routers/{to_base64url(member.uri.encode())}"

            async def share_has_passed():
                return await console.logs.store.get(key) is None

            await eventually(share_has_passed)

        async def kill_its_verifier(answer):
            self._cluster.signal((await self._cluster.locate(answer.session)).verifier, SIGKILL)

        answer = await self._cluster.stream(prompt, LENGTH, kill_its_verifier)
        assert (answer.error, len(answer.tokens)) == (None, LENGTH)
        member.process.find().send_signal(SIGCONT)

    async def damage_store(self, member, _):
        damage_stored_pages(self._cluster, self._rng)
        await self.kill(member, _)  # or its memory would hide the damage

    async def lose_store(self, member, duration_s):
        """A file in the folder's place fails every read and write."""
        folder = self._cluster.home.cache / member.name
        while not folder.is_file():
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # the cache has made it again
                folder.write_bytes(b"")
        await asyncio.sleep(duration_s)
        folder.unlink()

    async def partition(self, member, duration_s):
        await self._drop(member, duration_s, "")

    async def lose_packets(self, member, duration_s):
        """TCP turns this into delay, duplicates and messages that overtake each other."""
        await self._drop(member, duration_s, "numgen random mod 100 < 30")

    async def _drop(self, member, duration_s, share):
        """On the ports that it listens on, and those of the connections that it has made."""
        if not (ports := {link.laddr.port for link in member.process.find().net_connections()}):
            return
        self._tables += 1
        table, listed = f"inet chaos{self._tables}", ", ".join(map(str, ports))
        rules = "".join(f"tcp {end} {{ {listed} }} {share} drop; " for end in ("sport", "dport"))
        nft(f"table {table} {{ chain cut {{ type filter hook input priority 0; {rules} }}; }}")
        await asyncio.sleep(duration_s)
        nft(f"delete table {table}")


def damage_stored_pages(cluster, rng):
    for file in cluster.home.cache.glob("*/*/" + "?" * 64):
        with suppress(OSError):  # evicted meanwhile
            body = bytearray(file.read_bytes())
            body[len(body) // 2] ^= 0xFF
            file.write_bytes(rng.choice([body, body[: len(body) // 3 + 1]]))


def nft(rules):
    subprocess.run(["nft", "-f", "-"], input=rules + "\n", text=True, check=True)


async def audit(cluster, expected):
    """Every session that was ever stored has a sound log that holds the right tokens."""
    counts = Counter()
    async with cluster.console() as console:

        async def all_ended():
            """A session stays suspended if its front end died before the client had its id."""
            return all(own.finish or own.at_rest for own in await console.routers.sessions())

        await eventually(all_ended, within_s=120)
        for session in await console.logs.sessions():
            log = await console.logs.read(session)
            assert not list(find_faults(session, log.fence, log.opening, log.records))
            tokens = [t for r in log.records if isinstance(r, Round) for t in r.verdict.emitted]
            whole = expected[log.opening.contract.target.hex(), tuple(log.opening.prompt)]
            # The front end cancels a session whose creation it could not confirm.
            cancelled = any(getattr(r, "reason", None) == "cancelled" for r in log.records[-1:])
            is_cut = cancelled or (await console.routers.locate(session)).at_rest
            assert tokens == (whole[: len(tokens)] if is_cut else whole)
            counts.update({"logs": 1, "cancelled": cancelled, "failovers": log.fence.epoch - 1})
    return counts


async def measure_stalls(cluster, prompt, kills):
    """The longest wait between two chunks of an answer whose verifier gets SIGKILL."""

    async def kill(answer):
        cluster.signal((await cluster.locate(answer.session)).verifier, SIGKILL)

    stalls = []
    for _ in range(kills):
        await cluster.healthy()
        answer = await cluster.stream(prompt, LENGTH, kill)
        assert (await cluster.locate(answer.session)).epoch > 1
        stalls.append(max(b - a for a, b in itertools.pairwise(answer.arrivals)))
    return {"median_s": round(median(stalls), 3), "longest_s": round(max(stalls), 3)}


async def run(folder, target, draft, faults, seed, network_faults, at_once=4):
    rng = random.Random(seed)
    sizes = {"verifiers": 2, "drafters": 2, "routers": 2, "caches": 2, "etcd_nodes": 3}
    # Small pools, so that prompts keep coming from every level of the cache.
    limits = {"kv_cache": "always", "cache_mb": 1, "publish_share": 0.2}
    sizes |= {"target_kv_mb": 2, "draft_kv_mb": 2, "limits": limits}
    other = str(tiny_models.build(folder / "other", seed=1, context=CONTEXT))
    sizes["models"] = [{"target": other, "drafts": [str(draft)], "drafters": 2}]
    with Cluster(folder, target, [draft], timing={"retention_s": 7200}, **sizes) as cluster:
        injector = Faults(cluster, rng, network_faults)
        clients = Clients(
            cluster, rng, min(12, faults), injector.terminated, [cluster.target, other]
        )
        await clients.learn_undisturbed_answers()
        stalls = await measure_stalls(cluster, clients.prompts[0], kills=1 + faults // 20)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(clients.keep_asking())
            for number in track(range(0, faults, FAULTS_AT_ONCE), "Injecting faults"):
                await asyncio.sleep(rng.uniform(0.2, 1))
                await asyncio.gather(*(injector.inject() for _ in range(FAULTS_AT_ONCE)))
                # Or most faults would hit a cluster that is still loading its models.
                if number % 6 == 0:
                    await cluster.healthy()
            for router in cluster.members("router"):
                await cluster.healthy()  # The router may have been restarted by then.
                await injector.lose_router(cluster.member(router.name), clients.prompts[0])
            await cluster.healthy()
            clients.stopping = True
        logs = await audit(cluster, clients.expected)
    faults_by_kind = dict(sorted(injector.counts.items()))
    return {"faults": faults_by_kind, **clients.counts, **logs, "stall after SIGKILL": stalls}


def enter_own_network_namespace():
    if os.environ.get("CHAOS_OUTER_NAMESPACE") is None:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        if not all(map(shutil.which, ["nft", "ip", "unshare"])):
            sys.exit("Install nftables and iproute2, or pass --no-network-faults.")
        os.environ["CHAOS_OUTER_NAMESPACE"] = _namespace()
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    assert os.environ["CHAOS_OUTER_NAMESPACE"] != _namespace()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _namespace():
    return str(Path("/proc/self/ns/net").readlink())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--network-faults", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if options.network_faults:
        enter_own_network_namespace()
    folder = Path(tempfile.mkdtemp(prefix="sdcp-chaos-"))
    print(f"If the run fails, its logs stay in {folder}")
    report = asyncio.run(run(folder, *build_pair(folder), **vars(options)))
    print(json.dumps(report, indent=2))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
