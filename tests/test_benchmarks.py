"""The benchmark command runs and its figures fit together. No test holds it to a time."""

import json
import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import eclad_rapids as eclad
from benchmarks import __main__ as command
from benchmarks import cues, natural, page, quality, references, repairs, suites, verdicts, workload
from benchmarks.mask_scores import Truth
from benchmarks.measuring import timed_extract, two_settings
from benchmarks.p_clarc import projected
from benchmarks.planted import Trial
from benchmarks.tasks import TaskWorkload
from eclad_rapids.sources import device_decoding
from tests.scenes import write_scenes
from tests.shapes import write_shapes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc"),
]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    log = logging.getLogger("eclad_rapids")
    monkeypatch.setattr(log, "filters", [*log.filters])  # The benchmark adds one.
    monkeypatch.setattr(suites, "isolated", lambda function, *args: function(*args))
    monkeypatch.setitem(suites._ROUNDS, "cpu", 1)
    monkeypatch.setitem(references._BATCH_SIZES, "cpu", (1,))
    monkeypatch.setattr(workload, "_DISTINCT_PER_CLASS", 4)


def test_the_command_gives_a_table_and_json(tmp_path, monkeypatch, capsys):
    arguments = f"speed profile --images 8 --size 64 --n-concepts 3 --json {tmp_path}/out.json"
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    command.main()
    results, table = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    speed, profile = results["speed"], results["profile"]
    for run, floor in product((speed, speed["with_50_concepts"]), ("floor", "sustained_floor")):
        ratio = 1000 * run["seconds"] / 8 / speed[f"{floor}_ms_per_image"]
        assert run[f"times_the_{floor}"] == pytest.approx(ratio)
        assert f"{ratio:.2f}" in table
    assert (speed["precision"], speed["fallbacks"]) == ("fp32", 0)
    stages = [time for name, time in speed.items() if name.startswith("seconds_in_")]
    assert "seconds_in_twins" in speed
    assert len(stages) == 7 and sum(stages) < speed["seconds"]
    assert len(profile["percent_in_steps"]) == 6 and min(profile["percent_in_steps"].values()) > 0
    assert profile["percent_in_operators"]["convolutions"] > 0


def test_the_evidence_suite_counts_the_classes_that_have_concepts(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "_MANY_CLASSES", 6)
    results = suites.evidence(workload.Workload(tmp_path, "cpu", images=24, size=64), {})
    many = results["6 classes"]
    assert (many["accuracy"], many["classes_with_concepts"]) == (1, 6)
    assert many["times_the_floor"] == pytest.approx(
        many["ms_per_image"] / many["floor_ms_per_image"]
    )


def test_the_quality_benchmark_scores_every_method(tmp_path, monkeypatch, capsys):
    data = write_shapes(tmp_path, {"flawed": ("red",), "sound": ()}, per_class=16)
    train = quality.eclad.train
    monkeypatch.setattr(quality.eclad, "train", lambda *a, **k: train(*a, **k, from_scratch=True))
    monkeypatch.setattr(quality, "_SYNTHETIC_PER_CLASS", 8)
    arguments = f"quality {data} AB --size 48 --epochs 12 --seeds 1 --out {tmp_path}/out"
    monkeypatch.setattr(sys, "argv", arguments.split())
    quality.main()
    shapes, letters = (pd.read_csv(tmp_path / "out" / n / "report.csv") for n in ("images", "AB"))
    assert shapes["method"].tolist() == ["evidence", "eclad", "focus", "LayerCAM"]
    assert shapes["IoU"].between(0, 1).all() and shapes["IoU"].max() > 0.3
    assert {"least near", "parts", "IC, px"} <= set(letters)
    assert "medians of 1 models" in capsys.readouterr().out


def test_the_check_suite_sets_each_further_image_against_the_floor(tmp_path):
    results = suites.check(workload.Workload(tmp_path, "cpu", images=6, size=48), {})
    small, large = results["6 images"], results["30 images"]
    each = 1000 * (large["seconds"] - small["seconds"]) / 24
    assert results["further_image_over_the_floor"] == pytest.approx(
        each / results["floor_ms_per_image"]
    )
    assert large["pairs"] > small["pairs"]


@pytest.mark.parametrize("half", cues.HALVES)
def test_a_cue_is_the_only_difference_between_two_versions(tmp_path, half):
    source = write_shapes(tmp_path, {"any": ("red",)}, per_class=3)
    for kind, cue in cues.HALVES[half].items():
        trial = Trial(source, kind, cue, 0.7, "stain", "flawed", 48, tmp_path)
        plain, cued = trial.versions("check", "flawed", 0)
        assert (plain != cued).any()
        if "concept" in cue.causes:
            assert (plain == cued).mean() > 0.7


def test_the_verdict_benchmark_tells_a_reliant_model_from_a_control(tmp_path, monkeypatch):
    source, train = write_shapes(tmp_path, {"any": ()}, per_class=9), quality.eclad.train
    small = {"from_scratch": True}
    monkeypatch.setattr(
        quality.eclad, "train", lambda _, *a, **k: train("resnet10t", *a, **k, **small)
    )
    cue = cues.HALVES["settings"]["tint"]
    trials = (
        Trial(source, "tint", cue, 1, "stain", cued, 48, tmp_path) for cued in ("sound", None)
    )
    results = pd.DataFrame(map(verdicts.judge, trials))
    assert (results["reliance"] >= 0.5).tolist() == results["is_right"].tolist() == [True, False]
    assert "right cause: 1 of 1" in verdicts.summary(results)
    assert "Misses" in verdicts.summary(results.assign(is_right=False))


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on the PATH")
def test_the_page_benchmark_times_a_page_with_its_pictures(tmp_path):
    found = page.measure(run := page.colour_run(tmp_path, 30, 10))
    assert found["MB"] == run.path.with_suffix(".html").stat().st_size / 1e6
    assert found["seconds to open"] > 0 and run.accuracy > 0.8


def test_mask_scores_worked_out_by_hand():
    masks = np.array([[[1, 1, 0, 0]], [[1, 0, 0, 0]], [[0, 0, 0, 0]], [[0, 0, 0, 0]]], bool)
    found = np.array([[[0, 1, 1, 0]], [[0, 0, 0, 1]], [[1, 0, 0, 0]], [[0, 0, 0, 0]]], bool)
    scores = Truth(masks, pd.Series(["bad", "bad", "good", "good"])).scores(found)
    expected = {"IoU": 1 / 6, "touched bad": 0.5, "area marked": 3 / 8, "sound marked": 0.5}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_two_settings_agree_only_when_the_results_do(tmp_path):
    load = workload.Workload(tmp_path, "cpu", images=8, size=64, concepts=3)
    same = two_settings(load, {}, "descriptors", "store", "recompute")
    assert same["percent_of_labels_equal"] == 100 and same["largest_change_in_ri"] < 1e-4
    different = two_settings(load, {}, "upsample", "bilinear", "nearest")
    assert different["percent_of_labels_equal"] < 99


def test_a_decoder_that_steps_aside_is_not_timed_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(device_decoding, "_MAX_DIFFERENCE", -1)
    caplog.set_level(logging.WARNING, "eclad_rapids")
    load = workload.Workload(tmp_path, "cpu", images=8, size=64, concepts=3)
    two_settings(load, {}, "jpeg_decoder", "host", "device")
    assert caplog.messages and all("Using Pillow" in message for message in caplog.messages)


def test_the_floor_stops_at_the_first_tap_and_skips_the_weights(tmp_path):
    loads = (workload.Workload(tmp_path, "cpu", images=1, classes=n) for n in (1, 2))
    one, two = map(references.network_flop, loads)
    backward, forward = two - one, 2 * one - two
    assert forward == pytest.approx(2 * 1.814e9, rel=0.01)  # ResNet-18's multiply-adds
    assert backward == pytest.approx(2 * 1.233e9, rel=0.01)  # those of its last three stages


@pytest.mark.slow
def test_the_repair_benchmark_scores_every_way(tmp_path, monkeypatch, capsys):
    for seed, part in enumerate(("train", "test")):
        write_scenes(tmp_path, None, 12, seed=seed).rename(tmp_path / part)
    monkeypatch.setattr(eclad, "train", partial(eclad.train, from_scratch=True, epochs=60))
    monkeypatch.setattr("eclad_rapids.repairs.fine_tuning._MIN_STEPS", 1)
    monkeypatch.setattr(repairs, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    flags = ["--kinds", "sticker", "--seeds", "0", "--size", "48", "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["repairs", "planted", str(tmp_path), *flags])
    repairs.main()
    (row,) = pd.read_csv(tmp_path / "out" / "planted.csv").to_dict("records")
    assert all(0 <= row[way] <= 1 for way in repairs._WAYS) and row["cost"] > 0
    assert "The worst group's median accuracy" in capsys.readouterr().out


def test_the_repair_benchmark_counts_wrong_outcomes():
    rows = [(0.9, "repaired"), (0.7, "repaired"), (0.85, "weakened"), (0.5, "weakened")]
    same = {"kind": "tag", "before": 0, "rival": 0.5, "no lean": 0.9, "method": "projection"}
    table = pd.DataFrame(rows, columns=["repair", "outcome"]).assign(**same, safer="b", cost=1)
    assert "groups for 2 of 4\nCalled repaired, but far behind: 1" in repairs.summary(table)


def test_p_clarc_removes_the_cue_and_nothing_else():
    plain = torch.rand(4, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    cued = plain + torch.tensor([5.0, 0, 0])[:, None, None]
    corrected = projected(torch.nn.Sequential(torch.nn.Identity()), "0", cued, plain)
    torch.testing.assert_close(corrected(cued), corrected(plain))
    torch.testing.assert_close(corrected(cued)[:, 1:], plain[:, 1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["multilabel", "regression", "segmentation", "detection", "embedding"]
)
def test_a_tasks_workload_needs_the_backward_passes_that_its_floor_has(tmp_path, task):
    load = TaskWorkload(tmp_path, "cpu", 16, task=task, method="evidence")
    load.prepare()
    _, run = timed_extract(load, load.options)
    slots = run.read("evidence_class").reshape(16, -1)
    assert (run.task, (slots >= 0).sum(axis=1).max()) == (task, load.backward_passes)


def test_the_natural_benchmark_counts_only_a_right_name():
    rows = [
        ("dog", False, 0.9, "shortcut", True),
        ("ink", False, 0.9, "shortcut", False),
        ("weak", False, 0.1, "doubt", False),
        ("control", True, 0.0, "shortcut", False),
    ]
    results = pd.DataFrame(rows, columns=["model", "is_control", "reliance", "outcome", "is_right"])
    text = natural.summary(results.assign(accuracy=1, name="", shortcuts=1, failed=True))
    listed = text.partition("Misses and false alarms:")[2].split()
    assert "right name first: 1 of 2" in text and {"ink", "control"} == {*listed} & {
        *results["model"]
    }
