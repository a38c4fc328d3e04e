"""Every example on the API page runs as it is printed, apart from the port."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[3] / "docs/api.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```(sh|python)\n(.*?)```", PAGE.partition("## Keys and TLS")[0], re.DOTALL)
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def test_the_page_has_examples_in_both_languages():
    assert {language for language, _ in EXAMPLES} == set(INTERPRETERS)


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=lambda value: value[:6])
def test_an_example(cluster, language, code):
    command = [*INTERPRETERS[language], code.replace("http://127.0.0.1:8080", cluster.api)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()
    assert '"error"' not in result.stdout
