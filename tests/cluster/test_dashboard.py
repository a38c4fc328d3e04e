"""The live page, in Chromium."""

import json
import os
import re
import shutil
from contextlib import asynccontextmanager, contextmanager
from signal import SIGCONT, SIGSTOP

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect

from sdcp.cli.sessions import session_id
from sdcp.protocol.records import Round

FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HTML = '</textarea><img src=x onerror="document.title=1"><script>document.title=1</script>&amp;'

expect.set_options(timeout=60_000)  # it only ends a hang


@asynccontextmanager
async def dashboard(url, complaints=()):
    """The page, and its requests. It must stay on its origin, and log only the given complaints."""
    chromium = shutil.which("chromium") or shutil.which("chromium-headless-shell")
    assert chromium, "Chromium is missing: run `make test`, which fetches it"
    requests, logged = [], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page = await browser.new_page()
        page.on("request", lambda request: requests.append(request))
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(str(error)))
        await page.goto(f"{url}/dashboard")
        yield page, requests
        await browser.close()
    assert all(request.url.startswith(f"{url}/") for request in requests)
    assert [line for line in logged if not any(word in line for word in complaints)] == []


async def send(page, prompt, max_tokens):
    """By keyboard. Returns the answer's id."""
    await page.get_by_label("Most tokens").fill(str(max_tokens))
    await page.locator("#prompt").fill(prompt)
    async with page.expect_response("**/v1/chat/completions") as sent:
        await page.keyboard.press("Enter")
    return (await sent.value).headers["x-request-id"]


@contextmanager
def frozen(cluster, uri):
    cluster.signal(uri, SIGSTOP)
    try:
        yield
    finally:
        cluster.signal(uri, SIGCONT)


def row_of(page, uri):
    return page.locator("#instances tr", has_text=uri.removeprefix("https://"))


async def test_an_answer_is_shown_through_the_loss_of_a_router_and_its_verifier(cluster):
    async with dashboard(cluster.api) as (page, _):
        await expect(page.locator("#instances td[data-tone=good]")).to_have_count(6)
        session = session_id(await send(page, "Hello", 800))
        await page.locator("#output .accepted").first.wait_for(state="attached")
        verifier = (await cluster.locate(session)).verifier
        # Frozen, since the supervisor could replace a killed one before the page had looked.
        with frozen(cluster, verifier):
            with frozen(cluster, router := cluster.member("router-2").uri):
                await expect(row_of(page, router)).to_contain_text("no answer")
                await expect(row_of(page, verifier)).to_contain_text("gone")
            await expect(page.locator("#summary")).to_contain_text("Finished")
        await expect(page.locator("#outcome")).to_contain_text("800 tokens")

        history = await cluster.history(session)
        rounds = [record for record in history.records if isinstance(record, Round)]
        origins = [f"token {origin.name.lower()}" for r in rounds for origin in r.origins()]
        classes = "spans => spans.map(span => span.className)"
        assert await page.locator("#output span").evaluate_all(classes) == origins
        for kind in ("accepted", "corrected", "added"):
            shapes = await page.locator(f"#timeline path.{kind}").get_attribute("d")
            assert shapes.count("M") == origins.count(f"token {kind}") > 0

        first = next(r for r in rounds if r.verdict.epoch == 2).verdict
        successor = history.fence.owner.removeprefix("https://")
        await expect(page.locator("#events")).to_contain_text(
            f"Round {first.round}: failover to {successor}, epoch 2"
        )
        await expect(page.locator("#timeline .failover").first).to_be_attached()
        await expect(page.locator("#throughput .failover").first).to_be_attached()
        await expect(page.locator("#acceptance .line").first).to_be_attached()

        await page.locator("#timeline").press("Home")
        await page.keyboard.press("ArrowRight")
        await expect(page.locator("#round")).to_contain_text(
            re.compile(f"Round 2: .* drafted {rounds[1].m}, {rounds[1].verdict.accepted} accepted")
        )
        await expect(page.locator("#instances td[data-tone=good]")).to_have_count(6)


async def test_html_stays_text(cluster):
    async with dashboard(cluster.api) as (page, _):
        answer = await send(page, HTML, 30)
        await expect(page.locator("#outcome")).to_contain_text("30 tokens")
        async with aiohttp.request("GET", f"{cluster.api}/v1/chat/completions/{answer}") as reply:
            said = (await reply.json())["choices"][0]["message"]["content"]
        assert await page.locator("#output").text_content() == said

        # The tiny model cannot be made to write HTML, so these replies are made up.
        origins = [{"text": text, "origin": "accepted"} for text in (HTML, *HTML)]
        chunks = [{"choices": [{"origins": origins}]}, {"error": {"message": HTML}}]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        round_ = {"epoch": 2, "drafter": HTML, "m": 2, "accepted": 1, "emitted": 2}
        rounds = {"state": "fail", "reason": HTML, "verifier": HTML, "epoch": 2, "rounds": [round_]}
        await page.route("**/rounds?*", lambda route: route.fulfill(json=rounds))
        await page.route(
            "**/completions",
            lambda route: route.fulfill(body=events, headers={"X-Request-Id": answer}),
        )
        await send(page, HTML, 30)
        await expect(page.locator("#output")).to_have_text(2 * HTML)
        for place in ("#outcome", "#summary", "#events", "#timeline"):
            await expect(page.locator(place)).to_contain_text(HTML)
        await expect(page.locator("main img, main script")).to_have_count(0)
        assert await page.title() == "sdcp"


async def test_a_key_is_required_and_shows_only_its_own_answers(cluster, tmp_path):
    (keys := tmp_path / "keys").write_text("key-a\nkey-b\n")
    async with (
        cluster.another_front_end("--api-keys", keys) as (url, _),
        dashboard(url, complaints=["status of 401", "status of 404"]) as (page, requests),
        aiohttp.ClientSession(url) as http,
    ):

        async def sign_in(key):
            await expect(page.get_by_label("API key")).to_be_focused()
            await expect(page.locator("main")).to_be_hidden()
            await page.keyboard.type(f"{key}\n")

        await sign_in("key-c")
        await expect(page.get_by_role("alert")).to_contain_text("does not know that key")
        await sign_in("key-a")
        answer = await send(page, "A secret", 20)
        await expect(page.locator("#summary")).to_contain_text("20 tokens")
        await page.reload()
        await expect(page.locator("#recent")).to_have_value(answer)
        await expect(page.locator("#summary")).to_contain_text("20 tokens")

        # Straight after its owner's, when the front end remembers where the session is.
        rounds = f"/dashboard/data/answers/{answer}/rounds"
        assert (await http.get(rounds, headers={"Authorization": "Bearer key-b"})).status == 404
        for path in (rounds, "/dashboard/data/cluster"):
            assert (await http.get(path)).status == 401
        assert await page.context.cookies() == []

        await page.get_by_role("button", name="Forget key").click()
        await sign_in("key-b")
        await expect(page.locator("#recent")).to_have_text("No recent answers")
        await page.get_by_label("An answer's id").fill(answer)
        await page.keyboard.press("Enter")
        await expect(page.locator("#summary")).to_contain_text("no such answer for this API key")
    assert not any("key-" in request.url for request in requests)
    assert not any("key-" in log.read_text() for log in cluster.home.logs.glob("frontend-*.log"))


@pytest.fixture
async def http(cluster):
    async with aiohttp.ClientSession(cluster.api) as session:
        yield session


async def test_without_keys_the_listing_gives_no_answer_away(http):
    body = {"prompt": "a", "max_tokens": 5, "n": 2, "sdcp": {"speculate": False}}
    answer = (await (await http.post("/v1/completions", json=body)).json())["id"]
    overview = await (await http.get("/dashboard/data/cluster")).text()
    name = json.loads(overview)["answers"][0]["name"]
    assert (await http.get(f"/v1/completions/{name}")).status == 404

    path = f"/dashboard/data/answers/{name}/rounds"
    rounds = await (await http.get(path, params={"choice": 1})).text()
    assert json.loads(rounds)["rounds"][0]["alone"] == "not_requested"
    assert answer.removeprefix("cmpl-") not in overview + rounds
    for bad in ({"choice": 2}, {"from": "-1"}):
        assert (await (await http.get(path, params=bad)).json())["error"]["param"] in bad


async def test_the_page_allows_nothing_from_elsewhere(http):
    page = await http.get("/dashboard/")
    assert page.url.path == "/dashboard"
    policy = dict(
        part.split(" ", 1) for part in page.headers["Content-Security-Policy"].split("; ")
    )
    assert (policy["default-src"], policy["frame-ancestors"]) == ("'none'", "'none'")
    assert {value for name, value in policy.items() if "-src" in name} == {"'none'", "'self'"}
