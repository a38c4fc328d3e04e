"""What goes wrong in a seed's run, and how the cluster is healed afterwards."""

import asyncio
import logging
from dataclasses import replace

from sdcp.runtime.ports import NoAnswer

log = logging.getLogger("sdcp.simulation")

POISON = [15] * 8  # every model raises on a text that starts so
FAULTS_END_S = 7


def is_poisoned(tokens):
    return tokens[: len(POISON)] == POISON


def heal(world):
    log.info("FAULTS END")
    world.network.heal()
    world.database.error_after_apply = 0
    for cache in world.caches:
        for bucket in (cache.bucket, cache.answers):
            bucket.dead = bucket.full = False
    for machine in world.machines:
        if machine.process.terminating:
            world.kill(machine)
        world.loop.resume(machine.process)
        world.boot(machine)
        if machine.server:
            machine.server.up, machine.server.fails_on = True, is_poisoned


async def inject_fault(world):
    rng = world.rng
    await asyncio.sleep(rng.uniform(0.5, FAULTS_END_S))
    fault = rng.choice(_FAULTS)
    machine = rng.choice(world.machines + world.verifiers)
    duration_s = rng.choice([0.05, 0.5, 1.5, 3]) * rng.uniform(0.5, 1.5)
    log.info("FAULT %s %s for %.2f s", fault.__name__, machine.uri, duration_s)
    await fault(world, machine, duration_s)


async def _crash(world, machine, duration_s):
    world.kill(machine, silently=world.rng.random() < 0.3)
    await asyncio.sleep(duration_s)
    world.boot(machine)


async def _lose_a_router(world, *_):
    """Kill a router for good, so the others must take over its share."""
    if len(left := [router for router in world.routers if not router.is_lost]) > 1:
        (router := world.rng.choice(left)).is_lost = True
        world.kill(router, silently=world.rng.random() < 0.5)


async def _crash_everything(world, _, duration_s):
    for machine in world.machines:
        world.kill(machine)
    await asyncio.sleep(duration_s)
    for machine in world.machines:
        world.boot(machine)


async def _drain(world, machine, duration_s):
    if machine.gateway:
        world.drain(machine)
        await asyncio.sleep(world.timing.drain_s + duration_s)
        world.boot(machine)


async def _pause(world, machine, duration_s):
    process = machine.process
    process.paused = True
    await asyncio.sleep(duration_s)
    world.loop.resume(process)


async def _partition(world, machine, duration_s):
    rng = world.rng
    other = rng.choice([None, None, "etcd", *world.by_uri])
    links = rng.sample([(machine.uri, other), (other, machine.uri)], rng.choice([1, 2, 2]))
    await _cut(world, links, duration_s)


async def _cut_off_from_all_but_clients(world, machine, duration_s):
    others = ["etcd", *(router.uri for router in world.routers)]
    links = [link for other in others for link in ((machine.uri, other), (other, machine.uri))]
    await _cut(world, links, duration_s)


async def _lose_verdicts(world, _, duration_s):
    """Drop verdicts now and then, so that drafters retry rounds that are already committed."""
    links = [(v.uri, d.uri) for v in world.verifiers for d in world.drafters]
    for _ in range(round(10 * duration_s) + 1):
        await _cut(world, links, 0.1)
        await asyncio.sleep(0.1)


async def _lose_check(world, *_):
    router, verifier = world.rng.choice(world.routers), world.rng.choice(world.verifiers)
    if router.gateway:
        lose_one_call(router, verifier, "GET", reset=world.rng.random() < 0.5)


def lose_one_call(router, callee, method, reset):
    """Lose the router's next such call, by a reset or a time-out. The event says that it was."""
    transport, lost = router.gateway._node.transport, asyncio.Event()
    send = transport.send

    async def lossy(base_uri, request, timeout_s):
        if lost.is_set() or (base_uri, request.method) != (callee.uri, method):
            return await send(base_uri, request, timeout_s)
        lost.set()
        await asyncio.sleep(0 if reset else timeout_s)
        raise NoAnswer("the call was lost")

    transport.send = lossy
    return lost


async def _stop_standing_by(world, *_):
    """Until its next restart, a drafter does without the feature, like a peer of the spec."""
    if world.drafters and (machine := world.rng.choice(world.drafters)).gateway:
        drop_feature(machine, "standby")


def drop_feature(machine, name):
    features = machine.gateway.features
    machine.gateway.features = lambda: [feature for feature in features() if feature != name]


async def _lose_etcd(world, _, duration_s):
    await _cut(world, [(None, "etcd"), ("etcd", None)], duration_s)


async def _cut(world, links, duration_s):
    world.network.cut += links
    await asyncio.sleep(duration_s)
    for link in links:
        world.network.cut.remove(link)


async def _bad_network(world, _, duration_s):
    kind = world.rng.choice(["loss", "duplication", "lateness"])
    setattr(world.network, kind, world.rng.choice([0.02, 0.1, 0.3]))
    await asyncio.sleep(2 * duration_s)
    setattr(world.network, kind, 0)


async def _unknown_outcomes(world, _, duration_s):
    world.database.error_after_apply = 0.4
    await asyncio.sleep(duration_s)
    world.database.error_after_apply = 0


async def _lose_watches(world, *_):
    world.database.lose_watches()


async def _crash_triton(world, machine, duration_s):
    if server := machine.server:
        server.lose_kv()
        server.up = duration_s < 0.1  # a short one is an eviction
        await asyncio.sleep(duration_s)
        server.up = True


async def _fail_passes(world, machine, duration_s):
    """The model still answers `info`, as one does whose device has failed."""
    if server := machine.server:
        server.fails_on = lambda _: True
        await asyncio.sleep(duration_s)
        server.fails_on = is_poisoned


async def _damage_the_cache(world, *_):
    for cache in world.caches:
        cache.bucket.damage()
        if memory := cache.gateway and cache.gateway._memory:
            for name in list(memory._pages.by_use):
                memory.drop(name)
            for name, leased in memory.leased.items():
                memory.leased[name] = replace(leased, body=leased.body[:-1] + b"\1")


async def _fail_the_store(world, _, duration_s):
    cache, fault = world.rng.choice(world.caches), world.rng.choice(["dead", "full"])
    for bucket in (cache.bucket, cache.answers):
        setattr(bucket, fault, True)
    await asyncio.sleep(duration_s)
    for bucket in (cache.bucket, cache.answers):
        setattr(bucket, fault, False)


_FAULTS = [
    *[_damage_the_cache] * 2,
    _fail_the_store,
    *[_crash, _pause, _partition, _bad_network] * 3,
    _crash_everything,
    *[_lose_a_router] * 2,
    _drain,
    _cut_off_from_all_but_clients,
    _lose_etcd,
    *[_lose_verdicts, _lose_check] * 2,
    _unknown_outcomes,
    _lose_watches,
    _stop_standing_by,
    _crash_triton,
    _fail_passes,
]
