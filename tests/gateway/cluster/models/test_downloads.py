"""Models by name, from a mock hub that serves files but no listing."""

import json
import re
import shutil
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from sdcp.cluster.home import Home
from sdcp.cluster.local.start import prepare
from sdcp.cluster.models.digests import named_model
from sdcp.cluster.models.download import fetch
from sdcp.cluster.settings.config import Api
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from sdcp_models.checkpoints.hub import download, keeping
from tests import tiny_models
from tests.cluster.harness import TINY, free_port

NAME = "someone/tiny"
TEXT = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, place = self.server, re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", self.path)
        revision, name = place.groups() if place else ("main", self.path)
        commit = hub.commit if revision == "main" else revision
        files = hub.files if commit == hub.commit else hub.earlier.get(commit, {})
        status = hub.failures.get(name, 200 if name in files else 404)
        body = files[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if status == 200:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", sha256(body).hexdigest())
        elif status == 404 and hub.explains_404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.downloads.append(name)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    """The hub itself says in a header that a file is absent. A mirror answers with a bare 404."""
    with HTTPServer(("127.0.0.1", 0), Files) as server:
        server.files = {name: name.encode() for name in [*TEXT, "model.safetensors"]}
        server.files["config.json"] = b"{}"
        server.failures, server.downloads = {}, []
        server.commit, server.earlier = "c" * 40, {}
        server.explains_404 = request.param == "hub"
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client pauses between retries.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def contents(checkpoint):
    return {file.name: file.read_bytes() for file in checkpoint.folder.iterdir()}


def test_a_cache_that_holds_only_the_tokenizer_is_completed(hub):
    hf_hub_download(NAME, "tokenizer.json")
    assert sorted(contents(fetch(NAME, weights=False))) == TEXT
    assert contents(fetch(NAME, weights=True)) == hub.files
    assert sorted(hub.downloads) == sorted(hub.files)


def test_a_template_in_chat_template_json_is_fetched_and_goes_with_the_text_files(hub):
    hub.files["chat_template.json"] = b"{}"
    assert "chat_template.json" in [file.name for file in fetch(NAME, weights=False).text_files()]


def test_a_front_end_learns_a_hub_names_weights_without_downloading_them(hub):
    hub.files["config.json"] = b"{}"
    checkpoint = fetch(NAME, weights=False)
    assert named_model(Api(model=NAME), checkpoint).digest == sha256(b"model.safetensors").digest()
    assert "model.safetensors" not in hub.downloads
    hub.failures["model.safetensors"] = 403
    with pytest.raises(UserError, match=r"hub does not answer.*Set api\.model_digest"):
        named_model(Api(model=NAME), checkpoint)


def test_shards_are_found_through_their_index(hub):
    shards = {"model-1.safetensors": b"one", "model-2.safetensors": b"two"}
    del hub.files["model.safetensors"]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))})
    hub.files |= shards | {"model.safetensors.index.json": index.encode()}
    digests = b"".join(sha256(shard).digest() for shard in shards.values())
    assert fetch(NAME, weights=True).weights_digest() == sha256(digests).hexdigest()


def test_a_draft_head_is_fetched_without_a_tokenizer(hub):
    hub.files = {"config.json": b'{"dflash_config": {}}', "model.safetensors": b"weights"}
    assert contents(fetch(NAME, weights=True)) == hub.files


def test_an_adapter_is_fetched_without_a_config_of_its_own(hub):
    hub.files = dict.fromkeys(("adapter_config.json", "adapter_model.safetensors"), b"{}")
    assert {file.name for file in download(NAME, weights=True).iterdir()} == set(hub.files)


def test_an_adapter_beside_full_weights_is_refused_before_their_download(hub):
    hub.files |= {"adapter_config.json": b"{}"}
    with pytest.raises(UserError, match="beside full weights"):
        fetch(NAME, weights=True)
    assert "model.safetensors" not in hub.downloads


def test_a_cached_model_shows_no_download_bar(hub, capfd):
    fetch(NAME, weights=True)
    capfd.readouterr()
    fetch(NAME, weights=True)
    assert capfd.readouterr() == ("", "")


def test_a_gguf_name_fetches_its_parts_and_no_other_quantisation(hub):
    parts = [f"Q8/tiny-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.files = {name: name.encode() for name in [*parts, "tiny-Q4_0.gguf"]}
    assert download(f"{NAME}/{parts[1]}", weights=True).read_text() == parts[0]
    assert hub.downloads == parts


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("config.json", 404),
        ("config.json", 503),
        ("generation_config.json", 503),
        ("model.safetensors", 503),
    ],
)
def test_a_failed_download_is_reported_as_one_and_the_next_completes_it(hub, file, status):
    hf_hub_download(NAME, "tokenizer.json")
    hub.failures[file] = status
    with pytest.raises(UserError, match=f"{NAME}: its download failed: .*{status}.*{file}"):
        fetch(NAME, weights=True)
    hub.failures.clear()
    assert contents(fetch(NAME, weights=True)) == hub.files


def test_a_complete_cache_needs_no_hub(hub):
    fetch(NAME, weights=False)
    hub.failures = dict.fromkeys([*hub.files, "added_tokens.json"], 503)
    assert sorted(contents(fetch(NAME, weights=False))) == TEXT
    with pytest.raises(UserError, match="its download failed"):
        fetch(NAME, weights=True)


def push(hub):
    hub.earlier[hub.commit], hub.commit = hub.files, "d" * 40
    hub.files = hub.files | {"chat_template.jinja": b"{{ messages }}"}


@pytest.fixture
def up(hub, tmp_path):
    """A function that prepares a start in one home folder, and gives the commit it would serve."""
    hub.files = {
        file.name: file.read_bytes() for file in tiny_models.build(tmp_path / "m").iterdir()
    }
    (home := Home(tmp_path / "home")).create()

    def up(target=NAME):
        local = TINY | {"target": target, "drafts": ["lookup"]}
        settings = load_config(None, {"local": local, "api": {"port": free_port()}})
        saved, _, (models,) = prepare(home, settings, print)
        saved.write(home.saved_models)
        return models.checkpoints[target].folder.name

    return up


def test_a_restart_serves_the_revision_of_the_last_run(hub, up, tmp_path):
    first = up()
    push(hub)
    assert up() == first
    assert fetch(NAME, weights=True).folder.name == hub.commit  # This is what `model add` does.
    up(str(tmp_path / "m"))
    assert up() == first
    shutil.rmtree(tmp_path / "models--someone--tiny")
    assert up() == first


@pytest.mark.parametrize("has_run", [True, False])
def test_a_home_of_an_earlier_release_keeps_what_it_downloaded(hub, up, tmp_path, has_run):
    first = fetch(NAME, weights=True).folder.name
    if has_run:
        (tmp_path / "home/etcd/1-node").mkdir()
    push(hub)
    assert [up(), up()] == [first if has_run else hub.commit] * 2


@pytest.mark.parametrize(
    ("name", "files"),
    [(f"{NAME}/a.gguf", ["a.gguf"]), (NAME, ["adapter_config.json", "adapter_model.safetensors"])],
)
def test_gguf_files_and_adapters_keep_their_revision_too(hub, name, files):
    hub.files = dict.fromkeys(files, b"{}")
    with keeping({}) as used:
        first = download(name, weights=True)
    push(hub)
    with keeping(used):
        assert download(name, weights=True) == first
    assert download(name, weights=True) != first
