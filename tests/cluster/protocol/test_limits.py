"""Hostile and slow callers, at real gateways."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import cbor2
import psutil
from h2.connection import H2Connection
from h2.events import ResponseReceived

from sdcp.adapters.http_client import Http2Transport
from sdcp.adapters.server.envoy import MAX_STREAMS_PER_CONNECTION
from sdcp.cluster.admin.certs import Authority
from sdcp.protocol.wire.codec import MEDIA_TYPE
from sdcp.protocol.wire.limits import MAX_OBJECT_BYTES
from sdcp.runtime.ports import Request
from tests.cluster import fuzz
from tests.cluster.harness import client_context, eventually, free_port, lone_cache, stored_statuses


async def forget_outside_verifiers(cluster):
    """The conformance suite's verifier names no model. A router that has known it takes any model
    for one whose verifier is down, and answers 503 where it would otherwise answer 400.
    """
    ours = [member.uri.encode() for member in cluster.members() if member.uri]
    async with cluster.console() as console:

        async def only_ours_are_stored():
            return all(any(uri in own for uri in ours) for own in await stored_statuses(console))

        await eventually(only_ours_are_stored)
    await cluster.restart("router-1", "router-2")


async def test_a_quick_share_of_the_fuzz_run(cluster):
    await forget_outside_verifiers(cluster)
    statuses = (await fuzz.run(cluster, messages=1000, seed=1))["statuses"]
    assert min(statuses.pop("anothers_session")) == 400
    # Or the messages would test only the decoder.
    assert all(min(seen) < 300 < max(seen) for seen in statuses.values())


def unfinished_put(uri, files):
    """The status, and how many streams the server allows."""
    address, h2 = urlsplit(uri), H2Connection()
    h2.initiate_connection()
    place = {":scheme": "https", ":authority": address.netloc, ":path": "/objects/x"}
    h2.send_headers(1, [(":method", "PUT"), *place.items()])
    h2.send_data(1, b"x")
    with (
        socket.create_connection((address.hostname, address.port), 20) as plain,
        client_context(files).wrap_socket(plain, server_hostname=address.hostname) as tls,
    ):
        while True:
            tls.sendall(h2.data_to_send())
            data = tls.recv(1 << 16)
            assert data
            for event in h2.receive_data(data):
                if isinstance(event, ResponseReceived):
                    return dict(event.headers)[b":status"], h2.remote_settings


async def test_a_gateway_refuses_what_is_too_slow_too_large_or_no_text(tmp_path):
    uri, authority = f"https://127.0.0.1:{free_port()}", Authority(tmp_path / "pki")
    own, caller = authority.issue("own", "cache", uri), authority.issue("caller", "drafter", uri)

    async def status(method, path, body=b""):
        request = Request(method, path, body=body, content_type=MEDIA_TYPE)
        return (await Http2Transport(caller).send(uri, request, 20)).status

    async with lone_cache(tmp_path, uri, own, SDCP_TIMING__RECEIVE_S="4") as (_, warnings):
        slow = asyncio.create_task(asyncio.to_thread(unfinished_put, uri, caller))
        assert await status("PUT", "objects/x", bytes(MAX_OBJECT_BYTES + 1)) == 413
        assert await status("POST", "lookups", cbor2.dumps([[]] * 10**6)) == 413
        assert await status("GET", "objects/%FF") == 400
        code, settings = await slow
        assert (code, settings.max_concurrent_streams) == (b"408", MAX_STREAMS_PER_CONNECTION)
        assert await status("GET", "objects/x") == 404
        assert await warnings() == []


async def test_the_api_lets_go_of_slow_senders_and_of_clients_that_do_not_read(cluster):
    waits = {f"SDCP_TIMING__{name}_S": "2" for name in ("RECEIVE", "IDLE", "ABANDON")}
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n"
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "stream": True}

    async def reply_to(text):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(text.encode())
        return await asyncio.wait_for(reader.readline(), 20)

    async def dropped():
        return deaf.getsockname() not in [c.raddr for c in front_end.net_connections()]

    async with cluster.another_front_end(**waits) as (url, process):
        front_end = psutil.Process(process.pid)
        address = "127.0.0.1", urlsplit(url).port
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            deaf.connect(address)
            deaf.sendall((head.format(len(json.dumps(body))) + json.dumps(body)).encode())
            replies = await asyncio.gather(*map(reply_to, ["", head[:30], head.format(9) + "{"]))
            assert replies == [b"", b"", b"HTTP/1.1 408 Request Timeout\r\n"]
            await eventually(dropped, within_s=20)
        await cluster.idle()
