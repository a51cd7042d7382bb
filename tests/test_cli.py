"""The commands, as a script sees them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eclad_rapids as eclad
from tests.helpers import MODEL_FILE, eclad_cli, eclad_json, snapshot, tiny_net, write_patches

ROOT = Path(__file__).parents[1]
SMALL = ("--model", MODEL_FILE, "--size", 32, "--n-concepts", 4)


def test_extract_info_and_report(patches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = eclad_cli("extract", patches, *SMALL)
    assert result.exit_code == 0
    assert re.search(r"^\d{4}-\d\d-\d\d [\d:]{8} Scoring the concepts: 1/1", result.stderr, re.M)
    assert Path("stores/patches.html").is_file()
    document = eclad_json("info", "stores/patches.zarr", "--verify")
    expected = eclad.open_run("stores/patches.zarr").concepts
    assert [row["concept"] for row in document["concepts"]] == expected.index.tolist()
    assert [row["importance"] for row in document["concepts"]] == expected["importance"].tolist()
    assert Path(
        eclad_json("report", "stores/patches.zarr", "--out", "a/r.html")["report"]
    ).is_file()


def test_every_option_reaches_the_run(patches, tmp_path):
    flags = """--size 24x40 --mean 0.4,0.5,0.6 --std 0.3 --layers 1,3.0 --upsample bicubic
        --align-corners --target log-prob --standardize --clusterer minibatch --max-passes 2
        --descriptors recompute --scoring forward --seed 3 --max-per-class 4 --n-concepts 3
        --class-map plain=1,red=0 --intensity-range 0,4095 --no-report --batch-size 2
        --crop 0.9 --interpolation lanczos"""
    out = tmp_path / "run.zarr"
    document = eclad_json("extract", patches, "--model", MODEL_FILE, "--out", out, *flags.split())
    assert (document["class_outputs"], document["report"]) == ([1, 0], None)
    assert eclad.open_run(out).settings == {
        "method": "eclad",
        "size": (24, 40),
        "mean": (0.4, 0.5, 0.6),
        "std": (0.3, 0.3, 0.3),
        "intensity_range": (0, 4095),
        "layers": ["1", "3.0"],
        "upsample": "bicubic",
        "align_corners": True,
        "target": "log-prob",
        "standardize": True,
        "clusterer": "minibatch",
        "max_passes": 2,
        "descriptors": "recompute",
        "scoring": "forward",
        "seed": 3,
        "max_per_class": 4,
        "n_concepts": 3,
        "crop": 0.9,
        "interpolation": "lanczos",
        "transform": None,
        "focus": False,
        "precision": "fp32",
        "jpeg_decoder": "host",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("extract nowhere", "nowhere does not exist. Give a folder"),
        ("extract empty", "empty holds no class folders"),
        ("extract broken", "x.jpg: it is damaged or not in a supported format. Repair"),
        ("extract three", "2 outputs, but the data has 3 classes"),
        ("extract good --model resnet81", "Unknown model 'resnet81'. Did you mean resnet18"),
        ("extract good --model resnet18.a9", "timm has no weights named"),
        ("extract good --model gone.py:build", "There is no file gone.py"),
        ("extract good --layers 0.7", "no layer '0.7'.*`eclad layers`"),
        ("extract good --layers 6", "'6' gives no spatial map"),
        ("extract good --weights three.pt", "of another shape: 6.weight, 6.bias"),
        ("extract good --weights three.pt --model resnet18", "missing: conv1.weight"),
        ("extract good --weights notes.html", "Cannot load notes.html"),
        ("extract good --weights gone.pt", "no weights file gone.pt"),
        ("extract good --out good --overwrite", "is not a run"),
        ("extract good --out notes.zarr", "notes.html exists and is not a report"),
        ("extract good --out notes.html/run.zarr", "Cannot create the folder"),
        ("extract good --n-concepts 0", "--n-concepts must be between 1 and 4,096"),
        ("extract good --upsample cubic", "--upsample must be one of"),
        ("extract good --mean 124,116,104", "divide"),
        ("extract good --size big", "--size takes whole numbers"),
        ("extract good --class-map plain", "--class-map takes NAME=OUTPUT"),
        ("extract good --device cuda", "sees no GPU here. Use --device cpu"),
        ("info good", "good is not a run"),
        ("report gone.zarr", "gone.zarr does not exist"),
        ("synth AB --out good", "already holds something else"),
        ("synth BA --out new", "must be one of AB"),
        ("train good --model resnet18 --out three.pt", "ends in .safetensors"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_patches(Path("good"), 2)
    write_patches(Path("three"), 1, "abc")
    (write_patches(Path("broken"), 1) / "red" / "x.jpg").write_text("no image")
    Path("empty").mkdir()
    Path("notes.html").write_text("mine")
    torch.save(tiny_net(3).state_dict(), "three.pt")
    before = snapshot(tmp_path)
    name, *rest = arguments.split()
    result = eclad_cli(name, *(SMALL if name == "extract" else ()), *rest)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("Error:") == 1
    assert re.search(message, result.stderr.splitlines()[-1])
    assert {p: c for p, c in snapshot(tmp_path).items() if p.suffix != ".lock"} == before


def test_layers_marks_the_defaults():
    layers = eclad_json("layers", "--model", "resnet18", "--size", 64)["layers"]
    chosen = [(layer["name"], layer["height"]) for layer in layers if layer["default"]]
    assert chosen == [(f"layer{i}.1.act2", 32 >> i) for i in (1, 2, 3, 4)]


def test_doctor_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    document = eclad_json("doctor")
    assert document["will_use"]["k-means of the sample"] == "scikit-learn"
    assert torch.__version__.startswith(document["packages"]["torch"])


def test_help_imports_nothing_heavy():
    code = "import sys, eclad_rapids.cli; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"


@pytest.mark.slow
def test_demo_finds_a_letter_and_catches_a_tag(tmp_path):
    document = eclad_json("demo", "--out", tmp_path)
    validated = eclad_json("validate", document["store"])["concepts"]
    on_letter = {each["concept"] for each in validated if each["aligned_pixels"]}
    confirmed = {each["concept"] for each in document["concepts"] if each["outcome"] == "confirmed"}
    assert document["accuracy"] >= 0.98
    # Whether the letter or its halo has the highest importance varies with the processor.
    assert on_letter & confirmed
    assert document["concepts"][0]["area"] < 0.1
    assert Path(document["report"]).is_file()
    assert document["check"]["outcome"] == "shortcut"
    assert document["check"]["checks"][0]["kind"] in ("artefact", "frame")


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))["main"]()
    assert re.search("importance|DST|verdict", capsys.readouterr().out)
