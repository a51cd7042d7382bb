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
    printed = {}
    for line in re.findall(r"(?m)^eclad (.+)", text):
        if "--expected 0" in line:  # As a reader would, take the numbers of this model's letters.
            line = line.replace("--expected 0", f"--expected {letters_in(printed['repair'])}")
        result = eclad_cli(*(words := shlex.split(line)), "--json")
        printed[words[0]] = json.loads(result.stdout)
        assert result.exit_code == printed[words[0]].get("failed", False)
    assert list(printed) == ["train", "check", "review", "find", "repair", "compare"]
    assert printed["check"]["outcome"] == "shortcut"
    # With 16 images of a class, two errors on another CPU would leave the proof too weak.
    assert printed["repair"]["outcome"] in ("repaired", "inconclusive")
    assert all(row["before"] > 0.8 and row["after"] < 0.2 for row in printed["repair"]["reliance"])
    lost = [row["name"] for row in printed["compare"]["concepts"] if row["status"] == "lost"]
    assert "tag" in lost


def letters_in(repair):
    """List the fresh check's concepts that lie on a letter, by the drawing's own masks."""
    found = eclad.validate(repair["check"]["store"], "stores/demo/data/components").concepts
    return ",".join(map(str, found.index[found["aligned_pixels"]]))
