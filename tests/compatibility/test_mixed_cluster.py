"""The gateways and models of the release and of this checkout work together in one cluster."""

import asyncio
from collections import Counter
from functools import partial
from itertools import cycle, product
from uuid import uuid4

import aiohttp
import pytest

from tests import tiny_models
from tests.cluster.harness import eventually
from tests.compatibility.driving import (
    GREEDY,
    NEW,
    OLD,
    PROMPT,
    SAMPLED,
    SEEDED,
    Completions,
    cached_tokens,
    request,
    tokens_of,
)
from tests.compatibility.mixed_cluster import ROLES, MixedCluster

pytestmark = pytest.mark.xdist_group("compatibility")

SHORT, LONG = 30, 300
KINDS = {"greedy": GREEDY, "seeded": SEEDED, "sampled": SAMPLED}
ACCEPTED = "sdcp_spec_decode_num_accepted_tokens_total"
COMMITTED = "sdcp_generation_tokens_total"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, pair):
    cluster = MixedCluster(tmp_path_factory.mktemp("mixed"), pair)
    try:
        asyncio.run(cluster.start())
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def undisturbed(cluster):
    """The greedy and the seeded answer of the release's verifier and model, with no drafter."""

    async def ask():
        await cluster.ready()
        answers = (cluster.apis[OLD].create(request(LONG, **o)) for o in (GREEDY, SEEDED))
        return dict(zip(("greedy", "seeded"), await asyncio.gather(*answers), strict=True))

    with cluster.under_router(OLD):
        cluster.serve("verifier", OLD, models=OLD)
        return asyncio.run(ask())


def assert_sampled_from(target, answer):
    """Each token is one that `top_k` allows, and the logprobs are those of stock transformers."""
    tokens, logprobs = tokens_of(answer), answer["choices"][0]["logprobs"]
    rows = tiny_models.reference_logits(target, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]
    rows = rows.log_softmax(-1)
    chosen = rows[range(len(tokens)), tokens]
    assert all(chosen > rows.topk(SAMPLED["top_k"]).values[:, -1] - tiny_models.EPSILON)
    assert logprobs["token_logprobs"] == pytest.approx(chosen.tolist(), abs=tiny_models.EPSILON)
    best = [max(alternatives.values()) for alternatives in logprobs["top_logprobs"]]
    assert best == pytest.approx(rows.amax(-1).tolist(), abs=tiny_models.EPSILON)


@pytest.mark.parametrize("gateways", [OLD, NEW], ids="{} gateways".format)
async def test_gateways_call_the_other_releases_models(cluster, undisturbed, pair, gateways):
    api = cluster.apis[gateways]

    async def pages_published():
        instances = cluster.sdcp_json(gateways, "status")["instances"]
        return not any(i["sessions"] or i["unpublished_pages"] for i in instances)

    async def move_pages_to(models):
        """The present model computes the prompt, and `models` must take in its pages."""
        body = request(1, **GREEDY, cache_salt=uuid4().hex)
        await api.create(body)
        await eventually(pages_published)
        cluster.kill(f"verifier-{gateways}")
        cluster.serve("verifier", gateways, models)
        await cluster.ready()
        answer = await api.create(body)
        assert cached_tokens(answer) == len(PROMPT) - 1
        assert_sampled_from(pair[0], answer)

    async def check_every_kind():
        for kind, options in KINDS.items():
            answer = await api.create(request(SHORT, **options))
            assert len(tokens_of(answer)) == SHORT
            assert answer["usage"]["sdcp"]["rounds"] < SHORT
            assert_sampled_from(pair[0], answer)
            if kind in undisturbed:
                assert tokens_of(answer) == tokens_of(undisturbed[kind])[:SHORT]

    with cluster.under_router(gateways):
        cluster.serve("verifier", gateways, models=gateways)
        cluster.serve("drafter", gateways, models=gateways.other)
        await cluster.ready()
        for models in (gateways.other, gateways):
            await move_pages_to(models)
            await check_every_kind()


async def fail_over(cluster, source, kind, expected, progress):
    """Give each verifier an answer, kill the source's once its metric `progress` has grown, and
    read both answers to their ends. Returns their ids.
    """
    verifier = f"verifier-{source}"
    before = await cluster.metric(verifier, progress)

    async def under_way():
        return await cluster.metric(verifier, progress) > before + 10

    # The salts differ, so no shared prefix draws the second answer to the first one's verifier.
    starts = {
        version: await api.begin(request(LONG, **KINDS[kind], cache_salt=uuid4().hex))
        for version, api in cluster.apis.items()
    }
    await eventually(under_way)
    cluster.kill(verifier)
    for version, start in starts.items():
        assert await cluster.apis[version.other].resume(*start) == tokens_of(expected[kind])
    return [chunk["id"] for _, chunk in starts.values()]


@pytest.mark.parametrize("router", [OLD, NEW], ids="{} router".format)
async def test_drafted_answers_fail_over_in_each_direction(cluster, undisturbed, router):
    def drafted_at_both_verifiers(answer):
        records = cluster.sdcp_json(router, "audit", answer)["records"]
        return len({record["epoch"] for record in records if record["accepted"]}) > 1

    # Between the two routers, each direction gets both kinds of request.
    kinds = {router: "greedy", router.other: "seeded"}
    with cluster.under_router(router):
        cluster.serve("drafter", router.other, models=router.other)
        cluster.serve("verifier", NEW, models=NEW)
        for source in (OLD, NEW):
            cluster.serve("verifier", OLD, models=OLD)  # The second time, this is a restart.
            await cluster.ready()
            answers = await fail_over(cluster, source, kinds[source], undisturbed, ACCEPTED)
            assert any(map(drafted_at_both_verifiers, answers))


@pytest.mark.parametrize("router", [OLD, NEW], ids="{} router".format)
async def test_answers_that_may_back_off_fail_over(cluster, undisturbed, router):
    """Backing off is the default. Measured times decide it, so no accepted draft is required."""
    with cluster.under_router(router, SDCP_LIMITS__BACK_OFF="true"):
        cluster.serve("drafter", router, models=router)
        for version in (OLD, NEW):
            cluster.serve("verifier", version, models=version)
        await cluster.ready()
        await fail_over(cluster, router, "seeded", undisturbed, COMMITTED)
        assert await cluster.metric(f"router-{router}", "sdcp_failovers_total")


async def test_a_verifier_of_the_release_never_gets_a_request_that_it_would_serve_in_part(cluster):
    body = request(SHORT, **GREEDY, logit_bias={"7": 100})
    with cluster.under_router(NEW):
        cluster.serve("verifier", OLD, models=OLD)
        await cluster.ready()
        with pytest.raises(AssertionError, match="processors"):
            await cluster.apis[NEW].create(body)
        cluster.serve("verifier", NEW, models=NEW)
        cluster.serve("drafter", OLD, models=OLD)
        await cluster.ready()
        answers = await asyncio.gather(*(cluster.apis[NEW].create(body) for _ in range(4)))
    assert list(map(tokens_of, answers)) == [[7] * SHORT] * 4


async def test_a_rolling_upgrade_under_load_loses_no_answer(cluster, undisturbed):
    """Two gateways of each role go from the release to this code, in the manual's order."""
    ids, broken, stopping = [], Counter(), False

    async def through_either_front_end(call):
        """As a load balancer would. Any error from a front end that answers fails the test."""
        apis = cycle(cluster.apis.values())
        while True:
            try:
                return await call(next(apis))
            except aiohttp.ClientError as error:
                broken[type(error).__name__] += 1
                await asyncio.sleep(0.05)

    async def keep_asking(kind):
        while not stopping:
            body = request(LONG, **KINDS[kind], cache_salt=uuid4().hex)
            start = await through_either_front_end(partial(Completions.begin, body=body))
            tokens = await through_either_front_end(lambda api, start=start: api.resume(*start))
            assert tokens == tokens_of(undisturbed[kind])
            ids.append(start[1]["id"])

    def serve(role, name, code):
        cluster.serve(role, name, name if role in ("verifier", "drafter") else None, code)

    with cluster.under_router(OLD):
        for role in ("cache", "frontend"):
            cluster.kill(f"{role}-{NEW}")
        for role in ROLES:
            serve(role, NEW, OLD)
        for role in ("verifier", "drafter"):
            serve(role, OLD, OLD)
        await cluster.ready()
        async with asyncio.TaskGroup() as clients:
            for kind in ("greedy", "seeded", "greedy"):
                clients.create_task(keep_asking(kind))
            for role, name in product(
                ("router", "cache", "verifier", "drafter", "frontend"), (OLD, NEW)
            ):
                await cluster.terminate(f"{role}-{name}")
                serve(role, name, NEW)
                await cluster.ready()
            upgraded_at = len(ids)
            await eventually(lambda: asyncio.sleep(0, len(ids) > upgraded_at + 3))
            stopping = True
        for answer_id in (ids[0], ids[-1]):
            fetched = await cluster.apis[NEW].call(f"/{answer_id}")
            assert tokens_of(fetched) in map(tokens_of, undisturbed.values())
            assert not cluster.sdcp_json(NEW, "audit", answer_id)["faults"]
        sessions = cluster.sdcp_json(NEW, "sessions")
        assert any(session["epoch"] > 1 for session in sessions)
        print(f"{len(ids)} answers, {sum(s['epoch'] > 1 for s in sessions)} moved, {dict(broken)}")
    for role in ("cache", "frontend"):  # The other tests expect these to be of the release.
        cluster.kill(f"{role}-{OLD}")
        serve(role, OLD, OLD)
