import re

import yaml

from tests.deploy.monitoring import ALERTS, ROOT, RULES, promtool

CASES = RULES.with_name("alerts_test.yml")


def test_the_alerts_pass_their_cases():
    promtool("check", "rules", RULES)
    promtool("test", "rules", CASES)


def test_every_alert_both_fires_and_stays_silent():
    seen = {
        (re.search('alertname="(.*?)"', check["expr"])[1], "exp_samples" in check)
        for case in yaml.safe_load(CASES.read_text())["tests"]
        for check in case["promql_expr_test"]
    }
    assert seen == {(alert["alert"], fires) for alert in ALERTS for fires in (True, False)}


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    entries = re.findall(r"^### (Sdcp\w+)$", (ROOT / "docs/operations.md").read_text(), re.M)
    links = {entry: f"docs/operations.md#{entry.lower()}" for entry in entries}
    assert {alert["alert"]: alert["annotations"]["runbook"] for alert in ALERTS} == links
