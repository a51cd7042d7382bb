"""The Python interface: its documentation, its types, and what it says about its arguments."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys
import typing

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import eclad_rapids as eclad
from eclad_rapids.options.choices import METHODS, DatasetName
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.synthetic.scenes import SCENES
from tests import releases
from tests.helpers import (
    STUDY,
    eclad_cli,
    eclad_json,
    red_detector,
    write_study,
)

PUBLIC = {name: getattr(eclad, name) for name in eclad.__all__ if name != "__version__"}
MEMBERS = {
    f"{name}.{title}": member
    for name, owner in PUBLIC.items()
    if inspect.isclass(owner) and not issubclass(owner, Exception)
    for title, member in inspect.getmembers(owner)
    if not title.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
}
CALLABLES = {
    name: value
    for name, value in (PUBLIC | MEMBERS).items()
    if callable(value) and not name.endswith("Error")
}
WITH_EXAMPLES = {
    name: value for name, value in (PUBLIC | MEMBERS).items() if ">>>" in (value.__doc__ or "")
}


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(releases.FIXTURES / "release-2.tar.xz", tmp_path, filter="data")
    return tmp_path


def test_everything_public_has_a_docstring_and_each_name_an_example():
    assert [name for name, value in MEMBERS.items() if not value.__doc__] == []
    assert set(PUBLIC) <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", CALLABLES)
def test_each_argument_is_described_and_has_a_real_type(name):
    value = CALLABLES[name]
    entries = re.findall(r"(?m)^([\w, ]+) : .+\n    \S", inspect.getdoc(value))
    described = {word for entry in entries for word in entry.split(", ")}
    arguments = {a for a in inspect.signature(value).parameters if a != "self" and a[0] != "_"}
    assert described == arguments
    hints = typing.get_type_hints(value.__init__ if inspect.isclass(value) else value)
    assert arguments | {"return"} <= set(hints)
    assert [
        hint for hint in hints.values() if typing.Any in (hint, *typing.get_args(hint)[:1])
    ] == []


def run_examples(name, docstring, names):
    example = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example, clear_globs=False)
    assert attempted and not failed
    return example.globs


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs_after_the_packages_own(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    docstring, names = WITH_EXAMPLES[name].__doc__, {"eclad": eclad}
    if re.search(r"(>>>|\.\.\.) .*\b(run|data|model)\b", docstring):
        names = run_examples("eclad_rapids", eclad.__doc__, {})
    run_examples(name, docstring, names)


def test_choices_are_literals_that_name_what_exists():
    hints = typing.get_type_hints(eclad.extract)
    assert typing.get_args(hints["method"]) == METHODS
    assert [traits_of(method).title for method in METHODS] == [
        "ECLAD",
        "the evidence method",
        "ACE",
        "ConceptSHAP",
    ]
    assert typing.get_args(DatasetName) == tuple(SCENES)


def test_a_wrong_call_names_the_function():
    with pytest.raises(
        TypeError, match=r"extract\(\) got an unexpected keyword argument 'n_concept'"
    ):
        eclad.extract(None, "data", n_concept=3)
    with pytest.raises(TypeError, match=r"extract\(\) too many positional"):
        eclad.extract(None, "data", "out.zarr")


@pytest.mark.slow
def test_results_are_opened_and_shown_without_torch(released):
    code = """
import sys, eclad_rapids as eclad
from eclad_rapids.cli import app
for store in sys.argv[1:]:
    eclad.open_result(store)
    for command in ("info", "report"):
        assert not app([command, store], standalone_mode=False)
eclad.open_run(sys.argv[1]).masks().compute(), eclad.read_audit(sys.argv[1]).verdict
print("torch" in sys.modules)
"""
    stores = [released / f"{kind}.zarr" for kind in releases.KINDS]
    assert subprocess.check_output([sys.executable, "-c", code, *stores]).split()[-1] == b"False"
    assert len(list(released.glob("*.html"))) == len(stores)


def test_one_function_opens_every_kind_of_store(released):
    opened = [type(eclad.open_result(released / f"{kind}.zarr")) for kind in releases.KINDS]
    assert opened == [eclad.Run] * len(releases.RUNS) + [eclad.Consistency, eclad.Fairness]
    with pytest.raises(eclad.StoreError, match="is not a run"):
        eclad.open_result(released / "images")


@pytest.mark.slow
def test_it_opens_a_study_too(tmp_path, caplog):
    text = STUDY.replace("[0, 1]", "[0]").replace('"five"', '"007"').replace("= 5", "= 0")
    result = eclad.run_study(
        write_study(tmp_path, text), out=tmp_path / "out", data_root=tmp_path, device="cpu"
    )
    assert "--data-root has no effect" in caplog.text
    opened = eclad.open_result(tmp_path / "out")
    assert opened.cells["variant"].tolist() == ["=three", "007"]
    assert opened.cells["error"].notna().tolist() == [False, True]
    pd.testing.assert_frame_equal(*(r.cells.astype(object).fillna(-1) for r in (opened, result)))
    assert eclad_json("info", tmp_path / "out", "--verify")["failed"] == 1
    written = result.csv.read_text()
    result.csv.write_text(written.replace("\n", "\n,,,\n", 1))
    pd.testing.assert_frame_equal(eclad.open_result(tmp_path / "out").cells, opened.cells)
    result.csv.write_text(written + "Total,,1\n")
    with pytest.raises(eclad.StoreError, match="a row lacks its model"):
        eclad.open_result(tmp_path / "out")
    result.csv.write_text("edited")
    with pytest.raises(eclad.StoreError, match=r"not as the study wrote it .*no column 'dataset'"):
        eclad.open_result(tmp_path / "out")
    result.csv.unlink()
    with pytest.raises(eclad.StoreError, match="unfinished"):
        eclad.open_result(tmp_path / "out")


def test_python_has_the_verdict_of_the_command(released):
    flags = ["--model", f"{releases.__file__}:red_detector", "--data", released / "images"]
    store = released / "eclad.zarr"
    document = eclad_json("audit", store, "--masks", released / "masks", "--seeds", 0, *flags)
    audit = eclad.read_audit(store)
    assert audit.verdict == document["verdict"]
    assert audit.outcome == document["outcome"] == "doubt"
    assert audit.findings == [check["text"] for check in document["checks"]]
    assert len(audit.findings) > 2


def test_python_fails_beyond_a_limit_as_the_command_does(released):
    options = {"out": released / "fairness.zarr", "size": 32, "layers": ["2"], "label": 1}
    inputs = (red_detector(), released / "images" / "list.csv", released / "concepts")
    assert eclad.fairness(*inputs, **options, fail_beyond=0.2, device="cpu").failed
    assert not eclad.fairness(*inputs, **options, device="cpu").failed
    assert eclad.Fairness(options["out"], fail_beyond=0.2).failed
    with pytest.raises(eclad.InputError, match="--fail-beyond"):
        eclad.fairness(*inputs, **options, fail_beyond=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "needless"),
    [
        ("extract images --clusterer minibatch", "--max-passes 2"),
        ("extract images --method ace --n-concepts 5", "--cache-size 1"),
        ("extract images", "--intensity-range 0,255"),
        ("explain conceptshap.zarr images/red --out explained", "--novel-beyond 2"),
        ("explain eclad.zarr images/red/000.png --out explained", "--pattern *.png"),
        ("audit focus.zarr --data images --seeds 0", "--mask-type binary"),
        ("consistency images --steps 2 --max-per-class 1", "--class-map red=1"),
        ("fairness images --concepts concepts --layers 2", "--steps 9"),
        ("train images --recipe paper --epochs 1 --out a.safetensors", "--turns"),
        ("train images --epochs 1 --out a.safetensors", "--from-scratch"),
    ],
)
def test_an_option_that_has_no_effect_says_so(released, monkeypatch, command, needless):
    monkeypatch.chdir(released)
    name = command.split()[0]
    words = [*command.split(), "--model", f"{releases.__file__}:red_detector"]
    if name != "audit":
        words.append("--overwrite")
    if name not in ("audit", "explain"):
        words += ["--size", 32]
    without, given = eclad_cli(*words), eclad_cli(*words, *needless.split())
    assert (without.exit_code, given.exit_code) == (0, 0), given.stderr
    assert "has no effect" not in without.stderr
    assert f"{needless.split()[0]} has no effect" in given.stderr


def test_resizing_has_no_effect_on_a_datasets_tensors(extract, caplog):
    images = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(images, torch.arange(4) % 2)
    extract(data=data)
    assert "has no effect" not in caplog.text
    extract(data=data, size=64, crop=0.9)
    assert "--size has no effect" in caplog.text and "--crop has no effect" in caplog.text


def test_an_intensity_range_is_welcome_for_deep_images(extract, tmp_path, caplog):
    for index, levels in enumerate(np.random.default_rng(0).integers(4096, size=(4, 32, 32))):
        (tmp_path / "deep" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(levels.astype(np.uint16)).save(
            tmp_path / "deep" / "ab"[index % 2] / f"{index}.png"
        )
    assert len(extract(data=tmp_path / "deep", intensity_range=(0, 4095)).images) == 4
    assert "has no effect" not in caplog.text
