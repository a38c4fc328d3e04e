"""An operator's deployment: three machines, stock Triton and etcd, and one file of settings."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

import sdcp_models
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.plan import child_environment
from sdcp.cluster.local.preflight import find_etcd
from sdcp.cluster.models import repository
from sdcp.protocol.wire.identifiers import to_base64url
from tests import tiny_models
from tests.cluster.harness import Streamed, _absorb, eventually
from tests.cluster.operating.hosts import network

pytestmark = pytest.mark.slow

PROMPT = [3, 1, 4]
# Name: machine and port. Either of the first two machines may be lost.
GATEWAYS = {
    "router-1": (0, 9001),
    "verifier-1": (0, 9002),
    "router-2": (1, 9001),
    "verifier-2": (1, 9002),
    "drafter-1": (2, 9003),
    "cache-1": (2, 9004),
    "frontend-1": (2, 8080),
}


class Fleet:
    def __init__(self, folder, machines):
        self.folder, self.network, self.hosts = folder, machines, machines.hosts
        self.file, self.repository = folder / "cluster.toml", folder / "moved" / "models"
        self.environment = child_environment() | {"SDCP_HOME": str(folder / "home")}
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.processes = {}

    def issue(self, authority, name, host=None):
        uri = f"https://{host.address if host else 'client.invalid'}"
        return Authority(self.folder / authority).issue(name, authority, uri)

    def start(self, name, host, command, **variables):
        log = self.folder / f"{name}.log"
        self.processes[name] = host.start(command, log, env=self.environment | variables)

    def sdcp(self, *arguments, status=0):
        command = self.hosts[2].command(sys.executable, "-m", "sdcp", *arguments)
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result
        return result.stdout

    def build_and_move(self, pair):
        """Nothing that it was built from is left where it was."""
        target, draft = (shutil.copytree(m, self.folder / "sources" / m.name) for m in pair)
        built = self.folder / "built"
        self.sdcp("repo", "build", "--target", target, "--draft", draft, "--device", "cpu", built)
        shutil.rmtree(self.folder / "sources")
        self.repository.parent.mkdir()
        built.rename(self.repository)
        for model in (self.repository / "target", self.repository / "draft"):
            text = (model / "config.pbtxt").read_text()
            for name, value in {"threads": 1, "kv_mb": 64}.items():
                text = re.sub(rf'(key: "{name}"[^"]*)"\d+"', rf'\1"{value}"', text)
            (model / "config.pbtxt").write_text(text)
            # Compiling the kernels again would take longer than all the rest.
            package = Path(sdcp_models.__file__).parent
            for file in package.rglob("*.nb[ic]"):
                compiled = model / "1/sdcp_models" / file.relative_to(package)
                compiled.parent.mkdir(exist_ok=True)
                shutil.copy(file, compiled)

    def start_triton(self, number, *flags):
        host = self.hosts[number]
        tls = self.issue("triton", f"server-{number}", host)
        command = [
            triton_server.command(self.repository, self.folder, 0, tls)[0],
            f"--model-repository={self.repository}",
            f"--backend-directory={self.folder / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name=sdcp_test_{host.pid}_",
            "--disable-auto-complete-config",
            "--grpc-use-ssl-mutual=true",
            f"--grpc-root-cert={tls.ca}",
            f"--grpc-server-cert={tls.cert}",
            f"--grpc-server-key={tls.key}",
        ]
        self.start(f"triton-{number}", host, [*command, *flags], **triton_server.environment())

    def start_etcd(self):
        peers = {f"etcd-{n}": f"https://{host.address}:2380" for n, host in enumerate(self.hosts)}
        for (name, peer), host in zip(peers.items(), self.hosts, strict=True):
            tls, url = self.issue("etcd", name, host), f"https://{host.address}:2379"
            flags = {"name": name, "data-dir": self.folder / name, "pre-vote": "true"}
            flags |= {"listen-client-urls": url, "advertise-client-urls": url}
            flags |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer}
            flags["initial-cluster"] = ",".join(map("=".join, peers.items()))
            for side in ("", "peer-"):
                flags |= {f"{side}cert-file": tls.cert, f"{side}key-file": tls.key}
                flags |= {f"{side}trusted-ca-file": tls.ca, f"{side}client-cert-auth": "true"}
            self.start(name, host, [find_etcd(), *(f"--{k}={v}" for k, v in flags.items())])

    def write_settings(self):
        def table(name, role, uri):
            files = Authority(self.folder / "pki").issue(name, role, uri)
            return {"role": role, "tls": {"cert": str(files.cert), "key": str(files.key)}}

        tables = {"operator": table("operator", "operator", "https://operator.invalid")}
        for name, (machine, port) in GATEWAYS.items():
            uri = f"https://{self.hosts[machine].address}:{port}"
            own = {"uri": uri, "metrics": f"0.0.0.0:{port + 100}"}
            tables[name] = table(name, name.partition("-")[0], uri) | own
        for name, machine in {"verifier-1": 0, "verifier-2": 1, "drafter-1": 0}.items():
            tables[name]["triton"] = {"address": f"{self.hosts[machine].address}:8001"}
        clients = {
            use: self.issue(use, "client").model_dump(mode="json") for use in ("etcd", "triton")
        }
        api = {"host": "0.0.0.0", "allow_unauthenticated": True}
        settings = {
            "tls": {"ca": str(self.folder / "pki/ca.pem")},
            "etcd": {
                "endpoints": [f"{h.address}:2379" for h in self.hosts],
                "tls": clients["etcd"],
            },
            "triton": {"tls": clients["triton"]},
            "store": {"location": str(self.folder / "pages")},
            "api": api | {"model": str(self.repository / repository.TOKENIZER)},
            "limits": {"back_off": False},
            "instances": tables,
        }
        self.file.write_text(tomli_w.dumps(settings))

    def start_gateways(self):
        for name, (machine, _) in GATEWAYS.items():
            serve = ["serve", name.partition("-")[0], "--config", self.file, "--instance", name]
            self.start(name, self.hosts[machine], [sys.executable, "-m", "sdcp", *serve])

    def curl(self, url, *flags):
        command = self.hosts[2].command("curl", "-fsN", "--noproxy", "*", *flags, url)
        return asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)

    async def metric(self, gateway, name):
        machine, port = GATEWAYS[gateway]
        curl = await self.curl(f"{self.hosts[machine].address}:{port + 100}/metrics", "-m", 5)
        found = re.search(rf"^{name}{{.*}} (.+)", (await curl.communicate())[0].decode(), re.M)
        return bool(found) and float(found[1])

    async def ready(self):
        async def all_ready():
            for name, process in self.processes.items():
                assert process.poll() is None, (self.folder / f"{name}.log").read_text()
            for name in GATEWAYS:
                if not await self.metric(name, "sdcp_ready"):
                    return await asyncio.sleep(0.5)
            return True

        await eventually(all_ready, within_s=300)
        await asyncio.sleep(1)  # every instance reports to every router within this

    async def stream(self, length):
        """The answer so far, after each chunk."""
        body = {"prompt": PROMPT, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"sdcp": {"token_ids": True}}
        flags = ["-m", 180, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
        curl, answer = await self.curl("127.0.0.1:8080/v1/completions", *flags), Streamed()
        async for line in curl.stdout:
            if line.startswith(b"data: {"):
                _absorb(answer, json.loads(line.removeprefix(b"data:")))
                yield answer
        assert (await curl.wait(), answer.error, len(answer.tokens)) == (0, None, length)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, llama):
    with network(3) as machines:
        fleet = Fleet(tmp_path_factory.mktemp("fleet"), machines)
        fleet.build_and_move(llama)
        triton_server.write_backends(fleet.folder / "backends")
        fleet.start_triton(0)
        fleet.start_triton(1, "--model-control-mode=explicit", "--load-model=target")
        fleet.start_etcd()
        fleet.write_settings()
        fleet.start_gateways()
        try:
            asyncio.run(fleet.ready())
            yield fleet
        finally:
            for host in machines.hosts:
                for region in Path("/dev/shm").glob(f"sdcp_test_{host.pid}_*"):
                    region.unlink(missing_ok=True)


async def test_a_moved_repository_answers_with_its_own_code(fleet, llama):
    *_, answer = [answer async for answer in fleet.stream(100)]
    tiny_models.assert_greedy(llama[0], PROMPT, answer.tokens)
    assert answer.drafts[0] > 0
    # The package is installed too, so this shows which of the two was imported.
    assert len(list(fleet.repository.glob("*/1/sdcp_models/engine/__pycache__/engine.*.pyc"))) == 2


def test_repo_check_runs_both_models(fleet):
    tls = fleet.issue("triton", "checker")
    check = ["repo", "check", fleet.repository, "--triton", "10.0.0.2:8001"]
    check += ["--ca", tls.ca, "--cert", tls.cert, "--key", tls.key]
    report = fleet.sdcp(*check, "--draft-triton", "10.0.0.1:8001")
    assert report.count("ran an inference") == report.count("the server's digests are") == 2
    assert re.search(r"ok +tokenizers +\w+ at target, draft", report)

    file = fleet.repository / repository.MANIFEST
    manifest = json.loads(file.read_text())
    manifest["models"]["target"]["model"] = manifest["models"]["draft"]["model"]
    file.write_text(json.dumps(manifest))
    report = fleet.sdcp(*check, status=1)
    assert re.search(r"FAULT +target +10.0.0.2:8001 serves other weights", report)
    assert re.search(r"FAULT +draft +draft at 10.0.0.2:8001 failed an inference", report)


def test_doctor_and_status_read_the_same_file(fleet):
    report = fleet.sdcp("doctor", "--config", fleet.file)
    assert report.count("has a quorum; version 3.") == 3
    assert re.search(rf"ok +versions +\S+ at {', '.join(sorted(GATEWAYS))}\n", report)
    assert re.search(r"ok +targets +\w+ at verifier-1, verifier-2\n", report)
    assert "pages/cache-1 can be written" in report
    status = json.loads(fleet.sdcp("status", "--config", fleet.file, "--json"))
    assert [i["name"] for i in status["instances"] if i["up"]] == list(GATEWAYS)


async def test_an_answer_finishes_when_its_verifiers_machine_is_cut_off(fleet, llama):
    async def owner():
        names = ("verifier-1", "verifier-2")
        running = [n for n in names if await fleet.metric(n, "sdcp_num_requests_running")]
        return len(running) == 1 and running[0]

    chunks = fleet.stream(400)
    answer = await anext(chunks)
    verifier = await eventually(owner)
    lost = fleet.hosts[GATEWAYS[verifier][0]]
    with fleet.network.without(lost):
        async for _ in chunks:
            pass
        report = fleet.sdcp("doctor", "--config", fleet.file, status=1)
        audit = fleet.sdcp("audit", to_base64url(answer.session), "--config", fleet.file, "--json")
    tiny_models.assert_greedy(llama[0], PROMPT, answer.tokens)
    records = json.loads(audit)["records"]
    assert [token for record in records for token in record["detail"]] == answer.tokens
    assert records[0]["epoch"] < records[-1]["epoch"]
    for subject in (verifier, verifier.replace("verifier", "router"), "etcd"):
        assert re.search(rf"FAULT +{subject} +Cannot connect to {lost.address}:", report)
