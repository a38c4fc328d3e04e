"""A deployment on loopback, in which each gateway and each model repository is of either release.

What starts slowly is started once: etcd and, for each release, a Triton server, a cache and a front
end. A test then starts its own router, verifiers and drafter, under a cluster name that gives it a
fresh part of etcd. Every gateway reads the same settings file.
"""

import asyncio
import random
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import aiohttp
import psutil
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from sdcp.adapters.tls import TlsFiles
from sdcp.cluster import triton_server
from tests.cluster.harness import eventually, is_listening
from tests.compatibility.driving import (
    API_KEY,
    LIMITS,
    NEW,
    OLD,
    Completions,
    assert_no_traceback,
    environment,
)

HOST = "127.0.0.1"
ROLES = ("router", "verifier", "drafter", "cache", "frontend")
GATEWAYS = [f"{role}-{version}" for role in ROLES for version in (OLD, NEW)]


def _free_ports():
    """These lie below the ports of outgoing connections, and below those that `sdcp up` takes."""
    for port in random.sample(range(10000, 20000), 1000):
        with suppress(OSError):
            socket.create_server((HOST, port)).close()
            yield port


class MixedCluster:
    def __init__(self, folder, pair):
        self._folder, self._pair = folder, pair
        self._settings = folder / "cluster.toml"
        self._variables = {}
        self._processes = {}
        self._code = {}
        names = [*GATEWAYS, *(f"{name}-metrics" for name in GATEWAYS)]
        names += ["etcd", "etcd-peer", "triton-old", "triton-new"]
        self._ports = dict(zip(names, _free_ports(), strict=False))
        self.apis = {v: Completions(self._ports[f"frontend-{v}"]) for v in (OLD, NEW)}

    async def start(self):
        triton_server.write_backends(self._folder / "backends")
        triton, triton_client = self._issue("triton", f"triton={HOST}", "client=gateway")
        for version in (OLD, NEW):
            self._start_triton(version, triton)
        etcd, etcd_client = self._issue("etcd", f"etcd={HOST}", "client=gateway")
        self._start_etcd(etcd)
        self._write_settings(etcd_client, triton_client)
        for version in (OLD, NEW):
            self.serve("cache", version)
            self.serve("frontend", version)

        async def tritons_listen():
            self._assert_alive()
            return all(is_listening(self._processes[f"triton-{v}"].pid) for v in (OLD, NEW))

        await eventually(tritons_listen, within_s=600)
        for version in (OLD, NEW):
            version.assert_runs_in(self._processes[f"triton-{version}"].pid)

    def stop(self):
        for name in list(self._processes):
            self.kill(name)
        for version in (OLD, NEW):
            triton_server.remove_shared_memory(self._folder / f"models-{version}")

    @contextmanager
    def under_router(self, version, **variables):
        """Whatever is started in the block gets the variables, and is killed at its end."""
        lasting = set(self._processes)
        self._variables = variables | {"SDCP_NAME": uuid4().hex}
        self.serve("router", version)
        try:
            yield
        finally:
            for name in self._processes.keys() - lasting:
                self.kill(name)
        assert_no_traceback(self._folder)

    def serve(self, role, version, models=None, code=None):
        """`models` is the release whose Triton server a verifier or a drafter calls. `code` is the
        release that the gateway runs, if that is not the one in its name.
        """
        name = f"{role}-{version}"
        self._code[name] = code or version
        flags = ["--triton", self._address(f"triton-{models}")] if models else []
        serve = ["serve", role, "--config", self._settings, "--instance", name, *flags]
        self._start(name, self._code[name].command(*serve), self._variables)

    async def terminate(self, name):
        (process := self._processes.pop(name)).terminate()
        assert await asyncio.to_thread(process.wait) == 0

    def kill(self, name):
        process = self._processes.pop(name)
        if process.poll() is None:
            for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
        process.wait()

    async def ready(self):
        """Wait until each router counts every verifier and drafter, and check who runs what."""
        gateways = [name for name in GATEWAYS if name in self._processes]

        async def all_ready():
            self._assert_alive()
            for role in ("verifier", "drafter"):
                started = sum(name.startswith(role) for name in gateways)
                for router in (name for name in gateways if name.startswith("router")):
                    if await self.metric(router, "sdcp_instances", kind=role) != started:
                        return False
            return all([await self.metric(name, "sdcp_ready") for name in gateways])

        await eventually(all_ready, within_s=300)
        for name in gateways:
            self._code[name].assert_runs_in(self._processes[name].pid)

    async def metric(self, gateway, name, **labels):
        """The sum of the samples that have these labels, or None if the gateway is not up."""
        url = f"http://{self._address(f'{gateway}-metrics')}/metrics"
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", url) as reply:
                families = text_string_to_metric_families(await reply.text())
            samples = [s for family in families for s in family.samples if s.name == name]
            return sum(s.value for s in samples if s.labels.items() >= labels.items())

    def sdcp_json(self, version, *arguments):
        return version.sdcp(*arguments, "--config", self._settings, "--json", **self._variables)

    def _address(self, name):
        return f"{HOST}:{self._ports[name]}"

    def _start(self, name, command, variables):
        variables = variables | {"SDCP_HOME": str(self._folder / "home")}
        with (self._folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                command, env=environment(**variables), stdout=log, stderr=log
            )

    def _assert_alive(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]

    def _issue(self, authority, *holders):
        """The release issues the certificates, as it has in a cluster that is being upgraded."""
        folder = self._folder / "certs" / authority
        OLD.sdcp("certs", folder, *holders)
        files = []
        for holder in holders:
            name = holder.replace("=https://", "-").replace("=", "-").replace(":", "-")
            cert, key = folder / f"{name}.pem", folder / f"{name}.key"
            files.append({"ca": str(folder / "ca.pem"), "cert": str(cert), "key": str(key)})
        return files

    def _start_triton(self, version, tls):
        repository, (target, draft) = self._folder / f"models-{version}", self._pair
        version.sdcp(
            "repo", "build", "--target", target, "--draft", draft, "--device=cpu", repository
        )
        for model in (repository / "target", repository / "draft"):
            text = (model / "config.pbtxt").read_text()
            for name, value in {"threads": 1, "kv_mb": 64}.items():
                text = re.sub(rf'(key: "{name}"[^"]*)"\d+"', rf'\1"{value}"', text)
            (model / "config.pbtxt").write_text(text)
            # Each model would otherwise compile the kernels that its release has compiled before.
            for kernel in (version.sources / "models").glob("**/*.nb[ic]"):
                copy = model / "1" / kernel.relative_to(version.sources / "models")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(kernel, copy)
        name, variables = f"triton-{version}", triton_server.environment()
        variables["PATH"] = f"{version.python.parent}:{variables['PATH']}"
        command = triton_server.command(
            repository, self._folder / "backends", self._ports[name], TlsFiles(**tls)
        )
        self._start(name, command, variables)

    def _start_etcd(self, tls):
        url, peer = (f"https://{self._address(name)}" for name in ("etcd", "etcd-peer"))
        flags = {"name": "etcd", "data-dir": self._folder / "etcd"}
        flags |= {"listen-client-urls": url, "advertise-client-urls": url}
        flags |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer}
        flags["initial-cluster"] = f"etcd={peer}"
        for side in ("", "peer-"):
            flags |= {f"{side}cert-file": tls["cert"], f"{side}key-file": tls["key"]}
            flags |= {f"{side}trusted-ca-file": tls["ca"], f"{side}client-cert-auth": "true"}
        etcd = Path(sys.executable).with_name("etcd")
        self._start("etcd", [etcd, *(f"--{k}={v}" for k, v in flags.items())], {})

    def _write_settings(self, etcd_client, triton_client):
        uris = {name: f"https://{self._address(name)}" for name in GATEWAYS}
        uris["operator"] = "https://operator.invalid"
        tables = {name: {"role": name.partition("-")[0]} for name in uris}
        holders = [f"{tables[name]['role']}={uri}" for name, uri in uris.items()]
        for name, tls in zip(tables, self._issue("gateways", *holders), strict=True):
            tables[name]["tls"] = tls
        for name in GATEWAYS:
            tables[name]["metrics"] = self._address(f"{name}-metrics")
            if name.startswith("frontend"):
                tables[name]["api"] = {"port": self._ports[name]}
            else:
                tables[name]["uri"] = uris[name]
        (self._folder / "keys.txt").write_text(API_KEY)
        settings = {
            "etcd": {"endpoints": [self._address("etcd")], "tls": etcd_client},
            "triton": {"address": self._address(f"triton-{NEW}"), "tls": triton_client},
            "store": {"location": str(self._folder / "pages")},
            "api": {"model": str(self._pair[0]), "keys_file": str(self._folder / "keys.txt")},
            "limits": LIMITS,
            # On a slow machine, a router must not give up on the only drafter.
            "timing": {"stall_s": 120, "call_timeout_s": 20, "status_ttl_s": 6},
            "instances": tables,
        }
        self._settings.write_text(tomli_w.dumps(settings))
