"""The manual's links, and that it names every command and setting."""

import re
from pathlib import Path

import pytest

from sdcp.cli.main import COMMANDS
from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.layers import setting_places

ROOT = Path(__file__).parents[1]
INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    if page.parent == INDEX.parent and page != INDEX:
        assert f"({page.name})" in INDEX.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\(([^:)#]*)(?:#(.+?))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_command_and_setting_is_described():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`sdcp {name}" not in page] == []
    assert [p for p in setting_places(Config) if not re.search(rf"\b{p[-1]}\b", page)] == []
