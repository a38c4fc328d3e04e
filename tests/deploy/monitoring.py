"""The dashboards and alerts as data, and the programs that run them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus/alerts.yml"
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
DASHBOARDS = {f.stem: json.loads(f.read_text()) for f in (ROOT / "deploy/grafana").glob("*.json")}


def program(name):
    search = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which(name, path=search)
    assert found, f"{name} is missing: run `make test`"
    return found


def promtool(*arguments, typed=""):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def panel_queries(window):
    """By dashboard, title and legend, with the variables filled in as Grafana would."""
    queries = {}
    for name, dashboard in DASHBOARDS.items():
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$instance", ".*")
                query = query.replace("$__rate_interval", window).replace("$__range", window)
                key = name, panel["title"], target.get("legendFormat")
                assert queries.setdefault(key, query) == query, f"two queries are named {key}"
    return queries
