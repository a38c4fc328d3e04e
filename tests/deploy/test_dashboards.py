import re

import pytest
import yaml

from sdcp.runtime import metrics
from tests.deploy.monitoring import DASHBOARDS, ROOT, panel_queries, promtool

# A minute's increase. 100 rounds of 0.2 s yield 3 tokens each, where a plain step takes 0.1 s.
STEADY = {
    'generation_tokens_total{instance="busy"}': 400,
    'self_decoded_tokens_total{instance="busy"}': 100,
    'spec_decode_num_drafts_total{instance="busy", drafter="a"}': 60,
    'spec_decode_num_drafts_total{instance="busy", drafter="b"}': 40,
    'spec_decode_num_draft_tokens_total{instance="busy", drafter="a"}': 500,
    'spec_decode_num_accepted_tokens_total{instance="busy", drafter="a"}': 200,
    'generation_tokens_total{instance="idle"}': 0,
    'self_decoded_tokens_total{instance="idle"}': 0,
    'timed_plain_seconds_total{instance="busy"}': 27,
    'timed_round_seconds_total{instance="busy"}': 18,
    'round_stage_seconds_sum{stage="draft"}': 5,
    'round_stage_seconds_sum{stage="propose"}': 15,
    'round_stage_seconds_sum{stage="score"}': 11,
    'round_stage_seconds_sum{stage="commit"}': 1,
}


def test_the_speculation_panels_do_their_arithmetic_right(tmp_path):
    expected = {
        ("Speed-up while drafting", None): 1.5,
        ("Tokens from drafted rounds", None): 0.75,
        ("Drafts accepted", None): 0.4,
        ("Tokens a round", None): 3,
        ("Does a round pay?", "yield: tokens a round"): 3,
        ("Does a round pay?", "cost: plain steps a round"): 2,
        ("Where a round's time goes", "drafting"): 0.05,
        ("Where a round's time goes", "messages"): 0.03,
    }
    series = {name: f"0+{increase}x20" for name, increase in STEADY.items()}
    series['plain_step_seconds{instance="busy"}'] = "0.1x20"
    series['plain_step_seconds{instance="idle"}'] = "0x20"
    queries = panel_queries("5m")
    case = {
        "interval": "1m",
        "input_series": [{"series": f"sdcp_{name}", "values": v} for name, v in series.items()],
        "promql_expr_test": [
            {
                "expr": f"round({queries['speculation', *panel]}, 0.001)",
                "eval_time": "20m",
                "exp_samples": [{"labels": "{}", "value": value}],
            }
            for panel, value in expected.items()
        ],
    }
    (tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yml")


@pytest.mark.parametrize("name", ["overview", "speculation", "reliability", "cache"])
def test_panels_use_the_chosen_data_source_and_do_not_overlap(name):
    panels, cells = DASHBOARDS[name]["panels"], []
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["datasource"]["uid"] == "${datasource}"
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])
        x, y, width, height = map(panel["gridPos"].get, "xywh")
        assert x + width <= 24
        cells += [(x + i, y + j) for i in range(width) for j in range(height)]
    assert len(set(cells)) == len(cells)


def test_the_manual_lists_every_metric_with_its_type():
    groups = {group for groups in metrics.OF_ROLE.values() for group in groups}
    served = {
        family.name.removeprefix("sdcp_") + "_total" * (family.type == "counter"): family.type
        for group in groups
        for family in group.collect()
        if family.name.startswith("sdcp_")
    }
    manual = (ROOT / "docs/monitoring.md").read_text()
    rows = re.findall(r"^\| `(\w+)(?:\{.*?\})?` \| (counter|gauge|histogram) \|", manual, re.M)
    assert dict(rows) == served
