"""The mask check passes the right masks and a model that needs them, and nothing else."""

import shutil

import numpy as np
import pytest
from PIL import Image

import eclad_rapids as eclad
from tests.scenes import OPTIONS, SIDE, Reader, write_scenes


def checked(tmp_path, what="red", **options):
    options = OPTIONS | {"masks": tmp_path / "masks", "out": tmp_path / "run.zarr"} | options
    return eclad.check(Reader(what), tmp_path / "images", **options)


def mask_test(result):
    (found,) = (check for check in result.checks if "survive" in check["figures"])
    return found["outcome"], found["figures"]


def flaw_masks(tmp_path):
    return sorted((tmp_path / "masks" / "flawed").iterdir())


@pytest.mark.slow
def test_the_true_masks_pass_and_shuffled_or_central_ones_do_not(tmp_path, device_name):
    write_scenes(tmp_path)
    result = checked(tmp_path, device=device_name)
    outcome, figures = mask_test(result)
    assert (result.outcome, outcome, figures["survive"]) == ("none-found", "none-found", 0)
    assert figures["in_own_mask"] > 0.99 and figures["in_other_masks"] < 0.3
    files = flaw_masks(tmp_path)
    middle = np.zeros((SIDE, SIDE), bool)
    middle[20:29, 20:29] = True
    for wrong in (np.roll([Image.open(file) for file in files], 1, axis=0), [middle] * len(files)):
        for file, mask in zip(files, wrong, strict=True):
            Image.fromarray(mask).save(file)
        # The same call again: it must notice that the masks have changed.
        outcome, figures = mask_test(checked(tmp_path, device=device_name))
        assert outcome == "shortcut"
        assert figures["in_own_mask"] == pytest.approx(figures["in_other_masks"], abs=0.15)


@pytest.mark.slow
def test_evidence_inside_does_not_pass_an_answer_that_survives_without_it(tmp_path):
    write_scenes(tmp_path, "sticker")
    result = checked(tmp_path, "red or blue", margin=SIDE * 2)
    assert result.shortcuts.loc["flawed", "evidence_outside"] == 0
    outcome, figures = mask_test(result)
    assert outcome == "shortcut" and figures["survive"] > 0.75


@pytest.mark.slow
def test_masks_that_are_all_alike_cannot_pass_but_do_not_accuse(tmp_path):
    write_scenes(tmp_path, central=True)
    result = checked(tmp_path)
    assert mask_test(result)[0] == "inconclusive"
    # The masks also say that the thing which is always in one place is the real cause.
    assert [c["outcome"] for c in result.checks if c["kind"] == "artefact"] == ["note"]


@pytest.mark.slow
def test_a_frame_is_no_shortcut_if_the_masks_mark_what_lies_in_it(tmp_path):
    write_scenes(tmp_path, "tag", per_class=8)
    assert checked(tmp_path, "blue").outcome == "shortcut"
    for file in flaw_masks(tmp_path):
        Image.fromarray(np.pad(np.ones((5, 5), bool), (1, SIDE - 6))).save(file)
    found = {check["kind"]: check["outcome"] for check in checked(tmp_path, "blue").checks}
    assert (found["frame"], found["artefact"]) == ("inconclusive", "note")


@pytest.mark.slow
def test_masks_for_some_images_are_enough_wherever_they_are_in_the_data(tmp_path):
    write_scenes(tmp_path, per_class=40)
    shutil.rmtree(tmp_path / "masks" / "sound")
    for file in flaw_masks(tmp_path)[8:]:
        file.unlink()
    run = checked(tmp_path, masks=None).run
    options = {"model": Reader("red"), "seeds": 0, "device": "cpu", "workers": 0}
    result = eclad.audit(run, tmp_path / "masks", max_per_class=10, **options)
    outcome, figures = mask_test(result)
    assert (outcome, figures["pairs"]) == ("none-found", 8)
    assert "8 of the 80 images have a mask." in result.findings


@pytest.mark.parametrize(("name", "count"), [("flawed", 4), ("sound", 8)])
@pytest.mark.slow_after(1)
def test_a_few_masks_or_those_of_a_featureless_class_are_no_shortcut(tmp_path, name, count):
    write_scenes(tmp_path, per_class=10)
    (tmp_path / "some" / name).mkdir(parents=True)
    for index in range(count):
        mask = np.pad(np.ones((3, 3), bool), (index, SIDE - 3 - index))
        Image.fromarray(mask).save(tmp_path / "some" / name / f"{index:03d}.png")
    assert checked(tmp_path, masks=tmp_path / "some").outcome == "doubt"


@pytest.mark.slow
def test_masks_beside_the_data_can_be_ignored(tmp_path):
    write_scenes(tmp_path, per_class=6)
    (tmp_path / "masks").rename(tmp_path / "ground_truth")
    assert checked(tmp_path, masks=None).shortcuts is not None
    assert checked(tmp_path, masks=None, ignore_masks=True).shortcuts is None


@pytest.mark.slow
def test_images_that_are_paired_again_are_not_counted_as_more_images(tmp_path):
    write_scenes(tmp_path, "sticker", per_class=10)
    result = checked(tmp_path, "red or blue", margin=SIDE * 2)
    (found,) = (check for check in result.checks if "survive" in check["figures"])
    assert found["figures"]["pairs"] > 10
    assert found["text"].startswith(f"In {found['figures']['pairs']} pairs with images of")
    (cause,) = (cause for cause in result.causes if cause["checks"] == ["masks"])
    assert cause["flips"] is None  # What lies outside the masks was never edited.
