"""The worked example's commands, from the demo's folder of tagged images to the comparison."""

import json
import re
import shlex
from pathlib import Path

import pytest

import eclad_rapids as eclad
from eclad_rapids.synthetic.tags import copy_with_tag
from tests.helpers import eclad_cli

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_a_shortcut_is_found_reviewed_repaired_and_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = eclad.synthesize("AB", "stores/demo/data", per_class=80, size=128)
    copy_with_tag(data, "A", Path("stores/demo/tagged"))
    text = TUTORIAL.read_text().partition("## 5. ")[2]
    documents = {}
    for line in re.findall(r"(?m)^eclad (.+)", text):
        result = eclad_cli(*(words := shlex.split(line, comments=True)), "--json")
        assert result.exit_code == 0, result.stdout
        documents[words[0]] = json.loads(result.stdout)
    assert list(documents) == ["train", "check", "review", "find", "repair", "compare"]
    assert documents["check"]["outcome"] == "shortcut"
    assert documents["repair"]["outcome"] == "repaired"
    lost = [row["name"] for row in documents["compare"]["concepts"] if row["status"] == "lost"]
    assert lost == ["tag"]
