"""The tutorial's commands, from the demo to the comparison, and its Python."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import eclad_cli

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_a_shortcut_is_found_reviewed_repaired_and_gone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, printed, codes = TUTORIAL.read_text(), {}, []
    for line in re.findall(r"(?m)^eclad (.+)", text):
        result = eclad_cli(*(words := shlex.split(line)), "--json")
        printed[words[0]] = json.loads(result.stdout)
        codes.append((words[0], result.exit_code))
    assert [each for each in codes if each[1]] == []
    assert " ".join(printed) == "demo synth explain check review find repair compare"
    assert len(list(Path("stores/explained/overlays").rglob("*.png"))) == 60
    assert printed["check"]["verdict"].endswith("shortcut: a blue tag in the top left corner.")
    assert [cause["outcome"] for cause in printed["check"]["causes"]].count("shortcut") == 1
    assert printed["repair"]["outcome"] == "repaired"
    assert Path("stores/demo/fixed.safetensors").is_file()
    assert all(row["before"] > 0.8 and row["after"] < 0.2 for row in printed["repair"]["reliance"])
    assert printed["compare"]["safer"] == "b"
    lost = [row["name"] for row in printed["compare"]["concepts"] if row["status"] == "lost"]
    assert "tag" in lost
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert "which QA marked as unexpected" in capsys.readouterr().out
