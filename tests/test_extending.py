"""A new method, option, task or check needs no more than docs/development.md says."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import eclad_rapids
from eclad_rapids.options.choices import TASKS
from tests.helpers import MODEL_FILE, STUDY, write_study
from tests.releases import FIXTURES
from tests.scenes import write_scenes

ROOT = Path(__file__).parents[1]
REGISTRY = 'MethodName = Literal["eclad", "evidence", "ace", "conceptshap"'
DECLARATION = """\
    cutoff: Annotated[
        float, Option("The activation above which a channel is on.", low=-1, before=0.0)
    ] = 0.0
"""
SCRIPT = """
import json, sys
import eclad_rapids as eclad
from tests.helpers import eclad_cli, eclad_json

model, data = sys.argv[1:]
flags = ["--model", model, "--size", 32, "--n-concepts", 3, "--layers", 1, "--out", "run.zarr"]
eclad_json("extract", data, *flags, "--method", "channels", "--cutoff", 0.1)
found = {
    "settings": eclad.open_run("run.zarr").settings,
    "info": eclad_json("info", "run.zarr", "--verify"),
    "explained": eclad_json("explain", "run.zarr", data, "--model", model, "--out", "explained"),
    "study": eclad_json("study", "grid.toml"),
    "changed": eclad_cli("extract", data, *flags, "--method", "channels").stderr,
    "unused": eclad_cli("extract", data, *flags, "--cutoff", 0.1).stderr,
    "too low": eclad_cli("extract", data, *flags, "--cutoff", -2).stderr,
    "help": eclad_cli("extract", "--help").stdout,
    "docstring": eclad.extract.__doc__,
    "released": len(eclad.open_run("released/ace.zarr").concepts),
}
print(json.dumps(found))
"""
CHECK_SCRIPT = """
import json, sys
import eclad_rapids as eclad
from tests.scenes import OPTIONS, Reader

found = {}
for what in ("cast", "red"):
    audit = eclad.check(Reader(what), sys.argv[1], out=f"{what}.zarr", **OPTIONS)
    found[what] = [check["outcome"] for check in audit.checks if check["kind"] == "blue"]
audit = eclad.read_audit(eclad.review("cast.zarr", expected="blue", reviewer="QA"))
found["cause"] = [cause for cause in audit.causes if cause["id"] == "blue"]
found["pictures"] = eclad.write_report(audit.run).read_text().count("another class&#39;s blue")
print(json.dumps(found))
"""


TASK_SCRIPT = """
import json, sys
import eclad_rapids as eclad
from tests.helpers import Wrapped
from tests.scenes import OPTIONS, Reader

model = Wrapped(lambda net, inputs: -net(inputs), Reader("cast"))
options = OPTIONS | {"layers": None}
found = {}
for task in ("classification", "distance"):
    audit = eclad.check(model, sys.argv[1], out=f"{task}.zarr", task=task, **options)
    run = eclad.open_run(audit.run.path)
    found[task] = [run.task, run.accuracy, audit.outcome, audit.causes[0]["id"]]
explained = run.explain(model, sys.argv[1])
found["explained"] = all(each.name.startswith(each.predicted) for each in explained)
found["page"] = "lead in closeness" in eclad.write_report(run).read_text()
print(json.dumps(found))
"""


def copy_package(folder):
    (folder / "tests").symlink_to(ROOT / "tests")
    return shutil.copytree(Path(eclad_rapids.__file__).parent, folder / "eclad_rapids")


def run_script(folder, script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, cwd=folder))


def insert_after(path, anchor, addition):
    text = path.read_text()
    assert text.count(anchor) == 1
    path.write_text(text.replace(anchor, anchor + addition))


def example(name):
    return (ROOT / "examples" / "extending" / name).read_text()


def test_the_manual_shows_the_edits_that_are_tested():
    text = (ROOT / "docs" / "development.md").read_text()
    assert f'{REGISTRY}, "channels"]' in text
    assert DECLARATION in text


@pytest.mark.slow
def test_a_folder_and_two_declarations_reach_every_command(tmp_path, patches):
    package = copy_package(tmp_path)
    shutil.copytree(ROOT / "tests" / "toy_method", package / "methods" / "channels")
    insert_after(package / "options" / "choices.py", REGISTRY, ', "channels"')
    insert_after(package / "options" / "extraction.py", '= "eclad"\n', DECLARATION)

    shutil.unpack_archive(FIXTURES / "release-1.tar.xz", tmp_path / "released", filter="data")
    grid = STUDY.partition("[[variants]]")[0].replace("[0, 1]", '[0]\nmethods = ["channels"]')
    write_study(tmp_path, grid + "[channels]\ncutoff = 0.1\nn_concepts = 3\nlayers = ['1']\n")
    found = run_script(tmp_path, SCRIPT, MODEL_FILE, patches)

    assert (found["settings"]["method"], found["settings"]["cutoff"]) == ("channels", 0.1)
    assert len(found["info"]["concepts"]) == 3
    assert "found by Channels" in (tmp_path / "run.html").read_text()
    assert len(found["explained"]["images"]) == 12
    assert [(cell["concepts"], cell["error"]) for cell in found["study"]["cells"]] == [(3, None)]
    assert "--cutoff was 0.1, now 0.0" in found["changed"]
    assert "--cutoff has no effect on --method eclad" in found["unused"]
    assert "--cutoff must be at least -1" in found["too low"]
    assert "conceptshap|channels" in found["help"] and "--cutoff" in found["help"]
    assert "cutoff : float, default=0.0" in found["docstring"]
    assert found["released"] > 0


@pytest.mark.slow
def test_one_file_and_one_line_add_a_check(tmp_path):
    package = copy_package(tmp_path)
    (package / "checks" / "blue.py").write_text(example("blue.py"))
    insert_after(package / "checks" / "registry.py", '    "pattern",\n', '    "blue",\n')

    data = write_scenes(tmp_path, "cast", per_class=12)
    found = run_script(tmp_path, CHECK_SCRIPT, data)
    assert (found["cast"], found["red"]) == (["shortcut"], ["none-found"])
    assert [(cause["outcome"], cause["flips"] > 0.5) for cause in found["cause"]] == [
        ("note", True)
    ]
    assert found["pictures"] > 0


@pytest.mark.slow
def test_one_file_and_one_name_add_a_task(tmp_path):
    package = copy_package(tmp_path)
    (package / "tasks" / "distance.py").write_text(example("distance.py"))
    insert_after(package / "options" / "choices.py", '"detection", ', '"distance", ')

    data = write_scenes(tmp_path, "cast", per_class=12)
    found = run_script(tmp_path, TASK_SCRIPT, data)
    assert found["distance"] == ["distance", 1, "shortcut", "colour"]
    assert found["classification"][:2] == ["classification", 0]  # It takes the furthest class.
    assert found["explained"] and found["page"]


def test_no_code_but_the_inference_compares_a_tasks_name():
    comparison = re.compile(rf"""([=!]= |in \()["']({"|".join(TASKS)})["']""")
    package = Path(eclad_rapids.__file__).parent
    files = (path for kind in ("py", "html", "js") for path in package.rglob(f"*.{kind}"))
    found = {path.name for path in files if comparison.search(path.read_text())}
    assert found == {"task_choice.py", "logit_search.py", "behaviour.py"}
