"""`api.prediction_tokens` once chose what the prediction counts in `usage` mean."""

import pytest

from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError


def test_openais_meaning_loads_and_the_other_is_refused_with_the_upgrade_step(tmp_path):
    file = tmp_path / "sdcp.toml"
    file.write_text('api.prediction_tokens = "openai"')
    assert load_config(file).api.prediction_tokens == "openai"
    file.write_text('api.prediction_tokens = "drafts"')
    with pytest.raises(UserError, match=r"api\.prediction_tokens.*delete this .* usage\.sdcp"):
        load_config(file)
