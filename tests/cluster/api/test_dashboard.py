"""The live page, in Chromium."""

import json
import os
import re
import shutil
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from signal import SIGCONT, SIGSTOP

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect

from sdcp.cli.commands.sessions import session_id
from sdcp.frontend.dashboard.payoff import judge
from sdcp.protocol.stored.records import CANCELLED, Round
from tests.cluster.harness import free_port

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
async def dashboard(url, complaints=(), **device):
    """The page, and its requests. It must stay on its origin, and log only the given complaints."""
    chromium = shutil.which("chromium") or shutil.which("chromium-headless-shell")
    assert chromium, "Chromium is missing: run `make test`, which fetches it"
    requests, logged = [], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page = await browser.new_page(**device)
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
def frozen(cluster, *uris):
    for uri in uris:
        cluster.signal(uri, SIGSTOP)
    try:
        yield
    finally:
        for uri in uris:
            cluster.signal(uri, SIGCONT)


def all_of(cluster, role):
    return [member.uri for member in cluster.members(role)]


async def first_draft(page):
    await page.locator("#output .accepted").first.wait_for(state="attached")


async def text_of(cluster, answer):
    async with aiohttp.request("GET", f"{cluster.api}/v1/chat/completions/{answer}") as reply:
        return (await reply.json())["choices"][0]["message"]["content"]


def row_of(page, uri):
    return page.locator("#instances tr", has_text=uri.removeprefix("https://"))


async def test_an_answer_is_shown_through_the_loss_of_a_router_and_its_verifier(cluster):
    async with dashboard(cluster.api) as (page, _):
        await expect(page.locator("#instances td[data-tone=good]")).to_have_count(6)
        session = session_id(await send(page, "Hello", 500))
        await first_draft(page)
        verifier = (await cluster.locate(session)).verifier
        # Frozen, since the supervisor could replace a killed one before the page had looked.
        with frozen(cluster, verifier):
            with frozen(cluster, router := cluster.member("router-2").uri):
                await expect(row_of(page, router)).to_contain_text("no answer")
                await expect(row_of(page, verifier)).to_contain_text("gone")
            await expect(page.locator("#summary")).to_contain_text("Finished")
        await expect(page.locator("#outcome")).to_contain_text("500 tokens")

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


async def test_with_no_verifier_up_the_page_is_neither_live_nor_idle(cluster):
    async with dashboard(cluster.api) as (page, _):
        await expect(page.locator("#link")).to_have_text("Live")
        await send(page, "Hello", 1900)
        await expect(page.locator("#instances")).to_contain_text("1 session")
        await expect(page.locator("#verdict")).not_to_have_text("Idle")
        with frozen(cluster, *all_of(cluster, "verifier")):
            await expect(page.locator("#link")).to_have_text("No verifier is up")
            await expect(page.locator("#verdict")).to_have_text("Interrupted")
        await expect(page.locator("#link")).to_have_text("Live")


async def test_the_loss_of_every_drafter_is_an_event_and_is_blamed_only_while_it_lasts(cluster):
    async with dashboard(cluster.api) as (page, _):
        await send(page, "Hello", 1900)
        await first_draft(page)
        with frozen(cluster, *all_of(cluster, "drafter")):
            await expect(page.locator("#events")).to_contain_text("the target goes on alone")
            await expect(page.locator("#timeline .lost").first).to_be_attached()
            await expect(page.locator("#instances td", has_text="gone")).to_have_count(2)
            if await page.locator("#stop").is_enabled():
                await page.locator("#stop").dispatch_event("click")
            await expect(page.locator("#send")).to_be_enabled()
            await send(page, "Hello", 300)
            await expect(page.locator("#payoff")).to_contain_text("Off: no drafter")
            await expect(page.locator("#outcome")).to_contain_text("300 tokens")
        await expect(page.locator("#instances td[data-tone=good]")).to_have_count(6)
        assert "no drafter" not in await page.locator("#payoff").text_content()


async def test_a_verdict_is_worded_and_coloured_by_what_is_known(cluster):
    """Tiny models cannot be held at a speed-up of 1 or in prefill, so these replies are made up."""
    async with aiohttp.request("GET", f"{cluster.api}/dashboard/data/cluster") as reply:
        overview = await reply.json()
    even = Counter(tokens=9, timed_tokens=9, timed_rounds=3, timed_us=1000, plain_us=1004)
    cases = [
        (judge(even, Counter()) | {"ago_s": 0}, "running", "About even, 1.00\u00d7"),
        ({"state": "idle", "ago_s": 0}, "running", "Measuring"),
        ({"state": "off", "reason": "saturated", "ago_s": 9}, "none", "Idle"),
        ({"state": "off", "reason": "saturated", "ago_s": 9}, "running", "Measuring"),
    ]
    async with dashboard(cluster.api) as (page, _):
        await page.route("**/data/cluster", lambda route: route.fulfill(json=overview))
        for payoff, work, headline in cases:
            overview |= {"payoff": payoff, "work": work}
            await expect(page.locator("#verdict[data-tone=idle]")).to_have_text(headline)


async def test_an_answer_is_resumed_after_the_front_end_dies(cluster):
    port = free_port()
    async with (
        cluster.another_front_end(port=port) as (url, front_end),
        dashboard(url, complaints=["net::ERR_"]) as (page, _),
    ):
        answer = await send(page, "Hello", 500)
        await first_draft(page)
        front_end.kill()
        await expect(page.locator("#outcome")).to_contain_text("The front end was lost")
        async with cluster.another_front_end(port=port):
            await expect(page.locator("#outcome")).to_contain_text("500 tokens")
            await expect(page.locator("#outcome")).to_contain_text("cut off at its token limit")
            await expect(page.locator("#summary")).to_contain_text("Finished")
        assert await page.locator("#output").text_content() == await text_of(cluster, answer)


async def test_stopping_an_answer_is_no_failure(cluster):
    async with dashboard(cluster.api) as (page, _):
        session = session_id(await send(page, "Hello", 1900))
        await first_draft(page)
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#summary b[data-tone=idle]")).to_have_text("Stopped")
        await expect(page.locator("#outcome")).to_have_text("Stopped.")
    assert (await cluster.history(session)).records[-1].reason == CANCELLED


async def test_leaving_the_page_cancels_its_answer(cluster):
    async with dashboard(cluster.api) as (page, _):
        session = session_id(await send(page, "Hello", 1900))
        await first_draft(page)
        await page.reload()
        await expect(page.locator("#summary b[data-tone=idle]")).to_have_text("Stopped")
    assert (await cluster.history(session)).records[-1].reason == CANCELLED


async def test_the_page_works_on_a_phone(cluster):
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    async with dashboard(cluster.api, **phone) as (page, _):
        await send(page, "Hello", 12)
        await expect(page.locator("#summary")).to_contain_text("Finished")
        await page.locator("#timeline").tap(position={"x": 24, "y": 50})
        await expect(page.locator("#round")).to_contain_text("Round 2:")

        await expect(page.locator("#instances")).to_contain_text("% accepted")
        for box in ("html", "#instances .scroll"):
            assert await page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")

        await page.get_by_text("What the marks mean").tap()
        await expect(page.locator("#meanings dd").first).to_be_visible()
        explained = set(await page.locator("#meanings dt").all_text_contents())
        assert explained == set(await page.locator(".legend > span").all_text_contents())


async def test_html_stays_text(cluster):
    async with dashboard(cluster.api) as (page, _):
        answer = await send(page, HTML, 30)
        await expect(page.locator("#outcome")).to_contain_text("30 tokens")
        assert await page.locator("#output").text_content() == await text_of(cluster, answer)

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
    (keys := tmp_path / "keys").write_text("key-a name=a\nkey-b\n")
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
        await expect(page.locator("#own-only")).to_be_visible()
        await expect(page.locator("#instances")).to_be_hidden()
        assert "127.0.0.1" not in await page.locator("main").text_content()

        # Straight after its owner's, when the front end remembers where the session is.
        rounds = f"/dashboard/data/answers/{answer}/rounds"
        assert (await http.get(rounds, headers={"Authorization": "Bearer key-b"})).status == 404
        for path in (rounds, "/dashboard/data/cluster"):
            assert (await http.get(path)).status == 401
        assert await page.context.cookies() == []

        await page.get_by_role("button", name="Forget key").click()
        await sign_in("key-b")
        await expect(page.locator("#instances")).to_contain_text("verifier")
        await expect(page.locator("#own-only")).to_be_hidden()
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
