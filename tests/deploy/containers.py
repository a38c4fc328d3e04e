"""What a container would do with its arguments, variables and mounts, without an engine."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from cryptography import x509
from cryptography.x509.oid import NameOID

from sdcp.app import gateway
from sdcp.cli.main import build_app
from sdcp.cluster.models.digests import named_model
from sdcp.cluster.models.download import fetch
from sdcp.cluster.models.repository import Manifest
from sdcp.cluster.settings.addresses import Address

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def attempt(*command, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path} | environment
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def run(*command, **environment):
    done = attempt(*command, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def outside(text, mounts):
    """With each path of the container turned into the one that is mounted there."""
    inside = "|".join(map(re.escape, mounts))
    return re.sub(rf"(?<![\w/:.-])({inside})(?![\w.-])", lambda m: str(mounts[m[1]]), text)


class AboutToListen(Exception):
    pass


def settings_of(arguments, environment, mounts):
    """Runs `sdcp serve` through every check that it makes before it binds a port."""
    with (
        mock.patch.dict(os.environ, {k: outside(v, mounts) for k, v in environment.items()}),
        mock.patch.object(gateway, "check_settings", wraps=gateway.check_settings) as check,
        mock.patch.object(Address, "check_free", side_effect=AboutToListen),
        pytest.raises(AboutToListen),
    ):
        build_app(["serve"])([outside(word, mounts) for word in arguments], standalone_mode=False)
    return check.call_args.args[1]


def empty_model(folder):
    """Enough for `sdcp repo build`, with weights that no other folder has."""
    folder.mkdir()
    for file in ("config.json", "tokenizer.json"):
        (folder / file).write_text("{}")
    (folder / "model.safetensors").write_text(folder.name)
    return folder


def weights_in(repository):
    return Manifest.read(repository).models["target"].model


def weights_by_name(api):
    """The digest that a front end would ask the routers for, under each name."""
    return {
        m.name: named_model(m, fetch(m.model, weights=False)).digest.hex() for m in api.all_models()
    }


def certificate(file):
    return x509.load_pem_x509_certificate(Path(file).read_bytes())


def host_names(file):
    names = certificate(file).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return names.value.get_values_for_type(x509.DNSName)


def authority(file):
    return certificate(file).issuer.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value
