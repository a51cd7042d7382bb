"""The manual's CI recipe, run as a CI service would run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import scenes

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "examples" / "ci" / "check-model.sh"
FLAGS = ["--size", scenes.SIDE, "--layers", "seen,fine,coarse", "--mean", 0.5, "--std", 0.25]
FLAGS += ["--device", "cpu", "--workers", 0]


def run_recipe(*arguments, programs=Path(sys.executable).parent):
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    command = [SCRIPT, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "code", "outcome", "message"),
    [("reads_blue", 1, "shortcut", "The gate refused"), ("reads_red", 0, "none-found", "Passed")],
)
def test_only_a_sound_model_passes(tmp_path, model, code, outcome, message):
    data, out = scenes.write_scenes(tmp_path, "tag"), tmp_path / "the results"
    result = run_recipe(out, data, "--model", f"{scenes.__file__}:{model}", *FLAGS)
    assert result.returncode == code, result.stderr
    assert result.stdout.startswith(message)
    document = json.loads((out / "check.json").read_text())
    assert (document["outcome"], document["failed"]) == (outcome, bool(code))
    assert Path(document["report"]).samefile(out / "check.html")


@pytest.mark.slow
def test_bad_input_is_no_verdict(tmp_path):
    model, out = f"{scenes.__file__}:reads_red", tmp_path / "results"
    result = run_recipe(out, tmp_path / "missing", "--model", model, *FLAGS)
    assert (result.returncode, result.stdout) == (2, "Not checked: correct the input.\n")
    assert "missing" in json.loads((out / "check.json").read_text())["error"]
    assert not (out / "check.html").exists()


@pytest.mark.parametrize("codes", [[0], [1], [2], [143], [3, 0], [3, 1], [3, 3]], ids=str)
def test_only_a_breakdown_is_tried_again(tmp_path, codes):
    calls, stand_in = tmp_path / "calls", tmp_path / "eclad"
    stand_in.write_text(
        f"#!/bin/sh\nset -- _ {' '.join(map(str, codes))}\n"
        f"echo >>'{calls}'\nshift $(wc -l <'{calls}')\nexit $1\n"
    )
    stand_in.chmod(0o755)
    assert run_recipe(tmp_path / "results", "data", programs=tmp_path).returncode == codes[-1]
    assert calls.read_text().count("\n") == len(codes)


def test_a_folder_with_old_results_is_refused(tmp_path):
    (tmp_path / "check.json").write_text("old")
    assert run_recipe(tmp_path, "data").returncode == 2
    assert (tmp_path / "check.json").read_text() == "old"
