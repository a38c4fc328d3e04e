"""Fetching a prefix that several sessions want."""

import asyncio
from types import SimpleNamespace

from sdcp.roles.cache_client.page_loader import PageLoader
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp.runtime.tuning import Limits


async def test_sessions_that_arrive_together_fetch_a_prefix_once():
    fetched, adopted = [], []

    async def levels(names, reading):
        return [2] * len(names)

    async def get(name):
        fetched.append(name)
        return name

    async def adopt(pages):
        adopted.extend(pages)
        return True

    scheduler = SimpleNamespace(
        info=SimpleNamespace(page_bytes=1, page_tokens=1), times=PassTimes()
    )
    stored = SimpleNamespace(scheduler=scheduler, usable=True, levels=levels, get=get)
    loader = PageLoader(SimpleNamespace(limits=Limits()), stored)
    names = [bytes([page]) for page in range(20)]
    loaded = await asyncio.gather(*(loader.load(names, adopt) for _ in range(3)))
    assert (loaded, fetched, adopted) == ([True, False, False], names, names)
