"""The `sdcp` command, and what it says when it cannot go on."""

import asyncio
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import tomllib
from datetime import UTC, datetime

import aiohttp
import cbor2
import psutil
import pytest
import tomli_w

from sdcp.bench.prompts import read_prompts
from sdcp.cluster.local import preflight, triton_server
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.runtime.ports import Put
from tests import tiny_models
from tests.cluster.harness import Cluster, eventually, free_port, one_start_at_a_time
from tests.cluster.protocol.outsider import curl

ESCAPE = 215  # the tiny models' token for the byte that starts a terminal's commands


@pytest.fixture
def stopped(tmp_path, llama):
    """A cluster that has not been started."""
    cluster = Cluster(tmp_path, llama[0], [], drafters=0)
    yield cluster
    cluster.sdcp("down")


def refusal(cluster, *arguments):
    message = cluster.sdcp(*arguments, succeeds=False).stderr
    assert "Traceback" not in message
    return message.rpartition("sdcp: ")[2]


def refusal_to_start(cluster, *flags):
    return refusal(cluster, "up", "--config", cluster.config_file, "--detach", *flags)


def test_status_names_the_process_behind_every_instance(cluster):
    status = cluster.sdcp_json("status")
    assert (status["api"], status["commit_log"]) == (cluster.api, "etcd://local/sessions/{id}")
    roles = {"router", "drafter", "verifier", "cache", "frontend", "triton", "etcd"}
    assert {instance["role"] for instance in status["instances"]} == roles
    for instance in status["instances"]:
        process = psutil.Process(instance["pid"])
        listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
        assert int(instance["uri"].rpartition(":")[2]) in [address.port for address in listening]
        assert all(address.ip.endswith("127.0.0.1") for address in listening)
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())


def test_generate_and_bench(cluster):
    assert "20 tokens" in cluster.sdcp("generate", "Hi", "--max-tokens", 20).stderr
    rows = cluster.sdcp_json("bench", "--url", cluster.api, "--baseline", "--max-tokens", 20)
    assert [(row["tokens"], row["acceptance"] > 0) for row in rows] == [(80, True), (80, False)]
    assert rows[0]["tokens_per_pass"] > rows[1]["tokens_per_pass"] == 1
    assert all(row["prefill_tokens_per_s"] > 0 for row in rows)


def test_bench_compares_drafters_on_conversations(cluster, tmp_path):
    turns = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    (file := tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": turns}))
    rows = cluster.sdcp_json("bench", "--drafters", "--prompts", file, "--max-tokens", 20)
    assert [row["system"] for row in rows[1:]] == ["drafter draft"]
    assert all(row["tokens"] == 20 and row["acceptance"] > 0 for row in rows)


def test_show_rounds_colours_the_same_text(cluster, monkeypatch):
    plain = cluster.sdcp("generate", "Hi", "--max-tokens", 200)
    monkeypatch.setitem(cluster.environment, "FORCE_COLOR", "1")
    shown = cluster.sdcp("generate", "Hi", "--max-tokens", 200, "--show-rounds")
    assert re.sub(r"\x1b\[[\d;]+m", "", shown.stdout) == plain.stdout
    assert {"32", "4;31"} <= set(re.findall(r"\x1b\[([\d;]+)m", shown.stdout))
    assert re.search(r"tokens/s, \d+ of \d+ drafts accepted", shown.stderr)


def test_chat_remembers_until_it_is_reset(cluster):
    def last_answer(*lines):
        return cluster.sdcp("chat", "--max-tokens", 12, typed="\n".join(lines)).stdout

    alone = last_answer("Why?")
    assert last_answer("Hi", "", "/reset", "Why?").endswith(alone)
    assert not last_answer("Hi", "Why?").endswith(alone)


async def test_sessions_are_listed_with_their_start_key_and_tokens(cluster, tmp_path):
    (keys := tmp_path / "keys").write_text("listed-a name=search\nlisted-b name=batch\n")
    config = tomllib.loads(cluster.home.operator_config.read_text())
    config["api"]["keys_file"] = str(keys)
    (file := tmp_path / "operator.toml").write_text(tomli_w.dumps(config))
    body = {"prompt": "a", "max_tokens": 7, "n": 2, "ignore_eos": True}
    async with (
        cluster.another_front_end("--api-keys", keys) as (url, _),
        cluster.post("/v1/completions", body, url, "listed-b") as response,
    ):
        started = datetime.fromtimestamp((await response.json())["created"], UTC).isoformat()
    rows = cluster.sdcp_json("sessions", "--config", file)
    named = [(row["key"], row["started"], row["tokens"]) for row in rows if row["key"]]
    assert named == [("batch", started, 7)] * 2


async def test_sessions_and_audit(cluster):
    answer = await cluster.stream([1, 2], 20)
    name = to_base64url(answer.session)
    assert name in cluster.sdcp("sessions").stdout
    report = cluster.sdcp_json("audit", f"cmpl-{name}")
    assert [token for record in report["records"] for token in record["detail"]] == answer.tokens

    escapes = await cluster.stream("a", 20, logit_bias={ESCAPE: 100})
    assert "\x1b" in escapes.text
    command = "audit", to_base64url(escapes.session), "--text"
    assert "".join(r["text"] for r in cluster.sdcp_json(*command)["records"]) == escapes.text
    shown = cluster.sdcp(*command).stdout
    assert "\\x1b" in shown
    assert "\x1b" not in shown

    async with cluster.console() as console:
        key = console.logs.folded_key(answer.session)
        entry = await eventually(lambda: console.logs.store.get(key))
        assert cluster.sdcp_json("audit", name) == report
        damaged = cbor2.dumps(cbor2.loads(entry.value) | {"digest": bytes(32)})
        await console.logs.store.transact([], [Put(key, damaged)])
    assert "breaks the digest chain" in refusal(cluster, "audit", name)
    assert "has no commit log" in refusal(cluster, "audit", "-" + "A" * 21)


def test_doctor_finds_no_fault_in_a_running_cluster(cluster):
    report = cluster.sdcp("doctor").stdout
    assert (report.count("ran an inference"), report.count("skipped")) == (4, 0)
    assert re.search(r"ok +targets +\w+ at verifier-1, verifier-2", report)


def test_doctor_on_a_stopped_machine(stopped):
    with socket.create_server(("127.0.0.1", stopped.port)):
        report = stopped.sdcp("doctor", "--config", stopped.config_file, succeeds=False).stdout
    assert re.findall(r"^FAULT +(\w+)", report, re.MULTILINE) == ["api"]
    assert re.search(f"^ok +models +{stopped.target[:20]}", report, re.MULTILINE)


def test_a_second_cluster_in_one_home(cluster):
    assert "already running" in refusal(cluster, "up")


def test_nothing_is_running(stopped):
    assert "sdcp up" in refusal(stopped, "status")
    assert "No answer" in refusal(stopped, "generate", "Hi", "--url", stopped.api)


def test_a_busy_port(stopped):
    with socket.create_server(("127.0.0.1", stopped.port)):
        assert "--port" in refusal_to_start(stopped)


def test_an_unknown_model(stopped):
    assert "Check the name" in refusal_to_start(stopped, "--target", "./no/such/folder")


def test_all_that_stands_in_the_way_is_said_at_once(stopped):
    flags = "--chat-template", "absent.jinja", "--max-model-len", 5000
    with socket.create_server(("127.0.0.1", stopped.port)):
        port, template, length = refusal_to_start(stopped, *flags).splitlines()
    assert "--port" in port
    assert "absent.jinja" in template
    assert length == "--max-model-len is 5000, and the model's context is 2048 tokens."


def test_a_repeated_flag_is_not_passed_over(stopped):
    assert "--target is given more than once" in refusal(stopped, "up", "--target=a", "--target=b")
    flags = "--url", stopped.api, "--seed", 1, "--seed", 2
    said = stopped.sdcp("generate", "Hi", *flags, succeeds=False).stderr
    assert "--seed is given more than once. The last value is used." in said


def test_too_little_memory(llama, monkeypatch):
    monkeypatch.setattr("sdcp.cluster.models.memory.free_bytes", lambda: 10**8)
    config = Config(api={"port": free_port()}, local={"target": str(llama[0]), "drafts": []})
    with pytest.raises(UserError, match=r"0\.1 GB is free"):
        preflight.prepare(config)


def test_an_unsupported_python(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    with pytest.raises(UserError, match=r"3\.11 or 3\.12"):
        preflight.check_python()


def processes_in(home):
    """Whatever names the folder in its command line."""
    running = psutil.process_iter(["cmdline"])
    return [p for p in running if str(home.root) in " ".join(p.info["cmdline"] or [])]


def test_a_model_that_does_not_load_stops_the_start_with_its_reason(stopped):
    assert "auto, cpu, cuda or cuda:N" in refusal_to_start(stopped, "--device", "gpu")
    with one_start_at_a_time():
        message = refusal_to_start(stopped, "--device", "cuda:99")
    assert message.startswith("triton-target-1")
    assert re.search("cuda:99 needs a CUDA build of torch|there is no cuda:99", message)
    assert not processes_in(stopped.home)


def test_tritons_trial_run_of_its_stub_is_not_taken_for_the_model():
    stub = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(stub, **pipes) as trial,
        subprocess.Popen([*stub, "target/1/model.py"], **pipes) as model,
    ):
        for process in (trial, model):
            process.stdout.readline()
        assert [found.pid for found in triton_server.model_processes(os.getpid())] == [model.pid]


async def test_ctrl_c_and_down_leave_no_process_and_the_next_start_resumes(stopped, tmp_path):
    stopped.target = str(tiny_models.build(tmp_path / "target", context=4096))
    stopped.environment["SDCP_LOCAL__TARGET"] = stopped.target
    command, sessions = stopped.command("up", "--config", stopped.config_file), []
    with one_start_at_a_time():
        up = await asyncio.create_subprocess_exec(
            *command, env=stopped.environment, stdout=subprocess.PIPE
        )
        assert stopped.api in (await up.stdout.readline()).decode()

    async def interrupt(answer):
        sessions.append(answer.session)
        up.send_signal(signal.SIGINT)

    async def finished():
        return (await stopped.locate(sessions[0])).finish

    with pytest.raises(aiohttp.ClientError):
        await stopped.stream([1, 2], 500, interrupt)  # with no drafter at all
    assert (await up.wait(), processes_in(stopped.home)) == (0, [])

    stopped.environment["SDCP_LOCAL__TARGET_KV_MB"] = "1"  # a pool of 2,048 tokens
    with stopped:
        async with aiohttp.request("GET", f"{stopped.api}/v1/models") as response:
            assert (await response.json())["data"][0]["max_model_len"] == 2048
        await eventually(finished)
        shown = stopped.sdcp_json("sessions", "show", to_base64url(sessions[0]))
        stopped.processes()[0].kill()
        assert processes_in(stopped.home)
    assert not processes_in(stopped.home)
    assert (shown["epoch"], shown["committed"]) == (2, 500)
    tiny_models.assert_greedy(stopped.target, [1, 2], shown["tokens"])


def test_certs_and_serve(stopped, tmp_path):
    uri = f"https://127.0.0.1:{free_port()}/sdcp"
    stopped.sdcp("certs", tmp_path / "pki", f"cache={uri}")
    authority = (tmp_path / "pki/ca.pem").read_bytes()
    stopped.sdcp("certs", tmp_path / "pki", "router=https://router")
    assert (tmp_path / "pki/ca.pem").read_bytes() == authority
    (key,) = tmp_path.glob("pki/cache-*.key")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    files = {"ca": tmp_path / "pki/ca.pem", "cert": key.with_suffix(".pem"), "key": key}
    stopped.environment |= {f"SDCP_TLS__{name.upper()}": str(path) for name, path in files.items()}
    assert "another role or URI" in refusal(stopped, "serve", "cache", "--uri", "https://other")
    assert "setting etcd" in refusal(stopped, "serve", "router", "--uri", uri)

    with subprocess.Popen(
        stopped.command("serve", "cache", "--uri", uri), env=stopped.environment
    ) as cache:
        tls = ["--cacert", files["ca"], "--cert", tmp_path / "pki/router-router.pem"]
        tls += ["--key", tmp_path / "pki/router-router.key", "--retry", 20, "--retry-all-errors"]
        stored = curl(f"{uri}/objects/x", "-X", "PUT", "--retry-delay", 1, *tls, body=b"x")
        cache.terminate()
    assert (stored.status, cache.returncode) == (204, 0)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "sdcp.toml"
    file.write_bytes(b"\xef\xbb\xbf[local]\r\n\r\nverifiers = 2\r\nrouters = 2\r\nthreads = 2\r\n")
    monkeypatch.setenv("SDCP_LOCAL__ROUTERS", "3")
    monkeypatch.setenv("SDCP_LOCAL__THREADS", "3")
    local = load_config(file, {"local.threads": 4}).local
    assert (local.verifiers, local.routers, local.threads) == (2, 3, 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[limits]\nsession = 1", "limits.session: there is no such setting"),
        ("version = 2", "version"),
        ("routers = ['http://a']", "routers.0: a base URI"),
        ("[api", "line 1|end of document"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    (tmp_path / "sdcp.toml").write_text(text)
    with pytest.raises(UserError, match=words):
        load_config(tmp_path / "sdcp.toml")


def test_prompt_files_as_editors_save_them(tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_bytes('\ufeff{"prompt": "a\u2028é"}\r\n\r\n{"prompt": "b", "id": 2}'.encode())
    assert [prompt.messages[0]["content"] for prompt in read_prompts(file)] == ["a\u2028é", "b"]
    file.write_text('{"prompt": "a"}\n{"text": "b"}\n')
    with pytest.raises(UserError, match="line 2"):
        read_prompts(file)
