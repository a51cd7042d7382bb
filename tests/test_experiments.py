"""Pasting concepts in and taking them out, and what is then said of them."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.experiments.trials import VARIANTS
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.runs import wording
from eclad_rapids.runs.examples import is_halo
from eclad_rapids.runs.summary import Overall, Summary
from tests.helpers import eclad_json
from tests.shapes import COLOURS, OPTIONS, colour_detector, true_masks, write_shapes

RED = {"0 plain": (), "1 marked": ("red",)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), RED)


def audited(run, model=None, **options):
    model = colour_detector() if model is None else model
    return eclad.audit(run, model=model, **{"seeds": 0, "device": "cpu", "workers": 0} | options)


def concept_on(run, pixels):
    return int(run.masks().compute().transpose(1, 0, 2, 3)[:, pixels].sum(axis=1).argmax())


@pytest.mark.slow_after(1)
def test_the_real_cause_is_confirmed_and_the_rest_is_not(extract, data, device_name):
    run = extract(colour_detector(), data, **OPTIONS | {"n_concepts": 3, "layers": ["1"]})
    red = concept_on(run, true_masks(run, data))
    assert set(run.concepts["outcome"]) == {"untested"}
    table = audited(run, device=device_name).experiments
    assert table.index[0] == red
    assert table["outcome"].tolist() == ["confirmed", "without effect", "without effect"]
    top = table.loc[red]
    assert top[["paste_effect", "take_out_effect"]].tolist() == pytest.approx([1, 1], abs=0.01)
    flips = ["paste_flips", "paste_sham_flips", "take_out_flips", "take_out_sham_flips"]
    assert top[flips].tolist() == [1, 0, 1, 0]
    assert run.concepts["evidence_for"].dropna().to_dict() == {red: "1 marked"}


@pytest.mark.slow
def test_an_evidence_run_gets_every_check_and_its_pictures(extract, data, open_page):
    run = extract(colour_detector(), data, method="evidence", **OPTIONS)
    result = audited(run, seeds=1, fail_above=0.1)
    assert not result.failed
    assert {c["outcome"] for c in result.checks if c["kind"] == "masks"} == {"none-found"}
    assert result.concepts.loc[0, ["low", "high", "stability"]].tolist() == [1, 1, 1]
    page = open_page(eclad.write_report(run))
    assert "Confirmed evidence for “1 marked”" in page.inner_text("#ranking")
    assert "Concepts by measured effect" in page.inner_text("main")
    assert page.locator('.concept[data-concept="0"] .experiment img').count() == 6
    is_red = (run.read("audit/pair_pixels")[0, ..., 0] > 200).sum(axis=(1, 2))
    assert dict(zip(VARIANTS, is_red, strict=True)) == {
        **dict.fromkeys(("image", "take_out_sham", "paste"), 64),
        **dict.fromkeys(("take_out", "donor", "paste_sham"), 0),
    }
    document = eclad_json("audit", run.path, "--model", "tests/shapes.py:colour_detector")
    assert document["experiments"][0]["outcome"] == "confirmed"


@pytest.mark.slow
def test_the_mask_check_of_an_evidence_run_can_fail(extract, data, tmp_path):
    run = extract(colour_detector(), data, method="evidence", **OPTIONS)
    elsewhere = write_shapes(tmp_path, RED, shape=(3, 3)).parent / "ground_truth"
    assert audited(run, masks=elsewhere, margin=0, fail_above=0.5).failed


def write_squares(root, squares):
    """Give each class its squares, as (colour, top and left, side). The masks mark the middle."""
    data = write_shapes(root, dict.fromkeys(squares, ()))
    for file in data.rglob("*.png"):
        pixels, mask = np.array(Image.open(file)), np.zeros((48, 48), bool)
        pixels[:, :4], mask[12:36, 12:36] = 125, True
        for colour, start, side in squares[file.parent.name]:
            pixels[start : start + side, start : start + side] = COLOURS[colour]
        Image.fromarray(pixels).save(file)
        Image.fromarray(mask).save(root / "ground_truth" / file.relative_to(data))
    return data


@pytest.mark.slow
def test_things_in_one_place_are_confirmed_only_if_they_count_themselves(extract, tmp_path):
    data = write_squares(tmp_path, {"0 green": [("green", 18, 12)], "1 red": [("red", 18, 12)]})
    for green, expected in ((1, {"0 green", "1 red"}), (0, {"1 red"})):
        model = colour_detector(((0, green, 0), (1, 0, 0)), bias=(0.1, 0))
        run = extract(model, data, **OPTIONS | {"n_concepts": 3, "layers": ["1"]})
        table = audited(run, model).experiments
        assert set(table.loc[table["outcome"] == "confirmed", "tested_class"]) == expected


def test_a_small_shortcut_is_judged_beside_a_large_cause(extract, tmp_path):
    data = write_squares(tmp_path, {"0 big": [("green", 14, 20)], "1 tag": [("red", 42, 6)]})
    model = colour_detector(((0, 1, 0), (10, 0, 0)), bias=(0, 0))
    result = audited(extract(model, data, method="evidence", **OPTIONS), model, fail_above=0.3)
    assert result.failed
    assert result.shortcuts["evidence_outside"].tolist() == pytest.approx([0, 1])


def test_background_is_not_confirmed_when_nothing_marks_the_real_cause(extract, data, monkeypatch):
    run = extract(colour_detector(), data, **OPTIONS | {"n_concepts": 3, "layers": ["1"]})
    monkeypatch.setattr(Summary, "telling_concepts", np.zeros((3, 2), bool))
    row = audited(run).experiments.loc[run.concepts["area"].idxmax()]
    assert row["paste_flips"] > 0.5
    assert (row["outcome"], "as common in other" in row["reason"]) == ("inconclusive", True)


# ConceptSHAP's mask around the square covers nine tenths of the images of both classes.
@pytest.mark.parametrize(
    ("method", "outcome"), [("ace", "confirmed"), ("conceptshap", "inconclusive")]
)
@pytest.mark.slow
def test_the_other_methods_concepts_are_tested_too(extract, data, method, outcome):
    run = extract(colour_detector(), data, method=method, size=48, mean=0.5, std=0.25, n_concepts=3)
    table = eclad.audit(run, model=colour_detector(), device="cpu").experiments
    row = table.loc[concept_on(run, true_masks(run, data))]
    assert (row["outcome"], row["paste_flips"]) == (outcome, 1)
    assert "0 plain" not in set(table.loc[table["outcome"] == "confirmed", "tested_class"])
    assert "Experiments on the concepts" in eclad.write_report(run).read_text(encoding="utf-8")
    with pytest.raises(InputError, match="no map of the evidence"):
        audited(run, fail_above=0.5)


@pytest.mark.slow
def test_too_few_images_or_a_single_answer_is_inconclusive(extract, data):
    run = extract(colour_detector(), data, method="evidence", **OPTIONS)
    row = audited(run, max_per_class=3).experiments.loc[0]
    assert (row["outcome"], row["pairs"], row["paste_flips"]) == ("inconclusive", 3, 1)
    assert pd.isna(run.concepts.loc[0, "evidence_for"])
    stubborn = colour_detector(bias=(1000, 0))
    result = audited(extract(stubborn, data, **OPTIONS | {"n_concepts": 3}), stubborn)
    assert result.experiments["reason"].str.startswith("No pair").all()
    assert result.verdict.startswith("There are reasons for doubt: the model's accuracy")


@pytest.mark.parametrize(
    ("presence", "support", "phrase"),
    [
        ((1, 0), (1, 0), "May speak for “a” (untested)"),
        ((0.04, 0), (1, 0), "In too few images to speak for a class, only 4 (untested)"),
        ((1, 1), (1, 0.6), "Pushes both ways, towards “a” and “b” (untested)"),
    ],
)
def test_a_class_is_withheld_with_its_reason(presence, support, phrase):
    summary = Summary(
        traits=traits_of("eclad"),
        class_names=("a", "b"),
        class_sizes=np.array([100, 100]),
        overall=Overall(200, np.mean([presence], axis=1) / 10, np.mean([presence], axis=1)),
        importance=np.ones(1),
        area=np.array([presence]) / 10,
        presence=np.array([presence], float),
        support=np.array([support], float),
        columns={},
    )
    assert wording.headline(summary, 0) == phrase
    assert (summary.evidence_for(0) is None) == ("May speak" not in phrase)


def test_a_halo_surrounds_its_core_closely():
    distance = np.hypot(*np.ogrid[-20:20, -20:20])
    core, ring = distance < 4, (distance >= 4) & (distance < 8)
    assert is_halo(ring, core)
    assert not is_halo(core, ring)
    assert not is_halo(np.roll(core, 9, axis=1), core)
    assert not is_halo(~core, core)


def test_a_run_names_its_halos_and_positions(extract, data):
    options = OPTIONS | {"n_concepts": 4, "layers": ["3"]}
    run = extract(colour_detector(), data, **options)
    assert "halo" in set(run.concepts["caveat"])
    assert run.concepts["evidence_for"].notna().tolist()[0]
    top, layout = run.concepts.index[0], run._stored.summary.layout
    assert not layout.marks_position(top)
    with_hub = np.full_like(run.read("examples/labels"), run.concepts.index[-1])
    with_hub[:, 20:30, 20:30] = top
    layout._examples._regions = with_hub
    assert run.concepts.loc[top, "caveat"] == "position"
    assert pd.isna(run.concepts.loc[top, "evidence_for"])
