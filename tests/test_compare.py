"""`compare`: matching concepts by place, telling change from noise, and carrying a review over."""

import json

import numpy as np
import pytest
import torch

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.comparison.overlap import measure_overlap
from eclad_rapids.runs.stored_run import StoredRun
from tests.helpers import eclad_cli, red_detector, snapshot, write_patches
from tests.scenes import OPTIONS, Learner, Reader, write_scenes


@pytest.fixture
def compare(tmp_path):
    return lambda *runs, **options: eclad.compare(*runs, out=tmp_path / "compared", **options)


@pytest.fixture
def flaw(checked_scenes, copy_of):
    return copy_of(checked_scenes / "flaw.zarr")


@pytest.fixture
def sticker(checked_scenes, copy_of):
    return copy_of(checked_scenes / "sticker.zarr")


@pytest.fixture(scope="module")
def reseeded(checked_scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("reseeded") / "reseeded.zarr"
    return eclad.check(Reader("blue"), checked_scenes / "images", seed=1, out=out, **OPTIONS).run


@pytest.mark.parametrize("method", ["eclad", pytest.param("conceptshap", marks=pytest.mark.slow)])
def test_the_overlap_is_that_of_the_dense_masks(extract, own_patches, method):
    first = extract(red_detector(), layers=["1", "2"])
    (own_patches / "red" / "000.png").unlink()
    (own_patches / "red" / "001.png").rename(own_patches / "red" / "zzz.png")
    second = extract(red_detector(), own_patches, layers=["2"], method=method, n_concepts=5)
    names = second.images["name"].str.replace("zzz", "001")
    ours = first.masks().compute()[first.images.reset_index().set_index("name")["image"][names]]
    theirs = second.masks().compute()
    overlap = measure_overlap(StoredRun.open(first.path), StoredRun.open(second.path))
    assert np.array_equal(overlap.shared, np.einsum("iayx,ibyx->ab", ours.astype(int), theirs))
    assert np.array_equal(overlap.images[1], theirs.any(axis=(2, 3)).sum(axis=0))


def test_concepts_match_across_sizes_and_crops(checked_scenes, flaw, tmp_path, compare):
    options = OPTIONS | {"size": 64, "crop": 0.8, "method": "evidence", "out": tmp_path / "c.zarr"}
    cropped = eclad.extract(Reader("red"), checked_scenes / "images", **options)
    result = compare(flaw, cropped)
    row = result.concepts.iloc[0]
    assert (row["status"], row["concept_a"], row["concept_b"]) == ("kept", 0, 0)
    assert row["overlap"] > 0.4
    assert "only importances are compared" in result.warnings[0]
    with pytest.raises(InputError, match=r"Run `eclad audit` on .*c\.zarr"):
        compare(flaw, cropped, fail_on="worse")


def test_two_seeds_of_one_model_do_not_differ(sticker, reseeded, compare):
    result = compare(sticker, reseeded, fail_on="worse")
    assert (result.outcome, result.changes, result.failed) == ("same", [], False)
    assert result.images.empty and result.concepts.at[0, "status"] == "kept"
    assert 0 < result.concepts.at[0, "noise"] < 0.6


@pytest.mark.slow
def test_an_audit_that_could_not_test_clears_nothing(checked_scenes, sticker, tmp_path, compare):
    options = OPTIONS | {"max_per_class": 4, "out": tmp_path / "few.zarr"}
    few = eclad.check(Reader("blue"), checked_scenes / "images", **options).run
    for runs in ((sticker, few), (few, sticker)):
        result = compare(*runs, fail_on="worse")
        assert result.outcome == "inconclusive" and result.failed
        assert any("few.zarr cannot be compared" in text for text in result.warnings)


def test_a_new_shortcut_is_worse_although_no_answer_changes(flaw, sticker, compare):
    result = compare(flaw, sticker, fail_on="worse")
    assert (result.outcome, result.failed, len(result.images)) == ("worse", True, 0)
    assert result.concepts["status"].tolist()[:2] == ["lost", "gained"]
    assert result.findings.dropna(subset="change")["outcome_b"].tolist() == ["shortcut"]
    assert not compare(flaw, sticker).failed
    assert compare(sticker, flaw, fail_on="worse").outcome == "better"
    eclad.review(sticker, expected=0, reviewer="QA")
    assert compare(flaw, sticker).outcome == "different"
    assert "It was expected" in compare(sticker, flaw, fail_on="worse").changes[0]["text"]


@pytest.mark.slow
def test_a_weaker_effect_and_lost_accuracy_are_named(checked_scenes, tmp_path, compare, open_page):
    runs = {}
    for name, (blue, red, bias) in {"a": (4, 0, 0), "b": (1, 4, 0), "c": (0, 4, -19)}.items():
        model = Learner().requires_grad_(False)
        model.head.weight.copy_(torch.tensor([[blue, red], [-blue, -red]]))
        model.head.bias.copy_(torch.tensor([bias, -bias]))
        out = tmp_path / f"{name}.zarr"
        options = OPTIONS | {"method": "eclad", "n_concepts": 3}
        runs[name] = eclad.check(model, checked_scenes / "images", out=out, **options).run
    weaker = compare(runs["a"], runs["b"]).concepts.query("change == 'weaker'").iloc[0]
    assert weaker["effect_a"] - weaker["effect_b"] > weaker["noise"] > 0

    result = compare(runs["b"], runs["c"], fail_on="worse")
    errors = runs["c"].images.query("not correct")["name"]
    assert sorted(result.images["name"]) == errors.tolist() and len(errors) >= 7
    assert result.failed and result.accuracy["change"].notna().tolist() == [True, True, False]
    page = open_page(result.folder / "comparison.html")
    assert page.locator("#images img").count() == len(errors)
    document = json.loads((result.folder / "comparison.json").read_text())
    assert (document["outcome"], len(document["images"])) == (result.outcome, len(errors))


@pytest.mark.slow
def test_a_review_carries_over_to_what_matches(
    sticker, reseeded, flaw, copy_of, compare, open_page
):
    name = "<b>tag</b> & co"
    options = {"name": {0: name}, "unexpected": 0, "expected": "frame", "note": {0: "Glued on."}}
    eclad.review(sticker, reviewer="QA", **options)
    later = copy_of(reseeded.path)
    before = snapshot(later.path)
    assert compare(sticker, later).carried == []
    assert snapshot(later.path) == before

    result = compare(sticker, later, carry_review=True)
    assert result.carried == [f"concept 0 (“{name}”)"] and result.outcome == "same"
    assert later.review.equals(sticker.review[:1])  # The frame had raised no alarm to expect.
    assert name in open_page(result.folder / "comparison.html").inner_text("#concepts")
    assert compare(sticker, later, carry_review=True).carried == []
    assert eclad.review(later, undo=True).review.empty

    eclad.review(later, expected=0, reviewer="Lab")
    assert compare(sticker, later, carry_review=True).carried == []
    assert later.concepts.at[0, "judgement"] == "expected"
    assert compare(sticker, flaw, carry_review=True).carried == []  # Its concept 0 lies elsewhere.


@pytest.mark.slow
def test_the_parts_of_a_named_concept_are_merged(checked_scenes, tmp_path, compare):
    data, options = checked_scenes / "images", OPTIONS | {"method": "evidence"}
    whole, parts = (
        eclad.extract(Reader("red"), data, n_concepts=n, out=tmp_path / f"{n}.zarr", **options)
        for n in (1, 2)
    )
    compare(eclad.review(whole, name={0: "flaw"}, reviewer="QA"), parts, carry_review=True)
    assert parts.concepts["name"].tolist() == ["flaw"]
    assert len(parts.find(concept="flaw")) == 24


def test_what_cannot_be_compared_gets_a_message(flaw, extract, tmp_path):
    other = extract(data=write_patches(tmp_path / "patches"))
    result = eclad_cli("compare", flaw.path, other.path, "--out", tmp_path / "out")
    assert result.exit_code == 2 and "have no image in common" in result.stderr
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="lies inside a store"):
        eclad.compare(flaw, flaw, out=flaw.path / "compared")
    (tmp_path / "comparison.html").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        eclad.compare(flaw, flaw, out=tmp_path)


@pytest.mark.slow
def test_runs_without_concepts_or_images_are_compared(tmp_path, compare):
    data = write_scenes(tmp_path, "cast", 8)
    runs = [
        eclad.check(Reader(what), data, out=tmp_path / f"{what}.zarr", **OPTIONS).run
        for what in ("blue", "red")
    ]
    data.rename(tmp_path / "moved")
    assert runs[0].concepts.empty
    assert compare(runs[0], runs[0]).concepts.empty
    assert len(compare(*runs).images) == 8
