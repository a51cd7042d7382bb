"""What gets sent to others names no folder, no account and no training image."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from safetensors import safe_open

import eclad_rapids as eclad
from eclad_rapids._formatting import without_folders, without_home
from eclad_rapids.models.training_record import record_path
from eclad_rapids.models.weights import WeightsFile, write_checkpoint
from tests.helpers import MODEL_FILE, page_data, write_concepts, write_patches

HERE = {"device": "cpu", "workers": 0}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "Jane Doe"))
    monkeypatch.setenv("LOGNAME", "Jane Doe")
    return tmp_path / "Jane Doe"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Put /home/Jane Doe/parts/a.png back, or '/x/y.csv'.", "Put a.png back, or 'y.csv'."),
        ("See '/home/o'brien/w.pt'.", "See 'w.pt'."),
        (r"C:\Users\jane\net.py:build", "net.py:build"),
        (
            "timm/resnet18 and/or 1 / 2, in crack/1.png",
            "timm/resnet18 and/or 1 / 2, in crack/1.png",
        ),
    ],
)
def test_only_absolute_paths_are_cut(text, shown):
    assert without_folders(text) == shown


def test_the_account_is_cut_whatever_it_is_called(monkeypatch):
    monkeypatch.setenv("HOME", "/users/Doe, Jane")
    assert without_folders("See /users/Doe, Jane/parts/a.png.") == "See a.png."
    assert without_home("scratch/Doe, Jane/a.png", Path("/")) == "scratch/~/a.png"


@pytest.mark.slow
def test_no_page_names_a_folder_or_the_account(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "Jane Doe")
    root = tmp_path / "Jane Doe"
    data = write_patches(root / "train")
    shutil.copy(MODEL_FILE.partition(":")[0], root / "net.py")
    model, weights = f"{root}/net.py:tiny_net", root / "a" / "w.safetensors"
    eclad.train(model, data, out=weights, size=32, epochs=1, device="cpu")
    shutil.copytree(root / "a", root / "b")
    run = eclad.check(model, data, weights=weights, out=root / "run.zarr", **HERE).run
    eclad.review(run, expected="frame")
    options = {"weights": [weights, root / "b" / weights.name], "steps": 2, "max_per_class": 1}
    concepts = write_concepts(root / "concepts", count=10)
    results = [
        eclad.repair(run, remove="frame", model=model, steps=1, out=root / "new.pt", **HERE),
        eclad.consistency(model, data, out=root / "c.zarr", **options, **HERE),
        eclad.fairness(model, data, concepts, weights=weights, out=root / "f.zarr", **HERE),
    ]
    pages = [eclad.write_report(each) for each in (run, *results)]
    pages.append(
        eclad.compare(run, results[0].check.run, out=root / "vs").folder / "comparison.html"
    )
    (data / "red" / "000.png").unlink()
    pages.append(eclad.write_report(run, root / "lacking.html"))
    shutil.rmtree(data)
    pages.append(eclad.write_report(run, root / "moved.html"))
    for file in (*pages, root / "vs/comparison.json", weights, results[0].weights):
        assert not re.search(f"Jane Doe|{tmp_path.name}".encode(), file.read_bytes()), file.name


def test_names_that_lead_through_the_home_are_shortened_and_still_take_notes(home, extract):
    files = [
        *write_patches(home / "a", 2).glob("*/*"),
        *write_patches(home.parent / "b", 2).glob("*/*"),
    ]
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    table.to_csv(home / "list.csv", index=False)
    run = extract(data=home / "list.csv")
    page = eclad.write_report(run)
    assert "Jane" not in page.read_text()
    data = page_data(page)
    name = next(case["name"] for case in data["cases"] if case["name"].startswith("~/"))
    entry = {"id": "1", "by": "QA", "time": "2030-01-01", "about": "image", "subject": name}
    document = data["review"] | {"entries": [entry | {"field": "note", "value": "Odd"}]}
    (home / "r.json").write_text(json.dumps(document))
    assert eclad.review(run, from_=home / "r.json").review.at[0, "subject"].startswith("Jane Doe/")


def test_the_training_images_are_recorded_beside_the_weights(tmp_path, patches, caplog):
    weights, options = tmp_path / "w.safetensors", {"size": 32, "epochs": 1, "device": "cpu"}
    eclad.train(MODEL_FILE, patches, out=weights, **options)
    digests = WeightsFile.read(weights).record.trained_on
    shipped = shutil.copy(weights, tmp_path / "shipped.safetensors")
    assert len(digests) == 10 and WeightsFile.read(shipped).record.trained_on is None
    assert not any(str(digest).encode() in weights.read_bytes() for digest in digests)

    # An earlier release put the record into the file. A repair takes it out.
    file = WeightsFile.read(weights)
    card = json.loads(file.metadata["eclad_rapids"]) | {"trained_on": digests}
    write_checkpoint(shipped, file.checkpoint, {"eclad_rapids": json.dumps(card)})
    assert WeightsFile.read(shipped).record.trained_on == digests
    run = eclad.extract(MODEL_FILE, patches, weights=shipped, out=tmp_path / "r.zarr", **HERE)
    new = eclad.repair(
        run, remove="frame", model=MODEL_FILE, steps=1, out=tmp_path / "n.safetensors", **HERE
    ).weights
    with safe_open(new, "pt") as opened:
        assert "trained_on" not in json.dumps(opened.metadata())
    assert WeightsFile.read(new).record.trained_on == digests

    shutil.copy(record_path(weights), record_path(new))
    assert WeightsFile.read(new).record.trained_on is None and "other weights" in caplog.text
