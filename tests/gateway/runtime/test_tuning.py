import pytest

from sdcp.cluster.settings.loading import load_config
from sdcp.runtime.tuning import Limits


@pytest.mark.parametrize("value", ["true", "false"])
def test_settings_with_pack_logs_still_load(tmp_path, monkeypatch, value):
    (file := tmp_path / "saved.toml").write_text(f"[limits]\npack_logs = {value}\nsessions = 5")
    assert load_config(file).limits.model_dump() == Limits(sessions=5).model_dump()
    monkeypatch.setenv("SDCP_LIMITS__PACK_LOGS", value)
    assert load_config(None).limits.model_dump() == Limits().model_dump()
