"""How many sessions ask a router at once, and in which order the refused ones ask again."""

import asyncio

from sdcp.frontend.sessions.fair_queue import FairQueue
from sdcp.protocol.wire.problems import Overloaded
from tests.gateway.frontend.streams import until


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def batches_of_a_burst(queue, sessions):
    """How many sessions ask at once of a slow router, which accepts all that ask in one go."""
    asking, sizes = [], []

    async def ask():
        asking.append(reply := asyncio.Event())
        await reply.wait()

    burst = asyncio.gather(*(queue.run(b"key", ask) for _ in range(sessions)))
    while sum(sizes) < sessions:
        await settle()
        sizes.append(len(asking))
        while asking:
            asking.pop().set()
    await burst
    return sizes


async def test_a_slow_router_that_has_room_is_asked_for_more_and_more_at_once():
    assert len(await batches_of_a_burst(FairQueue(), 2000)) < 20


async def test_each_burst_starts_with_few_at_once():
    queue = FairQueue()
    assert [(await batches_of_a_burst(queue, 500))[0] for _ in range(2)] == [16, 16]


async def test_another_key_does_not_queue_behind_all_that_were_asking_when_it_came():
    queue, replying, order, is_full = FairQueue(), asyncio.Event(), [], True

    def serve(key):
        async def ask():
            await replying.wait()
            if is_full:
                raise Overloaded("full")
            order.append(key)

        return asyncio.create_task(queue.run(key, ask))

    tasks = [serve(b"busy") for _ in range(100)]
    await settle()
    tasks.append(serve(b"other"))
    await settle()
    replying.set()
    await settle()
    is_full = False
    await asyncio.gather(*tasks)
    assert order.index(b"other") <= 1


async def test_keys_take_turns_and_a_session_that_leaves_gives_up_its_turn():
    queue, places, order = FairQueue(), 0, []

    async def ask(key):
        nonlocal places
        if not places:
            raise Overloaded("full")
        places -= 1
        order.append(key)

    keys = [b"a"] * 6 + [b"b"] * 3 + [b"c"]
    tasks = [asyncio.create_task(queue.run(key, lambda key=key: ask(key))) for key in keys]
    await until(lambda: len(queue) == len(keys))
    tasks.pop(6).cancel()
    for served in range(1, len(tasks) + 1):
        places = 1
        await until(lambda served=served: len(order) == served)
    assert b"".join(order) == b"acababaaa"
