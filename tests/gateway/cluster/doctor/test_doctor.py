"""The faults that `sdcp doctor` finds without a cluster."""

import ssl
import subprocess

import pytest
import tomli_w
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.admin.instances import Instance, described_in
from sdcp.cluster.doctor.certificates import check_chain
from sdcp.cluster.doctor.gateway import check_files
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.doctor.stores import check_store
from sdcp.cluster.settings.config import Config
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

URI = "https://127.0.0.1:9004"


@pytest.mark.parametrize(
    ("issued", "swapped", "level", "words"),
    [
        ({}, None, "ok", "is valid until"),
        ({"days": 0}, None, "FAULT", "expired at"),
        ({"role": "router"}, None, "FAULT", f"`sdcp certs FOLDER cache={URI}`"),
        ({"uri": "https://127.0.0.1:1"}, None, "FAULT", "another role or URI"),
        ({}, "key", "FAULT", "as the key of"),
        ({}, "ca", "FAULT", "was not signed by"),
    ],
)
def test_a_gateways_certificate(tmp_path, issued, swapped, level, words):
    tls = Authority(tmp_path / "ours").issue("cache", **{"role": "cache", "uri": URI} | issued)
    if swapped:
        other = Authority(tmp_path / "theirs").issue("cache", "cache", URI)
        tls = tls.model_copy(update={swapped: getattr(other, swapped)})
    check_files(report := Report(), Instance("cache-1", Role.CACHE, Config(uri=URI, tls=tls)))
    assert [(f.level, words in f.text) for f in report.findings] == [(level, True)]


def test_a_chain_through_an_intermediate_to_an_ed25519_ca(tmp_path):
    def issue(name, *issuer):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ed25519",
            "-nodes",
            "-subj",
            f"/CN={name}",
        ]
        command += ["-out", f"{name}.pem", "-keyout", f"{name}.key", *issuer]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / f"{name}.pem"

    root, middle = issue("root"), issue("middle", "-CA", "root.pem", "-CAkey", "root.key")
    leaf = issue("leaf", "-CA", "middle.pem", "-CAkey", "middle.key")
    files = TlsFiles(ca=root, cert=leaf, key=leaf.with_suffix(".key"))
    with pytest.raises(UserError, match="was not signed by"):
        check_chain(files)
    leaf.write_bytes(leaf.read_bytes() + middle.read_bytes())
    check_chain(files)


def test_a_machine_need_not_hold_the_operators_key(tmp_path):
    config = Config(routers=[URI], tls=dict.fromkeys(["ca", "cert", "key"], tmp_path / "absent"))
    check_files(report := Report(), Instance("operator", Role.OPERATOR, config))
    assert [finding.level for finding in report.findings] == ["skipped"]


def test_an_operator_need_not_hold_a_key_for_etcd(tmp_path):
    tls = Authority(tmp_path).issue("me", "operator", URI).model_dump(mode="json")
    etcd = {"endpoints": ["127.0.0.1:2379"], "tls": dict.fromkeys(tls, str(tmp_path / "absent"))}
    instances = {"me": {"role": "operator", "tls": tls}}
    file = tmp_path / "cluster.toml"
    file.write_text(tomli_w.dumps({"routers": [URI], "etcd": etcd, "instances": instances}))
    check_files(report := Report(), *described_in(file))
    assert [finding.level for finding in report.findings] == ["ok"]


def test_digests_that_differ_are_a_fault():
    (report := Report()).agree("targets", {"a": "11", "b": "22", "c": "11"}, "Fix it.")
    (finding,) = report.findings
    assert (finding.level, finding.text) == ("FAULT", "They differ: 11 at a, c; 22 at b. Fix it.")


async def test_a_store_behind_a_private_ca(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    tls, methods = Authority(tmp_path).issue("s3", "s3", URI), []
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls.cert, tls.key)

    async def s3(request):
        methods.append(request.method)
        headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        return web.Response(body=b"trial", headers=headers)

    def cache(**trust):
        store = {"location": "s3://bucket", "endpoint": f"https://127.0.0.1:{server.port}"}
        return Instance("cache-1", Role.CACHE, Config(uri=URI, store=store | trust))

    server = RawTestServer(s3)
    await server.start_server(ssl=context)
    try:
        with pytest.raises(UserError, match=r"store\.ca"):
            await check_store(Report(), cache())
        assert not methods
        await check_store(Report(), cache(ca=tls.ca))
        assert methods == ["PUT", "GET", "DELETE"] * 2  # for the pages, and for the answers
    finally:
        await server.close()
