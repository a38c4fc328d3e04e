"""A router and a drafter that know only the draft, made of curl and plain CBOR maps."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass

import cbor2

from sdcp.cluster.admin.certs import Authority

DRAFTER = "https://drafter.invalid"


@dataclass
class Reply:
    status: int
    media_type: str
    body: bytes

    @property
    def message(self):
        assert (self.status, self.media_type) == (200, "application/sdcp+cbor"), self.body
        return cbor2.loads(self.body)

    @property
    def problem(self):
        assert self.media_type == "application/problem+json"
        return self.status, json.loads(self.body)["type"].rpartition("#")[2]


def curl(url, *options, body=None):
    """Status 0 means that no HTTP exchange took place."""
    command = ["curl", "-s", "--noproxy", "*", "-w", "%{stderr}%{http_code} %{content_type}"]
    command += [url, *map(str, options), *([] if body is None else ["--data-binary", "@-"])]
    result = subprocess.run(command, input=body, capture_output=True, timeout=60)
    status, _, media_type = result.stderr.decode().partition(" ")
    return Reply(int(status), media_type, result.stdout)


class Outsider:
    def __init__(self, cluster):
        self.status = cluster.sdcp_json("status")
        self.verifiers = self.instances("verifier")
        self.verifier = self.verifiers[0]["uri"]
        self.cache = self.instances("cache")[0]["uri"]
        drafter = Authority(cluster.home.root / "certs/gateways").issue(
            "outsider", "drafter", DRAFTER
        )
        self.files = {i["role"]: (i["cert"], i["key"]) for i in self.status["instances"]}
        self.files["drafter"] = drafter.cert, drafter.key

    def instances(self, role):
        return [instance for instance in self.status["instances"] if instance["role"] == role]

    def tls(self, role):
        cert, key = self.files[role]
        return ["--cacert", self.status["ca"], "--cert", cert, "--key", key]

    def send(self, role, method, url, message=None, media_type="application/sdcp+cbor"):
        body = message if message is None or isinstance(message, bytes) else cbor2.dumps(message)
        options = ["--http2", "-X", method, "-H", f"content-type: {media_type}", *self.tls(role)]
        return curl(url, *options, body=body)

    def session(self, prompt, **terms):
        return OutsideSession(self, prompt, terms)


class OutsideSession:
    def __init__(self, outsider, prompt, terms):
        self.send = outsider.send
        self.verifier = outsider.verifier
        self.id = os.urandom(16)
        self.name = base64.urlsafe_b64encode(self.id).rstrip(b"=").decode()
        model = outsider.verifiers[0]
        digests = {"target": model["model"], "tokenizer": model["tokenizer"]}
        contract = {name: bytes.fromhex(digest) for name, digest in digests.items()}
        contract |= {"rule": 1, "m_max": 8, "max_new": 50, "stop": [], "low_rounds": 9}
        self.common = {
            "session": self.id,
            "epoch": 1,
            "contract": contract | {"fallback": [5]} | terms,
            "prompt": prompt,
        }
        self.commit_log = outsider.status["commit_log"].replace("{id}", self.name)

    def url(self, tail=""):
        return f"{self.verifier}/sessions/{self.name}{tail}"

    def open(self, **changes):
        message = self.common | {"commit_log": self.commit_log} | changes
        return self.send("router", "POST", f"{self.verifier}/sessions", message)

    def assignment(self, **changes):
        position = {name: self.state[name] for name in ("round", "committed", "digest")}
        peers = {"verifier": self.verifier, "drafter": DRAFTER, "m_init": 8}
        return self.common | position | peers | changes

    def start(self):
        self.state = self.open().message
        self.state = self.send("router", "PUT", self.url("/drafter"), self.assignment()).message
        return self

    def fail_over(self, verifier):
        self.verifier = verifier
        self.common["epoch"] += 1
        return self.start()

    def propose(self, tokens, role="drafter", **changes):
        proposal = {
            "session": self.id,
            "epoch": self.common["epoch"],
            "round": self.state["round"] + 1,
            "drafter": DRAFTER,
            "base": self.state["committed"],
            "base_digest": self.state["digest"],
            "tokens": tokens,
            "status": {"instance": DRAFTER, "role": 1, "load": 0, "queue": 0, "ttl_ms": 1000},
        }
        return self.send(role, "POST", f"{self.verifier}/proposals", proposal | changes)

    def output(self, start=1):
        return self.send("router", "GET", self.url(f"/output?from={start}"))

    def cancel(self):
        assert self.send("router", "DELETE", self.url()).message["state"] in (4, 5)
