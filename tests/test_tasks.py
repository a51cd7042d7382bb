"""The whole loop for each task, on models whose answers have a known cause."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import xarray
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.methods.eclad import worker
from tests import counted_things as things
from tests.counted_things import COLOURS, OPTIONS, TASKS, Squares, write_squares
from tests.helpers import assert_same_result, eclad_cli, eclad_json, page_data, snapshot
from tests.simulated_gpu import REAL_AND_SIMULATED

UNLABELLED = {
    "classification": things.labels,
    "multilabel": things.labels,
    "regression": things.net_count,
    "embedding": things.features,
}
RED_CLASS = {"regression": "higher net", "segmentation": "output 1", "detection": "output 1"}
METHODS = {"evidence": {"method": "evidence"}, "eclad": {"method": "eclad", "n_concepts": 4}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="module", params=TASKS)
def checked(request, root):
    """Each task's check. Tests must not change it."""
    head, data, options = TASKS[request.param]
    out = root / f"{request.param}.zarr"
    return eclad.check(Squares(head), root / data, out=out, **options, **OPTIONS)


@pytest.fixture
def extract(root, tmp_path):
    def run(task, /, out="run.zarr", head=None, **changed):
        own_head, data, options = TASKS[task]
        options = OPTIONS | options | {"data": root / data, "out": tmp_path / out} | changed
        return eclad.extract(Squares(head or own_head), **options)

    return run


def overlap_with(run, concept, colour):
    """Return the IoU of a concept with the squares of a colour."""
    root = run.attributes["data"]["root"]
    pixels = np.stack([Image.open(f"{root}/{name}") for name in run.images["name"]])
    truth, found = (pixels == COLOURS[colour]).all(axis=3), run.masks()[:, concept].compute()
    return (truth & found).sum() / (truth | found).sum()


def top_concept_for(run, name):
    return run.concepts.index[run.concepts["evidence_for"] == name][0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow_after(2)
def test_the_top_concepts_lie_on_the_causes(extract, task, method):
    run = extract(task, **METHODS[method])
    assert (run.task, run.attributes["format_version"]) == (task, 2)
    assert overlap_with(run, top_concept_for(run, RED_CLASS.get(task, "red")), "red") > 0.7
    first = run.concepts.index[0]
    assert max(overlap_with(run, first, colour) for colour in ("red", "green")) > 0.7
    if task == "regression":
        assert overlap_with(run, top_concept_for(run, "lower net"), "green") > 0.6
        assert method == "evidence" or run.concepts["importance"].round(2).tolist()[:2] == [1, -0.5]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", UNLABELLED)
@pytest.mark.slow_after(2)
def test_without_labels_the_models_answers_are_the_groups(root, tmp_path, task, method):
    options = {"task": task, "out": tmp_path / "run.zarr", **METHODS[method], **OPTIONS}
    run = eclad.extract(Squares(UNLABELLED[task]), root / "images", **options)
    assert not {"class", "correct"} & set(run.images)
    if task == "embedding":
        assert (
            run.concepts["importance"].isna().all() and run.concepts["area"].is_monotonic_decreasing
        )
    else:
        assert overlap_with(run, top_concept_for(run, run.class_names[0]), "red") > 0.7
    if task == "multilabel":
        assert run.performance["images"].tolist() == [24, 24]
    assert page_data(eclad.write_report(run))["cases"][0]["label"] is None
    with pytest.raises(InputError, match=f"--wrong does not apply to .*{task} without labels"):
        run.find(wrong=True)


@pytest.mark.slow
def test_experiments_confirm_the_cause(checked):
    run = checked.run
    concept = top_concept_for(run, RED_CLASS.get(run.task, "red"))
    row = checked.experiments.loc[concept]
    assert overlap_with(run, concept, "red") > 0.7
    assert row["outcome"] == "confirmed" and row["effect"] > 0.4
    assert row["paste_flips"] - row["paste_sham_flips"] >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", *REAL_AND_SIMULATED])
@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_context_is_found_only_in_the_model_that_uses_it(root, tmp_path, task, where):
    head, data, options = TASKS[task]
    options = OPTIONS | options | {"device": where, "overwrite": True, "out": tmp_path / "run.zarr"}
    assert eclad.check(Squares(head), root / data, **options).outcome == "none-found"
    result = eclad.check(Squares(things.needing_blue(head)), root / data, **options)
    (found,) = (check for check in result.checks if check["kind"] == "artefact")
    assert found["outcome"] == "doubt" and "lies outside" in found["text"]
    assert overlap_with(result.run, found["concept"], "blue") > 0.3
    assert "eclad repair" not in result.next_step


@pytest.mark.slow
@pytest.mark.parametrize("task", ["segmentation", "detection"])
@pytest.mark.parametrize(("marked", "outcome"), [(["red", "green"], "note"), (["blue"], "doubt")])
def test_what_is_found_is_compared_with_masks(extract, root, tmp_path, task, marked, outcome):
    (tmp_path / "masks").mkdir()
    for file in (root / "images").iterdir():
        pixels = np.asarray(Image.open(file))
        numbers = sum(n * (pixels == COLOURS[c]).all(axis=2) for n, c in enumerate(marked, 1))
        Image.fromarray(numbers.astype(np.uint8)).save(tmp_path / "masks" / file.name)
    run, model = extract(task, method="evidence"), Squares(TASKS[task][0])
    result = eclad.audit(run, tmp_path / "masks", model=model, seeds=1, margin=1, device="cpu")
    (found,) = (check for check in result.checks if check["kind"] == "overlap")
    assert (found["outcome"], round(found["figures"]["iou"])) == (outcome, outcome == "note")
    assert (result.outcome == "shortcut") == (outcome == "doubt")
    assert (result.concepts["stability"] > 0.9).all()


@pytest.mark.slow
def test_every_command_uses_the_tasks_own_words(checked, root, tmp_path, copy_of, open_page):
    run = copy_of(checked.run.path)
    model = Squares(TASKS[run.task][0])
    red = top_concept_for(run, RED_CLASS.get(run.task, "red"))
    eclad.review(run, name={red: "square"}, unexpected=[red])
    assert "square" in eclad.read_audit(run).verdict
    assert set(run.find(concept="square").index) == set(
        run.find(predicted=RED_CLASS.get(run.task, "red")).index
    )
    files = [f"{run.attributes['data']['root']}/{name}" for name in run.images["name"]]
    explained = run.explain(model, files, device="cpu")
    np.testing.assert_array_equal([each.labels for each in explained], run.read("labels"))
    both = explained[-1].predicted
    assert both == {"multilabel": "red|green", "regression": "net 1.5", "embedding": "red"}.get(
        run.task, "output 1|output 2"
    )

    compared = eclad.compare(run, checked.run, out=tmp_path / "compared", carry_review=False)
    page = open_page(eclad.write_report(run))
    page.locator(".concept .tile").first.click()
    assert page.locator("#viewer path.found").count() == (run.task in ("segmentation", "detection"))
    texts = [page.inner_text("body"), (compared.folder / "comparison.html").read_text()]
    texts += [eclad_cli(command, run.path).stdout for command in ("info", "find")]
    texts += [
        json.dumps(eclad_json("info", run.path)),
        json.dumps(checked.checks),
        run._repr_html_(),
    ]
    assert not any(
        re.search(r"(?i)accura|undefined|\bnan\b", re.sub(r"base64,\S+", "", text))
        for text in texts
    )
    assert xarray.open_zarr(run.path, consolidated=False).sizes["class"] == 2
    with pytest.raises(InputError, match=f"--task {run.task}.* has no accuracy"):
        _ = run.accuracy


def test_the_measures_and_the_errors_are_those_worked_out_by_hand(extract, root):
    def blind_to_green(cells):
        return things.labels(cells) - torch.tensor([0, 8])

    run = extract("multilabel", head=blind_to_green, method="evidence")
    table = run.performance[["images", "given", "recall", "auc"]]
    assert table.to_numpy().tolist() == [[24, 24, 1, 1], [24, 0, 0, 1]]
    assert sorted(run.find(wrong=True).index) == sorted(run.find(class_="green").index)
    assert len(run.find(predicted="red", wrong=True)) == 12
    assert any("never answers green" in warning for warning in run.warnings)

    run = extract("regression", "values.zarr", lambda cells: 2 * things.net_count(cells))
    labels = pd.read_csv(root / "numbers.csv")["net"]
    assert run.performance.at["net", "mae"] == pytest.approx(labels.abs().mean(), abs=0.01)
    assert run.performance.at["net", "r2"] == pytest.approx(
        1 - (labels**2).mean() / labels.var(ddof=0), abs=0.02
    )
    assert run.find(wrong=True)["error[net]"].abs().is_monotonic_decreasing
    assert "under a tenth of the variance in “net”" in run.warnings[0]


@pytest.mark.parametrize("task", ["multilabel", "regression"])
@pytest.mark.slow_after(1)
def test_a_worse_model_compares_as_worse(extract, tmp_path, task):
    head = TASKS[task][0]
    good, bad = (
        extract(task, method="evidence"),
        extract(
            task,
            "bad.zarr",
            lambda cells: head(cells * torch.tensor([0, 1, 1])[:, None, None]),
            method="evidence",
        ),
    )
    result = eclad.compare(good, bad, out=tmp_path / "compared")
    assert (result.outcome, result.errors.at[0, "change"], len(result.images)) == (
        "worse",
        "worse",
        24,
    )
    assert eclad.compare(bad, good, out=tmp_path / "compared").errors.at[0, "change"] == "better"
    assert eclad.compare(good, good, out=tmp_path / "compared").outcome == "same"


@pytest.mark.parametrize("task", ["multilabel", "regression"])
@pytest.mark.slow_after(1)
def test_a_found_table_is_a_manifest_again(extract, tmp_path, task):
    run = extract(task)
    run.find(out=tmp_path / "found.csv")
    options = {"targets": None, "class_map": {"red": 0, "green": 1}} if task == "multilabel" else {}
    again = extract(task, "again.zarr", data=tmp_path / "found.csv", **options)
    pd.testing.assert_frame_equal(again.performance.sort_index(), run.performance.sort_index())


@pytest.mark.slow
def test_what_does_not_apply_is_refused_by_name(extract, root, tmp_path):
    for task, options, message in [
        ("detection", {"method": "ace"}, "--method ace .* does not apply to --task detection"),
        ("regression", {"target": "log-prob"}, "log-prob does not apply to --task regression"),
        ("regression", {"precision": "bf16"}, "bf16 keeps only two or three digits"),
        ("regression", {"class_map": {"net": 0}}, "--class-map has no meaning for --task regr"),
        ("detection", {"task": "multilabel"}, "that of detection, not of multilabel"),
        ("detection", {"min_confidence": 0.99}, "finds nothing in 48 .* lower --min-confidence"),
    ]:
        with pytest.raises(InputError, match=message):
            extract(task, **options)
    assert not (tmp_path / "run.zarr").exists()
    boxes, values = extract("detection"), extract("regression", "values.zarr")
    with pytest.raises(InputError, match="repair does not apply to a run of --task detection"):
        eclad.repair(boxes, remove=0, out=tmp_path / "fixed.safetensors")
    with pytest.raises(InputError, match="two runs of the same task"):
        eclad.compare(boxes, values, out=tmp_path / "compared")
    with pytest.raises(InputError, match="--task regression has no confidence"):
        values.find(min_confidence=0.5)
    with pytest.raises(InputError, match="output is that of detection"):
        eclad.consistency(Squares(things.boxes), root / "images", out=tmp_path / "scores", size=48)


def test_a_good_regressor_has_no_wrong_images(extract):
    assert eclad_json("find", extract("regression").path, "--wrong")["images"] == []


def test_a_label_whose_cause_is_anothers_is_named(extract):
    def both_by_red(cells):
        return things.labels(cells)[:, :1] - torch.tensor([0, 1])

    run = extract("multilabel", head=both_by_red, method="evidence")
    assert "for green always lies under" in run.warnings[-1]


def test_an_embedding_alone_is_not_praised(root, tmp_path):
    options = {"out": tmp_path / "run.zarr", **OPTIONS}
    result = eclad.check(Squares(things.features), root / "images", **options)
    assert result.outcome == "doubt" and "without labels" in result.verdict
    assert result.experiments is None and result.twins.empty
    assert "no importance" in eclad.write_report(result.run).read_text()
    with pytest.raises(InputError, match="no answers whose evidence could lie in a mask"):
        eclad.check(Squares(things.features), root / "images", masks=root / "images", **options)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow_after(1)
def test_a_run_resumes_and_is_not_surveyed_twice(extract, tmp_path, monkeypatch, task):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(worker, "score", lambda *_: 1 / 0)
        extract(task, n_concepts=4)
    whole = extract(task, "whole.zarr", n_concepts=4)
    monkeypatch.setattr("eclad_rapids.methods.survey._run_sample", None)
    assert_same_result(extract(task, n_concepts=4), whole)
    before = snapshot(tmp_path / "run.zarr")
    extract(task, n_concepts=4)
    assert snapshot(tmp_path / "run.zarr") == before


def test_other_labels_or_another_task_do_not_resume(extract, root, tmp_path):
    copied = shutil.copytree(root / "images", tmp_path / "images").with_name("columns.csv")
    table = pd.read_csv(root / "columns.csv")
    table.to_csv(copied, index=False)
    extract("multilabel", data=copied)
    with pytest.raises(
        eclad.EcladError, match="made with --task multilabel, now --task regression"
    ):
        extract("multilabel", data=copied, task="regression")
    with pytest.raises(eclad.EcladError, match=r"--min-confidence was 0\.5, now 0\.7"):
        extract("multilabel", data=copied, min_confidence=0.7)
    table.loc[0, "red"] = 1
    table.to_csv(copied, index=False)
    with pytest.raises(eclad.EcladError, match="the images have other labels"):
        extract("multilabel", data=copied)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["detection", "embedding"])
def test_workers_give_this_processs_result(extract, task):
    assert_same_result(
        extract(task, "a.zarr", method="evidence", workers=2), extract(task, method="evidence")
    )
