"""No gate passes because it could not look, and every exit code means what it says."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids.checks import aspect, framing, guesses
from eclad_rapids.checks.finding import Finding
from eclad_rapids.comparison import findings
from eclad_rapids.comparison.predictions import change_of, is_large_fall
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.trials import Trials, pair_table
from eclad_rapids.verdicts import verdict
from tests import counted_things as things
from tests.helpers import MODEL_FILE, eclad_cli, snapshot, tiny_net, write_patches
from tests.scenes import OPTIONS, Reader, write_scenes


def effect_of(flips, sham_flips, pairs, edit="frame"):
    """Return the result of a test in which those shares of the pairs change their answer."""
    rows = np.arange(pairs)
    stay = [rows >= round(share * pairs) for share in (0, flips, sham_flips)]
    wins = np.column_stack([*stay, *(~each for each in stay)])
    odds = np.where(wins, 2.0, -2.0) + np.random.default_rng(0).normal(0, 0.01, wins.shape)
    if edit == "padding":
        odds[:, 3:] = np.nan
    table = pair_table(edit=edit, turn=rows, unit=rows, donor_unit=rows)
    return Trials(table, odds, wins).effects(0.001)[edit, 0]


@pytest.mark.parametrize(
    ("flips", "sham_flips", "outcome"),
    [
        (0.33, 0.1, "doubt"),
        (0.03, 0.3, "doubt"),
        (0.03, 0.21, "inconclusive"),
        (0.05, 0.02, "none-found"),
    ],
)
def test_padding_and_resizing_are_each_judged_by_what_they_change(flips, sham_flips, outcome):
    assert framing._outcome(effect_of(flips, sham_flips, 256, "padding"), Limits()) == outcome


@pytest.mark.parametrize(
    ("old", "new", "pairs", "state"),
    [
        ((0.45, 0.25), (0.38, 0.25), 8, "inconclusive"),
        ((0.45, 0.25), (0.38, 0.25), 256, "ruled out"),
        ((0.3, 0.26), (0.9, 0.1), 64, "shown"),
    ],
)
def test_compare_tests_the_difference_and_not_the_outcomes(old, new, pairs, state):
    earlier, later = (effect_of(*each, pairs) for each in (old, new))
    finding = Finding("frame", "shortcut", "", test=later)
    counterpart = replace(finding, outcome="inconclusive", test=earlier)
    assert aspect.aspect_outcome(earlier, Limits()) != "none-found"
    assert findings._of_test(finding, counterpart, [(later, earlier)]).state == state


def test_a_possible_shortcut_takes_the_headline_from_padding():
    padding = Finding("padding", "doubt", "", weight=-1)
    texture = Finding("texture", "inconclusive", "", is_near_limit=True, weight=0.3)
    twins = Finding("twins", "doubt", "")
    assert sorted([padding, texture, twins], key=verdict._rank) == [twins, texture, padding]


def test_a_large_fall_that_is_not_sure_is_no_pass():
    def change(lost, images):
        is_large = is_large_fall(lost / images, images, is_overall=True)
        return change_of(lost / images, is_clear=False, is_large=is_large)

    assert [change(4, 16), change(1, 8), change(4, 200)] == ["inconclusive", None, None]


def test_an_untested_class_fails_until_someone_accepts_that(tmp_path):
    data = write_scenes(tmp_path, per_class=4)
    options = OPTIONS | {"out": tmp_path / "run.zarr"}
    assert not eclad.check(Reader("red"), data, **options).failed
    result = eclad.check(Reader("red"), data, fail_on="shortcut", **options)
    assert result.outcome == "doubt" and "could not be tested" in result.failure
    eclad.review(result.run, expected=["whole-image:flawed", "concepts"])
    assert "mark whole-image as expected" in result.failure
    eclad.review(result.run, expected="whole-image:sound")
    assert not result.failed
    assert {each["outcome"] for each in result.classes} == {"untested"}


def test_every_finding_has_an_id_that_a_review_takes(checked_scenes, copy_of):
    audit = eclad.read_audit(copy_of(checked_scenes / "sticker.zarr"))
    eclad.review(audit.run, expected=[each["id"] for each in audit.checks])
    assert {each["judgement"] for each in audit.checks} == {"expected"}
    assert audit.outcome == "none-found"


@pytest.mark.slow
def test_a_guess_about_the_input_is_a_doubt(tmp_path):
    data = write_scenes(tmp_path)
    for file in data.glob("*/*.png"):
        picture = Image.open(file).convert("RGBA")
        picture.putpixel((0, 0), (0, 0, 0, 0))
        picture.save(file)
    result = eclad.check(
        Reader("red"), data, fail_on="shortcut", out=tmp_path / "r.zarr", **OPTIONS
    )
    assert result.failed and "transparent parts is a guess" in result.verdict
    eclad.review(result.run, expected="guess:transparency")
    assert (result.outcome, result.failed) == ("none-found", False)


def test_each_guess_is_known_by_words_that_some_warning_has():
    files = Path(eclad.__path__[0]).rglob("*.py")
    source = "".join(file.read_text() for file in files if file.name != "guesses.py")
    assert [phrase for phrase, _ in guesses.GUESSES.values() if phrase not in source] == []


def test_default_preprocessing_is_named_in_the_headline(tmp_path, patches):
    result = eclad.check(MODEL_FILE, patches, size=32, max_per_class=2, out=tmp_path / "r.zarr")
    assert result.verdict.endswith("was trained with ImageNet's mean and std.")


def test_a_bare_checkpoint_says_nothing_of_its_preprocessing(tmp_path, patches):
    torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), tmp_path / "w.pt")
    options = {"size": 32, "max_per_class": 2, "out": tmp_path / "r.zarr"}
    result = eclad.check("resnet10t", patches, weights=tmp_path / "w.pt", **options)
    assert result.verdict.endswith("was trained with its architecture's mean and std.")


def test_comparing_changes_neither_run(checked_scenes, copy_of, tmp_path):
    flaw, sticker = (copy_of(checked_scenes / f"{name}.zarr") for name in ("flaw", "sticker"))
    eclad.review(flaw, expected=[0, "artefact", "frame", "colour"])
    before = snapshot(flaw.path) | snapshot(sticker.path)
    assert eclad.compare(flaw, sticker, fail_on="worse", out=tmp_path / "out").failed
    assert snapshot(flaw.path) | snapshot(sticker.path) == before
    carried = eclad.compare(flaw, sticker, fail_on="worse", carry_review=True, out=tmp_path / "out")
    assert carried.failed and eclad.read_audit(sticker).outcome == "shortcut"


def test_a_class_that_the_later_run_lacks_is_not_cleared(extract, tmp_path):
    data = write_patches(tmp_path / "data", 12, "abc")
    old = extract(tiny_net(3), data)
    shutil.rmtree(data / "c")
    new = extract(tiny_net(2), data)
    changes = eclad.compare(old, new, out=tmp_path / "out").changes
    assert any(each["change"] == "inconclusive" and "lacks “c”" in each["text"] for each in changes)


def coarse_regions(cells):
    """Marks a little more than each square, which is still an IoU of over a half."""
    return things.regions(
        torch.nn.functional.max_pool2d(torch.nn.functional.pad(cells, (1, 0)), (1, 2), 1)
    )


@pytest.mark.slow
def test_a_segmenter_that_got_worse_never_passes(tmp_path):
    data = things.write_squares(tmp_path, 24) / "images"
    (tmp_path / "masks").mkdir()
    for file in data.iterdir():
        is_marked = (np.array(Image.open(file))[..., :2] == 230).any(axis=2)
        Image.fromarray(is_marked).save(tmp_path / "masks" / file.name)
    options = things.OPTIONS | {"task": "segmentation", "layers": ["coarse"]}
    options["class_map"] = {"output 1": 1, "output 2": 2}
    heads = {
        "old": things.regions,
        "coarse": coarse_regions,
        "dead": lambda x: things.regions(x + 1),
        "swapped": lambda x: things.regions(x[:, [1, 0, 2]]),
    }

    def compared(name, **masks):
        old, new = (
            eclad.check(
                things.Squares(heads[n]), data, out=tmp_path / f"{n}.zarr", **options | masks
            )
            for n in ("old", name)
        )
        return eclad.compare(old.run, new.run, fail_on="worse", out=tmp_path / "out")

    assert any("IoU of only" in each["text"] for each in compared("dead").changes)
    assert not compared("old", masks=tmp_path / "masks").failed
    swapped = compared("swapped", masks=tmp_path / "masks")
    assert swapped.failed and any("mostly disagree" in each["text"] for each in swapped.changes)
    for name in ("coarse", "dead"):
        result = compared(name, masks=tmp_path / "masks")
        assert result.failed and result.errors["change"].tolist() == ["worse"]


@pytest.mark.parametrize("error", [ZeroDivisionError("by zero"), SystemExit(1)])
def test_a_crash_exits_with_three_and_prints_a_document(monkeypatch, error):
    def crash(*_arguments, **_options):
        raise error

    monkeypatch.setattr(eclad, "check", crash)
    result = eclad_cli("check", "parts", "--no-report", "--fail-on", "shortcut", "--json")
    assert (result.exit_code, json.loads(result.stdout)["exit_code"]) == (3, 3)
    assert "Traceback" in result.stderr


@pytest.mark.parametrize("words", [("check",), ("check", "x", "--sedd", 1), ("chek",)])
def test_a_mistyped_command_prints_a_document(words):
    result = eclad_cli(*words, "--json")
    assert (result.exit_code, json.loads(result.stdout)["exit_code"]) == (2, 2)
