"""A real Prometheus scrapes a loaded cluster, and answers what the dashboards and alerts ask."""

import asyncio
import json
import math
import re
import subprocess
import time
from contextlib import suppress

import aiohttp
import pytest

from tests.cluster.harness import eventually, free_port
from tests.deploy.monitoring import ALERTS, DASHBOARDS, RULES, panel_queries, program, promtool


class Prometheus:
    def __init__(self, address):
        self.address = address

    async def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}"
        async with aiohttp.request("GET", url, params=parameters) as response:
            assert response.ok, (parameters, await response.text())
            return (await response.json())["data"]

    async def values(self, query):
        """Those that a panel can draw."""
        found = [float(s["value"][1]) for s in (await self.get("query", query=query))["result"]]
        return list(filter(math.isfinite, found))

    async def scraped(self, targets):
        """Wait for a new scrape of every target."""
        fresh = f"timestamp(sdcp_ready) > {time.time()}"

        async def all_scraped():
            with suppress(aiohttp.ClientConnectorError, AssertionError):  # it is starting
                return len(await self.values(fresh)) == targets

        await eventually(all_scraped)


@pytest.fixture
def prometheus(cluster, tmp_path):
    discovery = {"files": [str(cluster.home.run / "prometheus-targets.json")]}
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "any name", "file_sd_configs": [discovery]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        yield Prometheus(address)
        process.kill()


def selectors(query):
    """Each by itself, and once for each choice in a pattern: a sum would hide one that is wrong."""
    for selector in re.findall(r"\b(?:sdcp|process)_\w+(?:\{.*?\})?", query):
        if choices := re.search(r'=~"(.*?)"', selector):
            yield from (selector.replace(choices[1], one) for one in choices[1].split("|"))
        else:
            yield selector


async def load(cluster, salt):
    """Every kind of round, and prompts long enough to be looked for in the cache."""
    prompt = [40 + i % 50 for i in range(200)]
    kinds = [{}, {"temperature": 1}, {"temperature": 1}, {"speculate": False}]
    streams = (cluster.stream(prompt, 60, cache_salt=f"{salt}", **kind) for kind in kinds)
    return await asyncio.gather(*streams)


async def test_every_query_of_the_dashboards_and_alerts_gets_data(cluster, prometheus):
    gateways = [member for member in cluster.members() if member.metrics]
    await load(cluster, "so that each drafter's series exist")
    await prometheus.scraped(len(gateways))
    await load(cluster, "measured")
    await prometheus.scraped(len(gateways))

    panels = panel_queries("5m")
    queries = [*panels.values(), *(alert["expr"] for alert in ALERTS)]
    assert not [query for query in queries if re.search(r"vector\(|job ?[=!]", query)]
    asked = {*panels.values(), *(selector for query in queries for selector in selectors(query))}
    assert [query for query in asked if not await prometheus.values(query)] == []

    variables = [v for board in DASHBOARDS.values() for v in board["templating"]["list"]]
    for variable in (variable for variable in variables if variable["type"] == "query"):
        metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found = await prometheus.get(f"label/{label}/values", **{"match[]": metric})
        assert found == sorted(gateway.name for gateway in gateways)

    held = {alert["alert"]: await prometheus.values(alert["expr"]) for alert in ALERTS}
    assert not [a for a in ALERTS if held[a["alert"]] and a["labels"]["severity"] == "critical"]
    for title in ("Speed-up while drafting", "Drafts accepted", "Tokens from drafted rounds"):
        [value] = await prometheus.values(panels["speculation", title, None])
        assert value > 0, title


@pytest.mark.parametrize("role", ["frontend", "router", "verifier", "drafter", "cache"])
async def test_promtool_finds_no_fault_in_the_metrics(shared_cluster, role):
    url = f"http://{shared_cluster.members(role)[0].metrics}/metrics"
    async with aiohttp.request("GET", url, raise_for_status=True) as response:
        promtool("check", "metrics", typed=await response.text())
