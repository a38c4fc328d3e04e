"""The ways in which operators name an S3 store, against a server that records its requests."""

import os
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sdcp.adapters.object_store import AnswerBucket, Bucket
from sdcp.runtime.ports import NoAnswer

KEYS = {"AWS_ACCESS_KEY_ID": "from-variables", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture
async def s3(tmp_path, monkeypatch):
    async def serve(request):
        server.requests.append(request)
        # Like Google Cloud Storage, it has no call that deletes many objects.
        return web.Response(status=501 if "delete" in request.query else 200, headers={"ETag": "1"})

    async with RawTestServer(serve) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.port}"
        (tmp_path / "config").write_text(
            "[profile work]\nregion = eu-west-3\n"
            f"endpoint_url = {server.url}\n"
            "aws_access_key_id = from-profile\naws_secret_access_key = secret\n"
        )
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        # If a change broke the lookup of credentials, these keep its next try on loopback.
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
        yield server


def bucket(monkeypatch, endpoint=None, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return Bucket("s3://bucket/kv", endpoint, timeout_s=10)


async def test_a_page_is_deleted_without_the_bulk_call(s3, monkeypatch):
    await bucket(monkeypatch, s3.url, **KEYS).delete("page")
    assert [(r.method, r.path) for r in s3.requests] == [("DELETE", "/bucket/kv/pages-v1/page")]


async def test_a_profile_gives_the_keys_the_region_and_the_endpoint(s3, monkeypatch):
    await bucket(monkeypatch, AWS_PROFILE="work", AWS_ALLOW_HTTP="true").put("page", b"kv")
    signature = s3.requests[0].headers["Authorization"]
    assert "Credential=from-profile/" in signature
    assert "/eu-west-3/s3/" in signature


async def test_an_unknown_profile_is_named(s3, monkeypatch):
    with pytest.raises(NoAnswer, match=r"AWS_PROFILE.*wrok"):
        await bucket(monkeypatch, s3.url, AWS_PROFILE="wrok").put("page", b"kv")


async def test_plain_http_to_a_variables_endpoint_must_be_allowed(s3, monkeypatch):
    with pytest.raises(NoAnswer, match="AWS_ALLOW_HTTP"):
        await bucket(monkeypatch, AWS_ENDPOINT_URL=s3.url, **KEYS).put("page", b"kv")
    assert not s3.requests
    await bucket(monkeypatch, AWS_ALLOW_HTTP="true").put("page", b"kv")
    assert "Credential=from-variables/" in s3.requests[0].headers["Authorization"]


async def test_answers_are_beside_the_pages_in_a_bucket(s3, monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    await AnswerBucket("s3://bucket/kv", s3.url, timeout_s=10).put("answer", b"text")
    assert [(r.method, r.path) for r in s3.requests] == [("PUT", "/bucket/kv/answers-v1/answer")]


async def test_an_answer_in_a_folder_is_private_and_flushed_to_the_disk(tmp_path, monkeypatch):
    flushed, folder = [], tmp_path / "answers-v1"
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    answers = AnswerBucket(str(tmp_path), None, timeout_s=10)
    await answers.put("answer", b"text")
    assert flushed[:2] == [path.stat().st_ino for path in (folder / "answer", folder)]
    assert folder.stat().st_mode & 0o777 == 0o700
    flushed.clear()
    await answers.delete("answer")
    assert (flushed, await answers.get("answer")) == ([folder.stat().st_ino], None)


async def test_a_listing_gives_ages_and_removes_only_writes_that_were_given_up(tmp_path):
    (folder := tmp_path / "answers-v1").mkdir()
    for name, age_s in {"answer": 9000, "crashed#1": 9000, "under-way#1": 0}.items():
        (folder / name).write_bytes(b"text")
        os.utime(folder / name, (time.time() - age_s,) * 2)
    (listed,) = [one async for one in AnswerBucket(str(tmp_path), None, timeout_s=10).listing()]
    assert (listed.name, listed.size, listed.age_s) == ("answer", 4, pytest.approx(9000, abs=600))
    assert sorted(file.name for file in folder.iterdir()) == ["answer", "under-way#1"]


async def test_a_readable_folder_of_an_earlier_release_is_made_private(tmp_path):
    (folder := tmp_path / "pages-v1").mkdir()
    folder.chmod(0o755)
    assert await Bucket(str(tmp_path), None, timeout_s=10).get("page") is None
    assert folder.stat().st_mode & 0o777 == 0o700
