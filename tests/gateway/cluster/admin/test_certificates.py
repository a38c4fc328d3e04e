"""`sdcp certs`, and which changes to certificate files are taken up."""

import errno
import logging
import os
import shutil
import stat
import subprocess
from codecs import BOM_UTF8

import pytest
from cryptography import x509

from sdcp.adapters.server.envoy import envoy_config
from sdcp.adapters.tls import pem, rotation
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cli.commands.certs import certs
from sdcp.cluster.admin.certs import Authority
from sdcp.errors import UserError

URI = "https://cache.invalid"


@pytest.fixture
def files(tmp_path):
    return Authority(tmp_path / "pki").issue("cache", "cache", URI)


@pytest.fixture
def live(files, monkeypatch, caplog):
    """Credentials that are polled only by `look`."""
    monkeypatch.setattr(rotation, "_poll", lambda _: None)
    caplog.set_level(logging.WARNING, "sdcp")
    return rotation.follow(files)


def look(live, times=2):
    for _ in range(times):
        live._bundle.look()
        live._pair.look()
    return live()


def reissue(files, role="cache", uri=URI, days=1):
    return Authority(files.ca.parent).issue("cache", role, uri, days)


def another_certificate(files):
    shutil.copy(Authority(files.ca.parent).issue("other", "cache", URI).cert, files.cert)


def ed25519(files):
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/OU=cache"]
    command += ["-addext", f"subjectAltName=URI:{URI}", "-out", files.cert, "-keyout", files.key]
    subprocess.run(command, check=True, capture_output=True)


def append_part_of_a_ca(file, size):
    file.write_bytes(file.read_bytes() + file.with_name("ca.pem").read_bytes()[:size])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (another_certificate, "the key is not the certificate's"),
        (lambda files: os.truncate(files.key, 100), "the key is incomplete"),
        (lambda files: os.truncate(files.cert, 0), "certificate is incomplete"),
        (lambda files: append_part_of_a_ca(files.cert, 300), "certificate is incomplete"),
        (lambda files: append_part_of_a_ca(files.ca, 300), "certificate is incomplete"),
        (lambda files: append_part_of_a_ca(files.ca, 8), "certificate is incomplete"),
        (lambda files: files.key.unlink(), "No such file"),
        (lambda files: reissue(files, days=-0.01), "valid only from"),
        (lambda files: reissue(files, role="router"), "another role or URI"),
        (lambda files: reissue(files, uri="https://other.invalid"), "another role or URI"),
        (ed25519, "the key must be P-256"),
    ],
)
def test_a_mistake_leaves_the_old_files_in_use_and_is_logged_once(
    files, live, caplog, mistake, words
):
    before = live()
    mistake(files)
    assert look(live, times=5) == before
    (warning,) = caplog.messages
    assert words in warning

    files.ca.write_bytes(before.ca)
    reissue(files)
    assert look(live) == files.read() != before


def test_a_writer_that_is_under_way_is_waited_for(files, live, caplog, tmp_path):
    before, second = live(), Authority(tmp_path / "second").cert_path.read_bytes()
    another_certificate(files)
    files.ca.write_bytes(second)  # whole in itself, but the first CA is still to come
    assert look(live, times=1) == before
    shutil.copy(files.key.with_stem("other"), files.key)
    files.ca.write_bytes(second + before.ca)
    assert look(live) == files.read()
    assert not caplog.messages


def test_a_bundle_as_editors_save_it_is_trusted_and_still_issues(files, live, tmp_path):
    parts = [Authority(tmp_path / "second").cert_path.read_bytes(), live().ca]
    files.ca.write_bytes(b"".join(BOM_UTF8 + p.replace(b"\n", b"\r\n") + b"\r\n" for p in parts))
    _, own = pem.certificates(look(live).ca)
    pem.certificates(reissue(files).read().cert)[0].verify_directly_issued_by(own)

    files.ca.write_bytes(parts[0])
    with pytest.raises(UserError, match=r"has no certificate of .*ca\.key"):
        reissue(files)


def test_a_gateway_does_not_start_with_a_key_that_envoy_would_drop(files):
    ed25519(files)
    with pytest.raises(UserError, match="the key must be P-256"):
        envoy_config("unused:application", "127.0.0.1", 0, files)


def test_the_same_command_renews_and_keeps_the_ca_and_the_permissions(tmp_path):
    holders = ["etcd=etcd-1.example,*.etcd.example,127.0.0.1,::1", "client=verifier-1"]
    certs(tmp_path, holders)
    server = tmp_path / "etcd-etcd-1.example.pem"
    files = TlsFiles(ca=tmp_path / "ca.pem", cert=server, key=server.with_suffix(".key"))
    files.key.chmod(0o640)
    before, listing = files.read(), sorted(tmp_path.iterdir())
    with files.cert.open("rb") as reader:
        certs(tmp_path, holders)
        assert reader.read() == before.cert

    after = files.read()
    assert (after.ca, sorted(tmp_path.iterdir())) == (before.ca, listing)
    assert after.key != before.key
    extensions = pem.check_pair(after.cert, after.key).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names][1:] == holders[0][5:].split(",")
    keys = [files.key, tmp_path / "client-verifier-1.key"]
    assert [stat.S_IMODE(key.stat().st_mode) for key in keys] == [0o640, 0o600]


def test_a_renewal_follows_a_link_and_keeps_the_owner(files, tmp_path):
    files.key.symlink_to(real := files.key.rename(tmp_path / "elsewhere.key"))
    owner = (1, 2) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    before = real.read_bytes()
    reissue(files)
    assert files.key.is_symlink()
    assert real.read_bytes() != before
    assert (real.stat().st_uid, real.stat().st_gid) == owner


def test_a_full_disk_leaves_the_old_pair(files, monkeypatch):
    before, listing, room = files.read(), sorted(files.ca.parent.iterdir()), [None]

    def room_for_one(_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", room_for_one)
    with pytest.raises(OSError, match="No space"):
        reissue(files)
    assert (files.read(), sorted(files.ca.parent.iterdir())) == (before, listing)


@pytest.mark.parametrize(
    ("first", "second"),
    [(f"drafter={URI}", "etcd=e"), ("client=c", f"drafter={URI}"), ("etcd=e", "triton=t")],
)
def test_one_ca_does_not_serve_two_purposes(tmp_path, first, second):
    with pytest.raises(UserError, match="use one folder for"):
        certs(tmp_path, [first, second])
    assert not list(tmp_path.iterdir())
    certs(tmp_path, [first])
    with pytest.raises(UserError, match="use one folder for"):
        certs(tmp_path, [second])


@pytest.mark.parametrize("holder", ["etcd=", "etcd=a:2379", "triton=a,", "client=../x", "x=" + URI])
def test_a_bad_holder_is_refused(tmp_path, holder):
    with pytest.raises(UserError, match="should be ROLE="):
        certs(tmp_path, [holder])
