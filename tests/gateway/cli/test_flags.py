"""Which settings the flags of `up`, `serve` and `model add` stand for."""

from unittest.mock import patch

import pytest

from sdcp.cli.main import build_app
from sdcp.errors import UserError


class Reached(Exception):
    pass


def run(line):
    build_app(line.split()[:1])(line.split(), standalone_mode=False)


def settings_at(function, line):
    """Run a command as far as this function, and return its last argument."""
    with patch(function, side_effect=Reached) as stop, pytest.raises(Reached):
        run(line)
    return stop.call_args.args[-1]


def test_a_flag_overrides_only_its_own_setting(tmp_path):
    (file := tmp_path / "s.toml").write_text("[api]\nallow_unauthenticated = true\nport = 1")
    flags = "--drafters 0 --draft a --draft b --served-model-name n --tls-cert /c --tls-key /k"
    settings = settings_at("sdcp.cluster.local.start.check_is_local", f"up --config {file} {flags}")
    assert settings.local.model_dump(exclude_unset=True) == {"drafters": 0, "drafts": ["a", "b"]}
    api = settings.api
    assert (api.allow_unauthenticated, api.port, api.name) == (True, 1, "n")
    assert (str(api.tls.cert), str(api.tls.key)) == ("/c", "/k")


def test_serve_takes_the_same_flags_for_the_api():
    line = "serve frontend --router https://r --allow-unauthenticated --max-model-len 9"
    settings = settings_at("sdcp.cli.commands.serve.run_gateway", line)
    assert settings.routers == ["https://r"]
    assert (settings.api.allow_unauthenticated, settings.api.max_model_len) == (True, 9)


def test_a_further_model_leaves_unset_what_it_inherits():
    model = settings_at("sdcp.cli.commands.model._start", "model add --target t --device cpu")
    assert model.model_dump(exclude_unset=True) == {"target": "t", "name": "t", "devices": ["cpu"]}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("up --draft-device tpu", "^--draft-device: a device is"),
        ("serve verifier --triton ::1", "^--triton: "),
        ("serve router --max-model-len 9", "are for a front end, and not a router"),
        ("model add --target t --verifiers 0", "^--verifiers: "),
        ("model add --target t --config c --digest 1", "^--digest: "),
        ("model add --target t --config c --engine vllm", "this starts nothing"),
        ("model add --target t --draft-digest 1", "^--draft-digest needs --config"),
    ],
)
def test_a_fault_names_its_flag(line, words):
    with pytest.raises(UserError, match=words):
        run(line)
