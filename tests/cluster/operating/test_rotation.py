"""Running gateways take up new certificates, and no request notices."""

import asyncio
import os
import shutil
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import grpc
import psutil
import pytest
from aetcd.rpc import rpc_pb2
from aiohttp import web
from cryptography import x509

from sdcp.adapters.etcd import EtcdStore
from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.tls import rotation
from sdcp.adapters.tls.files import TlsFiles
from sdcp.adapters.triton import TritonModel
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.settings.api_security import server_context
from sdcp.cluster.settings.api_trust import own_trust
from sdcp.cluster.settings.config import Api
from sdcp.cluster.settings.loading import load_config
from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime.ports import Delete, NoAnswer, Put, Request
from sdcp_models.interface.messages import InfoRequest
from tests import tiny_models
from tests.cluster.harness import client_context, eventually, free_port, lone_cache
from tests.cluster.protocol.outsider import curl

EXPIRED = -0.01  # days


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(rotation, "POLL_S", 0.02)


def serial(file):
    return x509.load_pem_x509_certificate(file.read_bytes()).serial_number


def shake_hands(uri, context, session=None):
    """The serial served, and the session. Raises OSError if either side refuses the other."""
    address = urlsplit(uri)
    with (
        socket.create_connection((address.hostname, address.port), 30) as plain,
        context.wrap_socket(plain, server_hostname=address.hostname, session=session) as tls,
    ):
        tls.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
        if not tls.recv(1):  # in TLS 1.3, the server's verdict comes after the handshake
            raise ConnectionResetError
        assert not tls.session_reused
        return int(tls.getpeercert()["serialNumber"], 16), tls.session


async def until_served(uri, expected, client):
    async def new_serial_is_served():
        with suppress(OSError):
            served, _ = await asyncio.to_thread(shake_hands, uri, client_context(client))
            return served == expected

    await eventually(new_serial_is_served, within_s=30)


async def until_answered(call):
    async def answered():
        with suppress(NoAnswer):
            return [await call()]

    return (await eventually(answered, within_s=30))[0]


def connections_to(members, pid):
    ports = {urlsplit(member.uri).port for member in members}
    found = psutil.Process(pid).net_connections()
    return {
        (c.laddr, c.raddr) for c in found if c.status == "ESTABLISHED" and c.raddr.port in ports
    }


def files_in_memory(pid):
    return sum("memfd:sdcp" in str(link.resolve()) for link in Path(f"/proc/{pid}/fd").iterdir())


class Mounted:
    """A folder as Kubernetes makes it from a Secret."""

    def __init__(self, folder, files):
        self.folder = folder
        folder.mkdir()
        self.swap(files)
        for name in TlsFiles.model_fields:
            (folder / name).symlink_to(f"..data/{name}")
        self.files = TlsFiles(**{name: folder / name for name in TlsFiles.model_fields})

    def swap(self, files):
        version = self.folder / f"..{os.urandom(4).hex()}"
        version.mkdir()
        for name, file in files:
            shutil.copy(file, version / name)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").replace(self.folder / "..data")

    def overwrite(self, files):
        self.files.cert.write_bytes(files.cert.read_bytes())
        self.files.key.write_bytes(files.key.read_bytes())

    def rename_over(self, files):
        files.key.replace(self.files.key)
        files.cert.replace(self.files.cert)


@asynccontextmanager
async def steady_calls(uri, files):
    """Fails if any of them does."""
    transport, statuses = Http2Transport(files), []

    async def call():
        while True:
            request = Request("PUT", "objects/x", body=b"x")
            statuses.append((await transport.send(uri, request, 30)).status)
            await asyncio.sleep(0.01)

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(call()) for _ in range(2)]
        yield
        for caller in callers:
            caller.cancel()
    assert set(statuses) == {204}


async def test_a_gateway_through_renewals_mistakes_and_a_change_of_ca(tmp_path):
    uri = f"https://127.0.0.1:{free_port()}"
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    server = Mounted(tmp_path / "server", old.issue("cache", "cache", uri))
    former = old.issue("router", "router", "https://router.invalid")
    client = Mounted(tmp_path / "client", former)
    both = tmp_path / "both.pem"
    both.write_bytes(old.cert_path.read_bytes() + new.cert_path.read_bytes())
    (tmp_path / "sdcp-envoy-killed").mkdir()
    (tmp_path / "sdcp-envoy-killed/changed").touch()

    async with lone_cache(tmp_path, uri, server.files) as (process, warnings):
        await until_served(uri, serial(server.files.cert), client.files)
        async with steady_calls(uri, client.files):
            for replace in (server.swap, server.overwrite, server.rename_over):
                replace(old.issue("cache", "cache", uri))
                await until_served(uri, serial(server.files.cert), client.files)

            in_use, successor = serial(server.files.cert), new.issue("cache", "cache", uri)
            shutil.copy(successor.cert, server.files.cert)  # without its key
            await eventually(warnings)
            # The bundle is taken up all the same.
            newcomer = new.issue("router", "router", "https://router.invalid")
            newcomer = newcomer.model_copy(update={"ca": both})
            with pytest.raises(ssl.SSLError):
                shake_hands(uri, client_context(newcomer))
            shutil.copy(both, server.files.ca)
            await until_served(uri, in_use, newcomer)
            client.swap(newcomer)
            server.overwrite(successor)
            await until_served(uri, serial(successor.cert), newcomer)

            remembering = client_context(former.model_copy(update={"ca": both}))
            _, session = shake_hands(uri, remembering)
            shake_hands(uri, remembering, session)
            for side in (client, server):
                shutil.copy(new.cert_path, side.files.ca)

            async def old_ca_is_refused():
                try:
                    await asyncio.to_thread(shake_hands, uri, remembering, session)
                except ssl.SSLError as error:
                    return "UNKNOWN_CA" in str(error)

            await eventually(old_ca_is_refused, within_s=30)

        (warning,) = await warnings()
        assert "the key is not the certificate's" in warning
        tls = ["--cacert", both, "--cert", newcomer.cert, "--key", newcomer.key]
        assert curl(f"{uri}/nothing", *tls).status == 404
        for options in (tls[:2], [*tls, "--tls-max", "1.2"], [*tls, "--http1.1", "--no-alpn"]):
            assert curl(f"{uri}/nothing", *options).status == 0
        (folder,) = tmp_path.glob("sdcp-envoy-*")
        assert [file.read_bytes() for file in folder.iterdir()] == [b""]
        assert files_in_memory(process.pid) == 2


async def test_answers_stream_through_the_renewal_of_every_certificate(cluster):
    gateways = [member for member in cluster.members() if member.role in tuple(Role)]
    settings = {m.name: load_config(cluster.home.run / f"{m.name}.toml") for m in gateways}
    operator = load_config(cluster.home.operator_config).tls

    def busy_connections():
        """Those that carry statuses. An idle link is renewed only at its next use."""
        return {
            address
            for caller, called in (
                ("router", "etcd"),
                ("verifier", "router"),
                ("drafter", "router"),
            )
            for member in cluster.members(caller)
            for address in connections_to(cluster.members(called), member.process.pid)
        }

    before = busy_connections()
    assert len(before) >= 6
    renewed = asyncio.Event()

    async def renew(_):
        clients = set()
        for member in gateways:
            own = settings[member.name]
            Authority(own.tls.ca.parent).issue(member.name, member.role, member.uri)
            clients |= {link.tls for link in (own.etcd, own.triton) if link}
        for files in clients:
            Authority(files.ca.parent).issue(files.cert.stem, "client", "https://operator.invalid")

        async def old_connections_are_closed():
            return not before & busy_connections()

        try:
            for member in gateways:
                if member.role != Role.FRONTEND:
                    await until_served(member.uri, serial(member.cert), operator)
            await eventually(old_connections_are_closed, within_s=30)
        finally:
            renewed.set()

    async def keep_asking():
        answers = []
        while not renewed.is_set():
            answers.append(await cluster.stream([3, 1, 4], 300))
        return answers

    first, others = await asyncio.gather(cluster.stream([3, 1, 4], 300, renew), keep_asking())
    for answer in (first, *others):
        assert (answer.error, len(answer.tokens)) == (None, 300)
        tiny_models.assert_greedy(cluster.target, [3, 1, 4], answer.tokens)
        rounds = [
            r for r in (await cluster.history(answer.session)).records if isinstance(r, Round)
        ]
        assert {record.verdict.epoch for record in rounds} == {1}
        assert len({record.drafter for record in rounds} - {None}) == 1
    assert [cluster.member(m.name).process for m in gateways] == [m.process for m in gateways]


async def test_a_renewal_gets_an_expired_client_back_into_etcd_and_triton(cluster):
    verifier = load_config(cluster.home.run / "verifier-1.toml")

    def issue(link, days):
        return Authority(link.tls.ca.parent).issue("renewed", "client", "https://x.invalid", days)

    store = EtcdStore(verifier.etcd.endpoints, issue(verifier.etcd, EXPIRED), 10)
    model = TritonModel(verifier.triton.address, "target", issue(verifier.triton, EXPIRED), 10)
    for link, client, call in (
        (verifier.etcd, store, lambda: store.scan("/test/")),
        (verifier.triton, model, lambda: model.run([InfoRequest()])),
    ):
        with pytest.raises(NoAnswer):
            await call()
        issue(link, 1)
        assert await until_answered(call)
        await client.close()


async def test_a_watch_misses_and_repeats_nothing_across_renewals(cluster):
    etcd = load_config(cluster.home.operator_config).etcd
    authority = Authority(etcd.tls.ca.parent)
    files = authority.issue("watcher", "client", "https://x.invalid")
    store, written = EtcdStore(etcd.endpoints, files, 10), 0
    events = store.watch("/test/", (await store.scan("/test/"))[1])
    for _ in range(2):
        authority.issue("watcher", "client", "https://x.invalid")
        taken_up = False
        while not taken_up:
            taken_up = rotation.follow(files)() == files.read()
            waiting = asyncio.ensure_future(anext(events))
            await store.transact([], [Put(key := f"/test/{(written := written + 1)}", b"x")])
            assert (await waiting).key == key
    await events.aclose()
    await store.transact([], [Delete("/test/", prefix=True)])
    await store.close()


async def test_a_call_in_flight_ends_on_the_old_certificate_and_the_next_has_the_new(tmp_path):
    authority, presented, release = Authority(tmp_path), [], asyncio.Event()
    own = authority.issue("etcd", "etcd", "https://127.0.0.1").read()
    files = authority.issue("client", "client", "https://x.invalid")

    async def answer(request, context):
        presented.append(
            x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0]).serial_number
        )
        if b"slow" in request:
            await release.wait()
        return rpc_pb2.RangeResponse().SerializeToString()

    methods = {"Range": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("etcdserverpb.KV", methods)]
    )
    mutual = grpc.ssl_server_credentials([(own.key, own.cert)], own.ca, require_client_auth=True)
    store = EtcdStore([f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', mutual)}"], files, 30)
    await server.start()
    first, slow = serial(files.cert), asyncio.create_task(store.get("slow"))
    await store.get("quick")
    authority.issue("client", "client", "https://x.invalid")

    async def new_serial_is_presented():
        await store.get("quick")
        return presented[-1] == serial(files.cert)

    await eventually(new_serial_is_presented, within_s=30)
    release.set()
    assert (await slow, presented[0]) == (None, first)
    await store.close()
    await server.stop(None)


async def test_the_api_and_the_commands_that_pin_it_change_certificate_together(tmp_path, caplog):
    authority, port = Authority(tmp_path), free_port()
    files = authority.issue("api", "api", "https://localhost")
    api = Api(tls={"cert": files.cert, "key": files.key})
    runner = web.AppRunner(web.Application())
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=server_context(api)).start()

    async def status(trust):
        async with aiohttp.ClientSession() as http:
            return (await http.get(f"https://127.0.0.1:{port}", ssl=trust)).status

    chat = own_trust(api)
    for _ in range(2):
        authority.issue("api", "api", "https://localhost")
        assert (await status(own_trust(api)), await status(chat)) == (404, 404)

    shutil.copy(authority.issue("other", "api", "https://localhost").cert, files.cert)

    async def logged():
        return [record for record in caplog.messages if str(files.key) in record]

    await eventually(logged)
    assert await status(chat) == 404
    with pytest.raises(aiohttp.ServerFingerprintMismatch):
        await status(own_trust(api))
    assert len(await logged()) == 1
    await runner.cleanup()
