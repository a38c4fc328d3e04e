"""A real S3 server on loopback: SeaweedFS."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.cluster.harness import eventually, free_port

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
BUCKET = "sdcp"


@asynccontextmanager
async def s3_server(folder):
    """Its endpoint, and its process."""
    weed = shutil.which(
        "weed", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    )
    assert weed, "weed is not on PATH: run `make test`, which fetches it"
    folder.mkdir()
    key, secret = CREDENTIALS.values()
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.minFreeSpace": 0,
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    async def takes_writes():
        """One write proves nothing. A new server takes its first at once, and then stalls or
        fails the others for 15 to 20 s while it waits for more volume servers to join.
        """
        assert server.poll() is None, (folder / "log").read_text()
        put = ["curl", "-fsS", "-m", "5", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        put += ["-u", f"{key}:{secret}", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        _run([*put, f"{endpoint}/{BUCKET}"])
        return all(_run([*put, "-d", "not a page", f"{endpoint}/{BUCKET}/other"]) for _ in range(3))

    with _start(
        [weed, "server", *(f"-{name}={value}" for name, value in flags.items())], folder
    ) as server:
        try:
            await eventually(takes_writes, within_s=120)
            yield endpoint, server
        finally:
            server.kill()


def _start(command, folder):
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def _run(command):
    return subprocess.run(command, capture_output=True).returncode == 0
