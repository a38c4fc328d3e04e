"""The draft's resources, as another implementation would use them."""

import base64
import copy
import json
import socket
import struct
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from sdcp.cluster.admin.certs import Authority
from sdcp.protocol.wire.q_rows import SPARSE_MEDIA_TYPE, QRows
from tests import tiny_models
from tests.cluster.harness import CONTEXT
from tests.cluster.protocol.outsider import DRAFTER, Outsider, curl

PROMPT = [10, 20, 30]
VOCAB = tiny_models.VOCAB


@pytest.fixture(scope="module")
def outsider(shared_cluster):
    return Outsider(shared_cluster)


@pytest.fixture
def start(outsider, cluster):
    sessions = []

    def start(prompt=PROMPT, **terms):
        sessions.append(outsider.session(prompt, **terms).start())
        return sessions[-1]

    yield start
    for session in sessions:
        session.cancel()


def greedy_continuation(model, count):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(int(tiny_models.reference_logits(model, tokens)[-1].argmax()))
    return tokens[len(PROMPT) :]


def test_curl_completes_a_round(start, llama):
    session, best = start(), greedy_continuation(llama[0], 3)
    verdict = session.propose([*best[:2], best[2] ^ 1, 5]).message
    assert (verdict["round"], verdict["accepted"], verdict["emitted"]) == (1, 2, best)
    digest = session.state["digest"]
    for token in best:
        digest = sha256(digest + struct.pack(">I", token)).digest()
    assert verdict["digest"] == digest
    assert session.propose([7]).message == verdict, "a retry gets the same verdict"
    output = session.output(2).message
    assert (output["from"], output["tokens"], output["final"]) == (2, best[1:], False)


def test_rule_2_takes_dense_rows_from_the_cache(start, outsider):
    session = start(rule=2, sampling={"seed": 5})
    rows = f"{outsider.cache}/objects/{session.name}"
    assert session.propose([7], q_rows=rows).problem == (409, "sdcp-q-unavailable")
    one_hot = np.eye(VOCAB, dtype="<f4")[[7, 8]].tobytes()
    assert outsider.send("drafter", "PUT", rows, one_hot, "application/octet-stream").status == 204
    assert session.propose([7, 9], q_rows=rows).problem == (422, "sdcp-bad-proposal")
    assert outsider.send("router", "DELETE", rows).status == 403, "the lease is the drafter's"
    assert session.propose([7, 8], q_rows=rows).message["round"] == 1
    assert outsider.send("drafter", "DELETE", rows).status == 204


def test_sparse_rows_are_served_dense_and_expire(outsider, cluster):
    rows = QRows.from_dense(np.eye(4, dtype="<f4").tobytes(), 4)
    url = f"{outsider.cache}/objects/sparse"
    outsider.send("drafter", "PUT", url, rows.to_sparse(), SPARSE_MEDIA_TYPE)
    assert outsider.send("verifier", "GET", url).body == rows.to_dense()
    outsider.send("drafter", "PUT", url + "?lease_ms=0", b"gone", "application/octet-stream")
    assert outsider.send("verifier", "GET", url).status == 404


def test_a_prompt_may_come_by_reference(start, outsider, llama):
    url = f"{outsider.cache}/objects/prompt"
    outsider.send("router", "PUT", url, struct.pack(">3I", *PROMPT), "application/octet-stream")
    best = greedy_continuation(llama[0], 2)
    assert start(prompt=url).propose(best[:1]).message["emitted"] == best
    outsider.send("router", "DELETE", url)


def test_an_address_that_is_not_configured_is_never_followed(start, outsider):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        elsewhere = f"https://127.0.0.1:{mock.getsockname()[1]}"
        session = start(rule=2)
        assert session.propose([7], q_rows=f"{elsewhere}/objects/q").status == 409
        assert outsider.session(f"{elsewhere}/objects/p").open().status == 422
        for disguised in (f"{outsider.cache}@{elsewhere[8:]}", f"{outsider.cache}/../{elsewhere}"):
            assert session.propose([7], q_rows=f"{disguised}/objects/q").status == 409
        assert outsider.session(PROMPT).open(commit_log=elsewhere).status == 422

        # These are only hints, so the message succeeds without them.
        resume = {"round": 0, "committed": 0, "digest": session.state["digest"]}
        resume |= {"committed_tokens": elsewhere, "target_kv": elsewhere}
        session = start(list(range(200)))
        assert session.open(epoch=2, prompt_kv=elsewhere, resume=resume).status == 200
        session.common["epoch"] = 2
        assert session.start().propose([7], draft_kv=elsewhere).status == 200

        drafter = outsider.instances("drafter")[0]["uri"]
        for member, status in {"verifier": 403, "prompt": 422, "committed_tokens": 204}.items():
            message = session.assignment(drafter=drafter, **{member: f"{elsewhere}/objects/t"})
            assert (
                outsider.send("router", "POST", f"{drafter}/assignments", message).status == status
            )
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_our_drafter_serves_an_outside_router(start, outsider, llama):
    session, drafter = start(max_new=20), outsider.instances("drafter")[0]["uri"]
    assignment = session.assignment(drafter=drafter)
    outsider.send("router", "PUT", session.url("/drafter"), assignment)
    assert outsider.send("router", "POST", f"{drafter}/assignments", assignment).status == 204
    for _ in range(200):
        if (output := session.output().message)["final"]:
            break
    assert output["finish"] == 4
    assert output["tokens"] == greedy_continuation(llama[0], 20)


def test_a_policy_changes_later_rounds(start, outsider, llama):
    session = start(rule=2, self_load=100, max_new=10, sampling={"temperature_milli": 2000})
    policy = {"session": session.id, "from_round": 1, "sampling": {"top_k": 1}}
    assert outsider.send("router", "POST", session.url("/policy"), policy).status == 200
    outsider.send("router", "POST", session.url("/self-decode"))
    assert session.output(10).message["final"]
    assert session.output().message["tokens"] == greedy_continuation(llama[0], 10)


def test_each_problem_type(start):
    session = start(max_new=1)
    assert session.propose([7], epoch=2).problem == (409, "sdcp-stale-epoch")
    stale = session.propose([7], base=3)
    assert stale.problem == (409, "sdcp-stale-base")
    assert json.loads(stale.body)["session_state"]["session"] == session.name
    assert session.propose([7] * 9).problem == (422, "sdcp-limit")
    assert session.propose([VOCAB]).problem == (422, "sdcp-bad-proposal")
    assert session.propose([-1]).status == 400
    assert session.propose([7], drafter="https://other").problem == (403, "sdcp-not-assigned")
    session.state = session.propose([7]).message
    assert session.propose([7]).problem == (410, "sdcp-session-closed")


@pytest.mark.parametrize(
    ("prompt", "terms"),
    [
        (PROMPT, {"target": bytes(32)}),
        (PROMPT, {"tokenizer": bytes(32)}),
        (PROMPT, {"rule": 3}),
        (PROMPT, {"colour": 1}),
        (PROMPT, {"max_new": CONTEXT - 2}),
        ([], {}),
        ([VOCAB], {}),
    ],
)
def test_bad_contracts(outsider, cluster, prompt, terms):
    assert outsider.session(prompt, **terms).open().problem == (422, "sdcp-bad-contract")


def test_an_open_is_idempotent_and_a_different_one_conflicts(start, outsider):
    session = start()
    assert session.open().message["digest"] == session.state["digest"]
    assert session.open(prompt=[1]).status == 409
    second = f"{outsider.verifiers[1]['uri']}/sessions"
    same_epoch = session.common | {"commit_log": session.commit_log}
    assert outsider.send("router", "POST", second, same_epoch).problem == (409, "sdcp-stale-epoch")


def test_a_fenced_verifier_commits_nothing(start, outsider):
    session = start()
    session.state = first = session.propose([7]).message
    old = copy.deepcopy(session)
    session.fail_over(outsider.verifiers[1]["uri"])
    assert (session.state["round"], session.state["digest"]) == (1, first["digest"])
    assert old.propose([7]).problem == (409, "sdcp-stale-epoch")
    assert old.output().problem == (409, "sdcp-stale-epoch")
    assert session.propose([7]).message["round"] == 2


def test_a_router_takes_only_an_instances_own_status(outsider, cluster):
    router = outsider.instances("router")[0]["uri"]
    name = base64.urlsafe_b64encode(DRAFTER.encode()).rstrip(b"=").decode()
    url = f"{router}/instances/{name}/status"
    status = {"instance": DRAFTER, "role": 1, "load": 0, "queue": 0, "ttl_ms": 0}
    assert outsider.send("drafter", "PUT", url, status).status == 204
    assert outsider.send("drafter", "PUT", url, status | {"role": 2}).status == 403
    assert outsider.send("verifier", "PUT", url, status | {"role": 2}).status == 403
    event = {"session": bytes(16), "epoch": 1, "kind": 2, "committed": 0, "digest": bytes(32)}
    assert outsider.send("verifier", "POST", f"{router}/events", event).status == 204


def test_http_errors(outsider, cluster):
    url = f"{outsider.verifier}/sessions"
    assert outsider.send("router", "POST", url, b"\xff").status == 400
    assert outsider.send("router", "POST", url, {}, "application/json").status == 415
    # One byte over: curl can lose a reply that arrives while it is still sending.
    assert outsider.send("router", "POST", url, bytes(2**20 + 1)).status == 413
    assert outsider.send("router", "PUT", url, {}).status == 405
    assert outsider.send("router", "GET", f"{url}/{'A' * 22}/output").status == 404


@pytest.mark.parametrize("role", ["router", "drafter", "verifier", "cache"])
def test_only_http_2_over_tls_1_3_with_our_certificate_gets_in(outsider, cluster, role, tmp_path):
    url, tls = outsider.instances(role)[0]["uri"] + "/nothing", outsider.tls("router")
    stranger = Authority(tmp_path).issue("router", "router", outsider.instances("router")[0]["uri"])
    assert curl(url, *tls).status == 404
    assert curl(url, *tls, "--tls-max", "1.2").status == 0
    assert curl(url, *tls, "--http1.1").status == 0
    assert curl(url, *tls, "--http1.1", "--no-alpn").status == 0
    assert curl(url, *tls[:2]).status == 0
    assert curl(url, *tls[:2], "--cert", stranger.cert, "--key", stranger.key).status == 0
    assert curl(url.replace("https", "http"), "--http2-prior-knowledge").status == 0


def test_the_wrong_role_is_refused_whatever_header_it_forges(start, outsider):
    session = start()
    assert session.propose([7], role="router").status == 403
    assert outsider.send("drafter", "DELETE", session.url()).status == 403
    forged = 'x-forwarded-client-cert: Subject="OU=router";URI=https://router'
    assert curl(session.url(), *outsider.tls("drafter"), "-H", forged).status == 403


@pytest.mark.parametrize("role", ["etcd", "triton"])
def test_a_gateways_certificate_opens_neither_etcd_nor_triton(outsider, cluster, role):
    server = outsider.instances(role)[0]
    tls = ["--cacert", Path(server["cert"]).with_name("ca.pem")]
    assert curl(server["uri"], *tls, "--cert", server["cert"], "--key", server["key"]).status != 0
    assert curl(server["uri"], *tls, *outsider.tls("drafter")[2:]).status == 0
    assert curl(server["uri"], *tls).status == 0
