"""The least that a round can cost: a server that makes one Triton call and one etcd transaction.

The server uses the same libraries as a verifier, and none of its code in a round.
"""

import itertools
import os
import sys
from pathlib import Path

import grpc
import numpy as np
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc
from tritonclient.grpc.aio import InferenceServerClient, InferInput

from sdcp.adapters.server.envoy import envoy_config, exec_envoy
from sdcp.cluster.settings.loading import load_config
from sdcp_models.interface import as_arrays
from sdcp_models.interface.messages import GREEDY, VerifyRequest

# This is encoded once, so that the model has as much to decode as in a verifier's call.
VERIFY = VerifyRequest("bare", keep=1, prefix="0" * 64, tokens=[1], draft=[2, 3, 4, 5], rule=GREEDY)
CALLS = np.frombuffer(as_arrays.encode([VERIFY]).body, np.uint8)[None]


async def application(scope, receive, send):
    global triton, etcd, numbers
    event = await receive()
    if scope["type"] == "lifespan":
        config = load_config(Path(os.environ["BARE_CONFIG"]))
        triton = InferenceServerClient(
            config.triton.address, creds=config.triton.tls.grpc_credentials()
        )
        channel = grpc.aio.secure_channel(
            config.etcd.endpoints[0], config.etcd.tls.grpc_credentials()
        )
        etcd, numbers = rpc_pb2_grpc.KVStub(channel), itertools.count()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        return
    await triton.infer(
        "target", [InferInput("calls", CALLS.shape, "UINT8").set_data_from_numpy(CALLS)]
    )
    key = b"/bare/%d" % next(numbers)
    absent = rpc_pb2.Compare(key=key, target=rpc_pb2.Compare.CREATE, create_revision=0)
    put = rpc_pb2.RequestOp(request_put=rpc_pb2.PutRequest(key=key, value=event["body"]))
    await etcd.Txn(rpc_pb2.TxnRequest(compare=[absent], success=[put]))
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": event["body"]})


if __name__ == "__main__":
    _, config_file, port = sys.argv
    tls = load_config(Path(config_file)).tls
    config = envoy_config("benchmarks.bare_server:application", "127.0.0.1", int(port), tls)
    exec_envoy(config, {"BARE_CONFIG": config_file})
