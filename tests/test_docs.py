"""The manual is short and complete, its links lead somewhere, and the flags that it names exist."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest

import eclad_rapids as eclad
from eclad_rapids.experiments.limits import Limits
from tests import releases

ROOT = Path(__file__).parents[1]
PAGES = [
    *ROOT.glob("*.md"),
    ROOT / "stores/README.md",
    ROOT / "examples/studies/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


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
    for command, words in re.findall(r"(?m)(?:^|`)eclad ([a-z][a-z-]*)([^`#\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", words)) <= set(commands[command])


def test_the_manual_holds_at_most_15000_words():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= 15_000


def test_the_reference_names_every_command_and_public_name():
    named = set(re.findall(r"`([\w-]+)`", (ROOT / "docs" / "reference.md").read_text()))
    assert {*releases.interface()["commands"], *eclad.__all__} - named == set()


def test_every_limit_of_a_policy_is_listed_with_its_default():
    table = (ROOT / "docs" / "check.md").read_text().partition("### Limits")[2]
    listed = {name: float(value) for name, value in re.findall(r"`(\w+)` ([\d.]+)", table)}
    assert listed == pytest.approx(asdict(Limits()), rel=0.02)


def test_every_picture_is_shown():
    text = "".join(page.read_text() for page in PAGES)
    assert [each.name for each in ROOT.glob("docs/*.png") if f"{each.name})" not in text] == []
