"""The manual's links lead somewhere, and the flags that it names exist."""

import re
from pathlib import Path

import pytest

from tests import releases

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), ROOT / "stores" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_commands(page):
    text, commands = page.read_text(), releases.interface()["commands"]
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.is_file()
        assert not anchor or anchor in anchors(target)
    for command, words in re.findall(r"(?m)(?:^|`)eclad ([a-z]+)([^`#\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", words)) <= set(commands[command])
