"""What other sites' pages may ask, and what clients may learn of the cluster."""

import pytest

from sdcp.protocol.extensions.activity import Rounds, RoundSummary
from sdcp.protocol.extensions.resources import UNKNOWN_MODEL
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import BadContract
from sdcp.runtime.ports import NoAnswer, Response
from tests.gateway.frontend.stand_ins import URI

BODY = '{"prompt": "a", "max_tokens": 2}'
OTHER = "https://other.example"


async def verdict(http, method="POST", path="/v1/completions", **headers):
    reply = await http.request(method, path, data=BODY, headers=headers)
    return (await reply.json())["error"]["code"] if reply.status == 403 else reply.status


@pytest.mark.parametrize("origin", [OTHER, "null", "http://127.0.0.1:1"])
@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
async def test_without_keys_a_page_from_elsewhere_is_refused(http, backend, method, origin):
    assert await verdict(http, method, Origin=origin) == "origin_not_allowed"
    assert backend.sessions == {}


@pytest.mark.parametrize(
    "host",
    ["other.example", "other.example:8080", "localhost.example", "127.0.0.1.example", "a.", "["],
)
async def test_without_keys_a_name_from_elsewhere_is_refused(http, host):
    assert await verdict(http, Host=host, Origin=f"http://{host}") == "host_not_allowed"
    assert await verdict(http, "GET", "/dashboard/data/cluster", Host=host) == "host_not_allowed"
    assert await verdict(http, "GET", "/health", Host=host) == 200


@pytest.mark.parametrize(
    "host", ["127.0.0.1:80", "[::1]:8080", "localhost", "frontend:8080", "api.ns.svc.cluster.local"]
)
async def test_curl_and_the_live_page_need_no_listing(http, host):
    assert await verdict(http, Host=host) == 200
    assert await verdict(http, Host=host, Origin=f"http://{host}") == 200


async def test_a_listing_or_a_key_lets_them_in(serving):
    headers = {"Origin": OTHER, "Host": "LLM.example:8080"}
    async with serving(cors_origins=[OTHER], allowed_hosts=["llm.example"]) as http:
        assert await verdict(http, **headers) == 200
        asks = {"Access-Control-Request-Method": "DELETE"}
        preflight = await http.options("/v1/responses/x", headers=headers | asks)
        assert "DELETE" in preflight.headers["Access-Control-Allow-Methods"]
        async with serving("key") as guarded:
            assert await verdict(guarded, Authorization="Bearer key", **headers) == 200


@pytest.mark.parametrize(
    ("fields", "sees_all"),
    [("", True), ("name=x operator=true", True), ("name=x", False), ("operator=false", False)],
)
async def test_only_an_operator_sees_the_cluster_on_the_page(serving, backend, fields, sees_all):
    summary = RoundSummary(epoch=1, drafter=URI, m=2, accepted=1, emitted=2, action=5)
    rounds = Rounds(epoch=1, state=5, round=1, rounds=[summary], reason=f"{URI} failed")
    send = backend.send

    async def send_rounds(uri, request, timeout_s):
        if request.path.endswith("/rounds"):
            return Response(200, codec.encode(rounds))
        return await send(uri, request, timeout_s)

    backend.send = send_rounds
    async with serving(f"key {fields}") as http:
        http.session.headers["Authorization"] = "Bearer key"
        answer = (await (await http.post("/v1/completions", data=BODY)).json())["id"]
        cluster = await http.get("/dashboard/data/cluster")
        own = await http.get(f"/dashboard/data/answers/{answer}/rounds")
        assert [listed["name"] for listed in (await cluster.json())["answers"]] == [answer]
        assert (await own.json())["rounds"][0]["accepted"] == 1
        assert ("history" in await cluster.json()) == sees_all
        assert [URI in await reply.text() for reply in (cluster, own)] == [sees_all] * 2


@pytest.mark.parametrize(
    "cause",
    [
        "https://secret:9443 did not answer: timed out",
        "etcd: DNS resolution failed for secret.svc:2379",
        "Triton: secret at ipv4:10.1.2.3 refused",
        "secret at [fd00::12] refused",
        "/var/secret/store: no space",
    ],
)
async def test_no_error_shows_an_address(http, node, backend, caplog, cause):
    backend.failure, backend.script = cause, [40]
    asks = [("/v1/completions", {"prompt": "a"}), ("/v1/responses", {"input": "a"})]
    texts = []
    for path, body in asks:
        for stream in (False, True):
            texts.append(await (await http.post(path, json=body | {"stream": stream})).text())
    made = await (await http.post("/v1/responses", json={"input": "a", "background": True})).json()
    texts.append(await (await http.get(f"/v1/responses/{made['id']}")).text())

    async def fail(*_):
        raise NoAnswer(cause)

    backend.send, node.timing = fail, node.timing.model_copy(update={"stall_s": 0.01})
    texts += [await (await http.post(path, json=body)).text() for path, body in asks]
    assert [text for text in texts if "secret" in text or "log says which" not in text] == []
    assert cause in [getattr(record, "cause", None) for record in caplog.records]


@pytest.mark.parametrize(("code", "status"), [(UNKNOWN_MODEL, 503), (None, 400)])
async def test_a_routers_refusal_is_known_by_its_code(http, backend, code, status):
    async def refuse(*_):
        return Response.of_problem(BadContract("in any words", code))

    backend.send = refuse
    assert await verdict(http) == status
