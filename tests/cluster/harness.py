"""A real local cluster, driven through the `sdcp` command and the OpenAI API."""

import asyncio
import fcntl
import itertools
import json
import math
import os
import random
import re
import ssl
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL

import aiohttp
import psutil
import tomli_w

from sdcp.cli.commands.sessions import session_id
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.local.plan import child_environment
from sdcp.cluster.settings.addresses import Address
from sdcp.cluster.settings.loading import load_config
from tests import tiny_models

CONTEXT = 2048
# One thread a model: several Triton servers share the test machine's cores.
TINY = {"threads": 1, "devices": ["cpu"], "target_kv_mb": 64, "draft_kv_mb": 64}
# Each pytest worker takes its ports in turn from a block that no other worker, no `sdcp up` and no
# outgoing connection uses, so that a port stays free until its server listens.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.cycle(random.sample(range(10000, 20000)[_worker * 150 :][:150], 150))


def build_pair(folder):
    """A tiny target, and a drafter that mostly agrees with it."""
    target = tiny_models.build(folder / "target", context=CONTEXT)
    return target, tiny_models.build(
        folder / "draft", context=CONTEXT, noise=tiny_models.DRAFT_NOISE
    )


def start_cache_of(target):
    """If this folder exists, the target's clusters share it, which halves a Triton's start."""
    return Path(f"{target}-start-cache")


def free_port():
    return next(port for port in _ports if Address("127.0.0.1", port).is_unused())


@contextmanager
def one_start_at_a_time():
    """Two clusters that start together could pick one port."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_listening(pid):
    return any(c.status == psutil.CONN_LISTEN for c in psutil.Process(pid).net_connections())


def reset_peak(process):
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_bytes(process):
    """Of its resident memory."""
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
    )


async def eventually(condition, within_s=60):
    """The condition's first true value. The deadline only ends a hang."""
    deadline = time.monotonic() + within_s
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"{condition.__name__} never came true"
        await asyncio.sleep(0.1)
    return value


async def stored_statuses(console):
    stored, _ = await console.logs.store.scan(f"{console.logs.routing}instances/")
    return [entry.value for entry in stored]


def client_context(files):
    context = ssl.create_default_context(cafile=files.ca)
    context.load_cert_chain(files.cert, files.key)
    context.set_alpn_protocols(["h2"])
    return context


@asynccontextmanager
async def lone_cache(folder, uri, files, **variables):
    """Its process, and a way to read its warnings."""
    environment = (
        child_environment() | {"SDCP_HOME": str(folder), "TMPDIR": str(folder)} | variables
    )
    environment |= {f"SDCP_TLS__{name.upper()}": str(file) for name, file in files}
    command, log = [sys.executable, "-m", "sdcp", "serve", "cache", "--uri", uri], folder / "log"

    async def warnings():
        lines = map(json.loads, log.read_text().splitlines())
        return [line["message"] for line in lines if line["level"] != "INFO"]

    async def listening():
        assert process.returncode is None, log.read_text()
        return is_listening(process.pid)

    with log.open("w") as errors:
        process = await asyncio.create_subprocess_exec(*command, env=environment, stderr=errors)
    try:
        await eventually(listening)
        yield process, warnings
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@dataclass
class Streamed:
    session: bytes = b""
    tokens: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict | None = None
    error: dict | None = None
    event_id: str | None = None
    asked_at: float = field(default_factory=time.monotonic)
    arrivals: list = field(default_factory=list)

    @property
    def drafts(self):
        own = self.usage["sdcp"]
        return own["accepted_draft_tokens"], own["rejected_draft_tokens"]


class Refused(Exception):
    def __init__(self, response, body):
        super().__init__(response.status, body)
        self.status = response.status
        self.retry_after = response.headers.get("Retry-After")


class Cluster:
    def __init__(
        self, folder, target, drafts, timing=None, limits=None, api=None, store=None, **local
    ):
        self.target = str(target)
        self.home = Home(Path(folder) / "home")
        self.logs_with_tracebacks = set()
        self.port = free_port()
        self.api = f"http://127.0.0.1:{self.port}"
        self.environment = child_environment() | {"SDCP_HOME": str(self.home.root)}
        # As under make, the virtual environment is not active.
        outside = [folder for folder in os.get_exec_path() if not folder.startswith(sys.prefix)]
        self.environment["PATH"] = os.pathsep.join(outside)
        self.config_file = Path(folder) / "cluster.toml"
        local = TINY | {"target": self.target, "drafts": list(map(str, drafts))} | local
        # A start cache holds one entry a model, which a pool of another size would replace.
        self._pools = f"{local['target_kv_mb']}-{local['draft_kv_mb']}"
        # With tiny models the messages cost more than the passes, so speculation never pays.
        # Tests repeat one another's prompts, and must not be drafted from each other's answers.
        limits = {"back_off": False, "suffix_tokens": 0} | (limits or {})
        settings = {
            "api": {"port": self.port} | (api or {}),
            "timing": timing or {},
            "limits": limits,
        }
        self.config_file.write_text(
            tomli_w.dumps(settings | {"local": local, "store": store or {}})
        )

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        self.sdcp("down")
        for log in set(self.home.logs.glob("*.log")) - self.logs_with_tracebacks:
            before, found, after = log.read_text().partition("Traceback")
            assert not found, f"{log.name}: {before[-300:]}{found}{after[:3000]}"

    def up(self):
        if (shared := start_cache_of(self.target)).is_dir() and not self.home.start_cache.exists():
            self.home.root.mkdir(exist_ok=True, mode=0o700)
            (own := shared / self._pools).mkdir(exist_ok=True)
            self.home.start_cache.symlink_to(own)
        with one_start_at_a_time():
            self.sdcp("up", "--config", self.config_file, "--detach")

    def command(self, *arguments):
        return [sys.executable, "-m", "sdcp", *map(str, arguments)]

    def sdcp(self, *arguments, succeeds=True, typed=""):
        result = subprocess.run(
            self.command(*arguments),
            env=self.environment,
            input=typed,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stderr
        return result

    def sdcp_json(self, *arguments):
        return json.loads(self.sdcp(*arguments, "--json").stdout)

    @asynccontextmanager
    async def another_front_end(self, *flags, port=None, **variables):
        """Its address and its process."""
        port, config = port or free_port(), self.home.run / "frontend-1.toml"
        command = self.command(
            "serve", "frontend", "--config", config, "--listen", f"127.0.0.1:{port}", *flags
        )
        url = f"http{'s' * ('--tls-cert' in flags)}://127.0.0.1:{port}"

        async def healthy():
            assert process.returncode is None
            with suppress(aiohttp.ClientConnectorError):
                async with aiohttp.ClientSession() as http:
                    return (await http.get(f"{url}/health", ssl=False)).ok

        with (self.home.logs / f"frontend-{port}.log").open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *command, env=self.environment | variables, stderr=log
            )
        try:
            await eventually(healthy)
            yield url, process
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    # Looking inside

    def members(self, role=None):
        return [m for m in self.home.running_state().members if role in (None, m.role)]

    def member(self, name_or_uri):
        return next(m for m in self.members() if name_or_uri in (m.name, m.uri))

    def signal(self, name_or_uri, number):
        pid = self.member(name_or_uri).process.pid
        os.kill(pid, number)
        return pid

    async def restart(self, *names):
        """Kill them, and wait until the supervisor has them all working again."""
        killed = {name: self.signal(name, SIGKILL) for name in names}

        async def replaced():
            processes = {pid: self.member(name).process for name, pid in killed.items()}
            return all(process and process.pid != pid for pid, process in processes.items())

        async def tritons_listen():
            """Until then, a gateway may not have noticed that its model is gone."""
            members = [member for member in map(self.member, names) if member.role == "triton"]
            return all(is_listening(member.process.pid) for member in members)

        await eventually(replaced)
        await eventually(tritons_listen, within_s=180)
        await self.healthy()

    def processes(self):
        supervisor = psutil.Process(self.home.running_state().supervisor.pid)
        return [supervisor, *supervisor.children(recursive=True)]

    def console(self):
        return AdminClient(load_config(self.home.operator_config))

    async def locate(self, session):
        async with self.console() as console:
            return await console.routers.locate(session)

    async def history(self, session):
        async with self.console() as console:
            return await console.logs.read(session)

    async def healthy(self):
        async with self.console() as console:

            async def all_ready():
                return not await console.not_ready(self.members())

            await eventually(all_ready, within_s=180)

    async def holdings(self):
        async with self.console() as console:
            instances = (await console.describe(self.members()))["instances"]
        names = ("sessions", "kv_pages", "objects", "unpublished_pages")
        return {name: sum(instance[name] or 0 for instance in instances) for name in names}

    async def idle(self, within_s=60):
        async def nothing_held():
            return not any((await self.holdings()).values())

        await eventually(nothing_held, within_s)

    # Asking

    @asynccontextmanager
    async def post(self, route, body, url=None, key="unused", after=None):
        timeout = aiohttp.ClientTimeout(sock_read=180)
        headers = {"Authorization": f"Bearer {key}"} | ({"Last-Event-ID": after} if after else {})
        async with aiohttp.request(
            "POST", (url or self.api) + route, json=body, timeout=timeout, headers=headers
        ) as response:
            if not response.ok:
                raise Refused(response, await response.json())
            yield response

    async def stream(
        self,
        prompt,
        max_tokens,
        meanwhile=None,
        speculate=True,
        url=None,
        so_far=None,
        hang_up_at=math.inf,
        **options,
    ):
        """Greedy by default. `meanwhile(answer)` starts once the answer is under way.

        What arrives is added to `so_far`, whose stream is resumed if it has begun.
        """
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"sdcp": {"speculate": speculate, "token_ids": True}, **options}
        answer, side_task, event_id = so_far or Streamed(), None, None
        async with self.post("/v1/completions", body, url, after=answer.event_id) as response:
            async for line in response.content:
                if line.startswith(b"id: "):
                    event_id = line.removeprefix(b"id: ").strip().decode()
                elif line.startswith(b"data: {"):
                    _absorb(answer, json.loads(line.removeprefix(b"data:")))
                    answer.event_id = event_id or answer.event_id
                    if len(answer.tokens) >= hang_up_at:
                        break
                if meanwhile and not side_task and len(answer.tokens) >= 5:
                    side_task = asyncio.create_task(meanwhile(answer))
        if side_task:
            await side_task
        return answer


def _absorb(answer, chunk):
    if "error" in chunk:
        answer.error = chunk["error"]
        return
    answer.session, answer.usage = session_id(chunk["id"]), chunk.get("usage")
    answer.arrivals.append(time.monotonic())
    for choice in chunk["choices"]:
        answer.tokens += choice["token_ids"]
        answer.text += choice["text"]
        answer.finish_reason = choice["finish_reason"]
