"""`repair`: each outcome on a model that deserves it, and the images that the proof may use."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.intervals import difference_interval, share_interval
from eclad_rapids.models import logits
from eclad_rapids.models.weights import WeightsFile, fingerprint
from eclad_rapids.repairs import choice
from eclad_rapids.repairs.causes import choose_causes
from eclad_rapids.repairs.lesson import Attempt
from eclad_rapids.repairs.outcome import conclude
from eclad_rapids.repairs.what_is_left import FreshCheck
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.verdicts.policy import Policy
from tests import scenes
from tests.helpers import (
    MODEL_FILE,
    eclad_cli,
    eclad_json,
    instead_of_training,
    snapshot,
    tiny_net,
    write_patches,
)
from tests.scenes import CUES, OPTIONS, Learner
from tests.simulated_gpu import REAL_AND_SIMULATED

MODEL = f"{scenes.__file__}:learner"
QUICK = {"learning_rate": 0.2, "steps": 30, "device": "cpu", "workers": 0}
write_scenes = partial(scenes.write_scenes, into="train")


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A checked model that reads a tag, and could read the flaw. Tests must not change it."""
    root = tmp_path_factory.mktemp("tagged")
    save_file(Learner().state_dict(), root / "old.safetensors")
    data = write_scenes(root, "tag", 70)
    eclad.check(MODEL, data, weights=root / "old.safetensors", out=root / "run.zarr", **OPTIONS)
    return root


@pytest.fixture(scope="module")
def repaired(tagged, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("fixed") / "fixed.safetensors", snapshot(tagged)
    result = eclad.repair(tagged / "run.zarr", flagged=True, model=MODEL, out=out, **QUICK)
    assert snapshot(tagged) == before
    return result


@pytest.fixture
def repair(tagged, tmp_path):
    def run(run=tagged / "run.zarr", **options):
        defaults = QUICK | {"model": MODEL, "out": tmp_path / "fixed.safetensors"}
        return eclad.repair(run, **defaults | options)

    return run


@pytest.fixture
def without_training(monkeypatch):
    """Make a repair leave the weights as they are, and note the images that it would train on."""
    names = []

    def note(_module, lesson):
        names.extend(lesson.images.source.names[position] for position in lesson.images.positions)

    instead_of_training(monkeypatch, note)
    return names


@pytest.fixture
def clean_fresh_check(repaired, monkeypatch):
    """Spare a repair its fresh check, which takes the most time, by giving it one that passed."""

    def check_again(run, _repaired, _sample, path, _options):
        audit = eclad.read_audit(shutil.copytree(repaired.check.run.path, path))
        return audit, without_overlap(run.n_concepts)

    monkeypatch.setattr("eclad_rapids.api.repair.check_again", check_again)


def without_overlap(n_concepts=1):
    counts = (np.ones(n_concepts), np.ones(0))
    return Overlap(np.zeros((n_concepts, 0)), counts, counts)


def true_accuracy(weights, root, cue):
    """Return the worst accuracy on new images with and without the real cue, in the user's code."""
    model = Learner()
    model.load_state_dict(load_file(weights))
    shares = []
    for label, folder in enumerate(sorted(write_scenes(root, None, 12).iterdir())):
        images = np.array([Image.open(file) for file in sorted(folder.iterdir())], float)
        for _ in range(2):
            inputs = (torch.tensor(images).float().permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
            shares.append(float((model(inputs).argmax(dim=1) == label).float().mean()))
            for image in images:
                CUES[cue](image, np.random.default_rng(0))
    return min(shares)


def test_the_repaired_model_ignores_the_real_tag(tagged, repaired, tmp_path):
    assert true_accuracy(tagged / "old.safetensors", tmp_path, "tag") == 0
    assert true_accuracy(repaired.weights, tmp_path, "tag") >= 0.9
    assert (repaired.outcome, repaired.failed) == ("repaired", False)
    assert repaired.check.outcome == "none-found"
    table = repaired.accuracy.set_index(["version", "class"])
    assert table.loc[[("with", "sound"), ("without", "flawed")], "before"].tolist() == [0, 0]
    assert (table["after"] >= 0.85).all() and (table["images"] == 14).all()
    assert (table["after_low"] < table["after_high"]).all()
    assert (repaired.reliance["before_low"] > 0.5).all()


def test_a_frame_that_is_flagged_only_for_its_tag_is_not_exchanged(tagged, repaired):
    audit = eclad.read_audit(tagged / "run.zarr")
    assert "frame" in {each["kind"] for each in audit.checks if each["outcome"] == "shortcut"}
    assert repaired.removed == (0,)
    (cause,) = choose_causes(audit._run, None, flagged=True)
    assert (cause.concepts, cause.aspects) == ((0,), ())


@pytest.mark.parametrize(("large_from", "concepts"), [(0.1, (0,)), (0, ())])
def test_a_large_concept_gives_way_to_an_aspect_of_its_cause(
    tagged, monkeypatch, large_from, concepts
):
    monkeypatch.setattr("eclad_rapids.repairs.causes._LARGE_FROM", large_from)
    monkeypatch.setattr("eclad_rapids.repairs.causes._members", lambda *_: [0, "lighting"])
    (cause,) = choose_causes(eclad.open_run(tagged / "run.zarr")._stored, 0, flagged=False)
    assert (cause.concepts, cause.aspects) == (concepts, ("lighting",))


def test_the_unedited_groups_and_what_they_lack_are_told(tagged, repaired):
    groups = repaired.groups.set_index(["class", "has_it"])
    assert groups["images"].to_dict() == {
        ("flawed", True): 14,
        ("flawed", False): 0,
        ("sound", True): 0,
        ("sound", False): 14,
    }
    assert groups["is_too_small"].all() and "too small to tell" in " ".join(repaired.findings)
    lacking = [(row["class"], row["has_it"], row["more"]) for row in repaired.to_collect]
    assert lacking == [("flawed", False, 30), ("sound", True, 30)]
    assert repaired.rare_groups is None


def test_the_weights_say_what_was_removed(repaired):
    with safe_open(repaired.weights, "pt") as file:
        (record,) = json.loads(file.metadata()["eclad_repairs"])
    label = "a blue tag in the top left corner"
    assert record["removed"] == [{"concept": 0, "label": label, "class": "flawed"}]
    assert record["outcome"] == "repaired"
    assert label in eclad_cli("info", repaired.weights).stdout


def test_the_page_shows_the_proof(repaired, open_page):
    page = open_page(eclad.write_report(repaired))
    assert repaired.verdict in page.inner_text("#verdict")
    assert page.locator(".edited img").count() == 6
    assert page.locator(".edited .wrong").count() == 2  # The old model's two mistakes.


@pytest.mark.usefixtures("clean_fresh_check")
def test_it_says_so_if_the_reliance_is_only_weaker(repair, monkeypatch):
    def half_way(module, *_rest):
        module.head.weight.copy_(torch.tensor([[4.0, 4.0], [-4.0, -4.0]]))
        module.head.bias.copy_(torch.tensor([4.0, -4.0]))

    instead_of_training(monkeypatch, half_way)
    result = repair(remove=0)
    assert (result.outcome, result.failed) == ("still-relies", True)
    assert "“sound”" in result.verdict


@pytest.mark.slow
def test_a_model_with_nothing_else_to_go_on_exits_with_one(checked_scenes, tmp_path):
    flags = ["--model", f"{scenes.__file__}:reads_blue", "--steps", 5, "--device", "cpu", "--json"]
    out, flags = tmp_path / "fixed.safetensors", [*flags, "--train", checked_scenes / "images"]
    result = eclad_cli("repair", checked_scenes / "sticker.zarr", "--flagged", "--out", out, *flags)
    document = json.loads(result.stdout)
    assert (result.exit_code, document["outcome"]) == (1, "nothing-else")
    assert not out.exists() and (tmp_path / "fixed-repair.html").is_file()
    assert document["weights"] == str(tmp_path / "fixed-unproven.safetensors")
    again = eclad.check(
        f"{scenes.__file__}:reads_blue",
        checked_scenes / "images",
        weights=document["weights"],
        out=tmp_path / "again.zarr",
        max_per_class=2,
        **OPTIONS,
    )
    assert {each["id"]: each["outcome"] for each in again.checks}["guess:repair"] == "doubt"
    assert result.stderr.count("With fine-tuning") == 3  # It has tried harder before it says so.
    assert "30 more images of “flawed” without" in document["next_step"]


@pytest.mark.slow
def test_the_fresh_check_finds_the_shortcut_that_takes_over(tmp_path, monkeypatch):
    monkeypatch.setitem(CUES, "both", lambda *args: (CUES["tag"](*args), CUES["cast"](*args)))
    data, model = write_scenes(tmp_path, "both", 60), Learner("blue", ["cast"])
    run = eclad.check(model, data, out=tmp_path / "run.zarr", **OPTIONS).run
    options = QUICK | {"remove": 0, "model": model, "out": tmp_path / "fixed.pt"}
    result = eclad.repair(run, **options)
    assert (result.outcome, result.failed) == ("repaired", False)
    assert "another shortcut: the overall colour" in result.verdict
    assert {"id": "colour", "outcome": "shortcut", "is_new": True}.items() <= result.left[0].items()
    assert fingerprint(model) == fingerprint(Learner("blue", ["cast"]))
    # The old model did not go by the colour, so nobody can have accepted that.
    eclad.review(run, expected="colour", reviewer="QA")
    (policy := tmp_path / "policy.toml").write_text('fail_on = ["shortcut"]')
    again = eclad.repair(run, carry_review=True, policy=policy, **options)
    assert (again.outcome, again.failed) == ("repaired", True) and again.check.run.review.empty
    eclad.review(again.check.run, expected=["colour", "concepts"], reviewer="QA")
    result = eclad.repair(run, policy=policy, **options)
    assert (result.failed, result.weights) == (False, tmp_path / "fixed.pt")
    assert result.check.run.attributes["model"]["weights"] == str(result.weights)
    assert not list(tmp_path.glob("*unproven*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cue", "aspect"),
    [
        ("cast", "colour"),
        pytest.param("noise", "texture", marks=pytest.mark.slow),
        pytest.param("vignette", "lighting", marks=pytest.mark.slow),
        pytest.param("watermark", "pattern", marks=pytest.mark.slow),
    ],
)
def test_an_aspect_of_the_whole_image_is_removed(tmp_path, cue, aspect):
    data, model = write_scenes(tmp_path, cue, 60), Learner(cue)
    run = eclad.check(model, data, out=tmp_path / "run.zarr", **OPTIONS).run
    result = eclad.repair(run, flagged=True, model=model, out=tmp_path / "fixed.pt", **QUICK)
    assert (result.removed, result.outcome) == ((aspect,), "repaired")
    assert result.reliance["before"].min() > 0.8


@pytest.mark.slow
def test_removing_what_is_not_used_is_called_so_and_harm_is_noticed(tmp_path, monkeypatch):
    data, model = write_scenes(tmp_path, None, 100), Learner("red", ["blue"])
    run = eclad.extract(model, data, method="evidence", out=tmp_path / "run.zarr", **OPTIONS)
    options = {"remove": "lighting", "model": model, "device": "cpu", "workers": 0, "steps": 10}
    result = eclad.repair(run, out=tmp_path / "a.pt", **options)
    assert (result.outcome, result.failed) == ("unused", False)
    assert (result.accuracy["after"] == 1).all()

    def harm(module, *_rest):  # It now misses the smaller flaws.
        module.head.bias.copy_(torch.tensor([-16.0, 16.0]))

    instead_of_training(monkeypatch, harm)
    assert eclad.repair(run, out=tmp_path / "b.pt", **options).outcome == "harmed"


@pytest.mark.slow
def test_a_class_that_had_only_its_tag_is_not_given_up_in_silence(tmp_path, monkeypatch):
    monkeypatch.setitem(scenes.READERS, "green", (scenes._spot(1), 0.008))
    data = write_scenes(tmp_path, "tag", 60)
    (data / "green").mkdir()
    for file in sorted(write_scenes(tmp_path / "more", None, 40, seed=1).glob("sound/*.png")):
        picture = Image.open(file)
        picture.paste((20, 230, 20), (42, 42, 47, 47))
        picture.save(data / "green" / file.name)
    model = Learner("blue", ["green", "red"])
    model.head = torch.nn.Linear(3, 3).requires_grad_(False)
    model.head.weight.copy_(torch.diag(torch.tensor([4.0, 4, 0])))
    model.head.bias.zero_()
    run = eclad.check(model, data, out=tmp_path / "run.zarr", **OPTIONS).run
    result = eclad.repair(run, flagged=True, model=model, out=tmp_path / "fixed.pt", **QUICK)
    assert result.outcome == "nothing-else"  # Without its tag, "green" is just like "sound".
    assert "tells “green”" in result.verdict or "tells “sound”" in result.verdict


def concluded(repaired, top, has=None, **policy):
    """Judge (model, version, image) answers for 100 flawed images with a tag, and 100 others."""
    rows = np.arange(200)
    has = rows < 100 if has is None else has
    answers = replace(repaired._answers, classes=rows // 100, units=rows, has=has[:, None], top=top)
    fresh = FreshCheck(repaired.check, repaired.check._run, without_overlap(), [])
    return conclude(answers, fresh, Policy(**policy), "Collect more.")


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [(40, 2, "repaired"), (8, 8, "still-relies"), (5, 3, "inconclusive"), (0, 0, "unused")],
)
def test_a_small_reliance_must_have_fallen(repaired, before, after, outcome):
    classes = np.repeat([0, 1], 100)
    top = np.tile(classes, (2, 3, 1))
    top[0, 1, -before or 200 :] = top[1, 1, -after or 200 :] = 0  # The tag misleads that many.
    conclusion = concluded(repaired, top)
    assert conclusion.outcome == outcome and "has fallen" not in conclusion.verdict
    top[1, 0, :8] = 1  # The new model misses some unedited images.
    fallen = concluded(repaired, top).verdict
    assert ("from 100% to 92%" in fallen) == (outcome in ("repaired", "unused"))


@pytest.mark.parametrize(
    ("missed", "floors", "outcome"),
    [(40, {}, "weakened"), (15, {}, "repaired"), (40, {"sensitivity": 0.6}, "repaired")],
)
def test_a_class_that_is_left_weak_is_no_repair(repaired, missed, floors, outcome):
    classes = np.repeat([0, 1], 100)
    top = np.tile(classes, (2, 3, 1))
    top[0, 2, :100] = 1  # Without the tag, the old model misses the first class.
    top[1, :, :missed] = 1
    assert concluded(repaired, top, floors=floors).outcome == outcome


@pytest.mark.parametrize(
    ("untagged", "missed", "outcome"),
    [(20, 1, "repaired"), (20, 7, "weakened"), (3, 1, "repaired"), (5, 5, "weakened")],
)
def test_unedited_images_show_a_trace_that_passes_every_edit(repaired, untagged, missed, outcome):
    top = np.tile(np.repeat([0, 1], 100), (2, 3, 1))
    top[0, 2, :100] = top[0, 0, :untagged] = 1
    top[1, 0, :missed] = 1  # The new model knows the class by where a tag is or was.
    has = (np.arange(200) >= untagged) & (np.arange(200) < 100)
    assert concluded(repaired, top, has).outcome == outcome


def test_a_model_that_is_as_good_as_the_real_cause_allows_is_repaired(repaired):
    top = np.tile(np.repeat([0, 1], 100), (2, 3, 1))
    top[0, 1], top[0, 2], top[1, :, :25], top[1, :, 175:] = 0, 1, 1, 0
    conclusion = concluded(repaired, top)
    assert conclusion.outcome == "repaired" and "seems to allow 75%" in conclusion.verdict


def test_it_trains_on_the_runs_images_only_if_they_are_for_training(
    checked_scenes, tmp_path, without_training
):
    options = QUICK | {"remove": 0, "model": scenes.reads_blue(), "out": tmp_path / "a.pt"}
    with pytest.raises(InputError, match="Give your training images with --train"):
        eclad.repair(checked_scenes / "sticker.zarr", **options)
    names = sorted(checked_scenes.glob("images/*/*.png"))
    table = pd.DataFrame({"path": names, "label": [name.parent.name for name in names]})
    table.assign(set="test").to_csv(tmp_path / "list.csv", index=False)
    with pytest.raises(InputError, match="none of those is for training"):
        eclad.repair(checked_scenes / "sticker.zarr", train=tmp_path / "list.csv", **options)
    assert without_training == []


def test_two_repairs_never_share_their_files(repair, tmp_path, monkeypatch):
    def meanwhile(*_arguments):
        for name in ("fixed.safetensors", "fixed.pt"):  # These would share a page and a check.
            with pytest.raises(InputError, match="Another process is writing"):
                repair(remove="frame", out=tmp_path / name, overwrite=True)
        raise KeyboardInterrupt

    instead_of_training(monkeypatch, meanwhile)
    with pytest.raises(KeyboardInterrupt):
        repair(remove=0)


def test_an_aspect_is_never_taken_for_the_first_class(extract, tmp_path):
    run = extract(tiny_net(3), write_patches(tmp_path / "train", 2, "abc"))
    with pytest.raises(InputError, match="No test has shown which class the lighting"):
        choose_causes(run._stored, "lighting", flagged=False)
    assert choose_causes(run._stored, "lighting:b", flagged=False)[0].cued_class == 1


@pytest.mark.slow
@pytest.mark.usefixtures("clean_fresh_check", "without_training")
def test_test_images_that_lack_an_aspect_do_not_hide_the_reliance(tmp_path):
    data, model = write_scenes(tmp_path, "cast", 20), Learner("cast")
    run = eclad.extract(model, data, method="evidence", out=tmp_path / "run.zarr", **OPTIONS)
    test = write_scenes(tmp_path / "plain", None, 20, seed=1)
    result = eclad.repair(
        run, remove="colour", model=model, test=test, out=tmp_path / "a.pt", **QUICK
    )
    assert result.reliance["before"].min() > 0.8 and result.failed
    assert result.groups["images"].tolist() == pytest.approx([0, 20, 0, 20], abs=2)


@pytest.mark.slow
def test_too_few_images_prove_nothing(repair, tmp_path):
    result = repair(remove=0, test=write_scenes(tmp_path / "few", "tag", 3))
    assert (result.outcome, result.failed) == ("inconclusive", True)


@pytest.mark.slow
def test_other_images_can_be_trained_and_tested_on(repair, tmp_path, caplog):
    train, test = (write_scenes(tmp_path / n, "tag", 30, seed=s) for s, n in enumerate("ab", 1))
    shutil.copy(train / "sound" / "000.png", test / "sound" / "copy.png")
    result = repair(remove=0, train=train, test=test, last_layer=True)
    assert result.outcome == "repaired"
    assert "1 images are left out of the training" in caplog.text
    assert result.reliance["images"].tolist() == [30, 31]
    with pytest.raises(InputError, match="Every image to train on is among those to test on"):
        repair(remove=0, train=train, test=train, overwrite=True)
    (test / "sound").rename(test / "good")
    with pytest.raises(InputError, match="have the classes good, which the run lacks"):
        repair(remove=0, test=test, overwrite=True)


@pytest.mark.slow
def test_no_twin_or_group_of_a_tested_image_is_trained_on(tmp_path, without_training):
    data = write_scenes(tmp_path, "tag", 20)
    for file in sorted(data.glob("*/*.png")):
        Image.open(file).resize((96, 96), Image.LANCZOS).save(file.with_suffix(".big.png"))
    names = sorted(file.relative_to(data).as_posix() for file in data.glob("*/*.png"))
    table = pd.DataFrame({"path": names, "label": [name.partition("/")[0] for name in names]})
    # A twin is in another lot, so the two together chain four files.
    table["lot"] = [f"{i // 4}-{i % 2}" for i in range(len(names))]
    table.to_csv(data / "list.csv", index=False)
    run = eclad.extract(Learner(), data / "list.csv", out=tmp_path / "run.zarr", **OPTIONS)
    eclad.repair(run, remove="frame", model=Learner(), group="lot", out=tmp_path / "a.pt", **QUICK)
    is_trained_on = np.isin(names, without_training).reshape(-1, 4)
    assert (is_trained_on.all(axis=1) == is_trained_on.any(axis=1)).all()
    assert is_trained_on.sum() == 64


@pytest.mark.usefixtures("clean_fresh_check")
def test_a_manifests_splits_are_obeyed(tmp_path, without_training):
    data = write_scenes(tmp_path, "tag", 12)
    names = sorted(file.relative_to(data).as_posix() for file in data.glob("*/*.png"))
    table = pd.DataFrame({"path": names, "label": [name.partition("/")[0] for name in names]})
    table.assign(split=["Train", "test"] * 12).to_csv(data / "list.csv", index=False)
    run = eclad.extract(Learner(), data / "list.csv", out=tmp_path / "run.zarr", **OPTIONS)
    result = eclad.repair(run, remove="frame", model=Learner(), out=tmp_path / "a.pt", **QUICK)
    assert without_training == names[::2]
    assert result.reliance["images"].tolist() == [6, 6]


@pytest.mark.usefixtures("clean_fresh_check")
def test_copies_of_the_runs_test_images_are_not_trained_on(tmp_path, without_training):
    test = write_scenes(tmp_path, "tag", 6, into="test")
    train = write_scenes(tmp_path / "other", "tag", 6, seed=1)
    for file in test.glob("*/*.png"):
        shutil.copy(file, train / file.parent.name / f"copy{file.name}")
    run = eclad.extract(Learner(), test, out=tmp_path / "run.zarr", **OPTIONS)
    eclad.repair(run, remove="frame", model=Learner(), train=train, out=tmp_path / "a.pt", **QUICK)
    assert without_training and not any("copy" in name for name in without_training)


@pytest.mark.usefixtures("clean_fresh_check")
def test_what_train_has_held_out_stays_held_out(tmp_path, patches):
    weights, here = tmp_path / "w.safetensors", {"device": "cpu", "workers": 0}
    eclad.train(MODEL_FILE, patches, out=weights, size=32, epochs=1, device="cpu", seed=3)
    run = eclad.extract(MODEL_FILE, patches, weights=weights, out=tmp_path / "r.zarr", **here)
    new = eclad.repair(
        run, remove="frame", model=MODEL_FILE, steps=1, out=tmp_path / "a.pt", **here
    )
    record = WeightsFile.read(new.weights).record
    assert record.repaired_on and set(record.repaired_on) < set(record.trained_on)


@pytest.mark.slow
def test_delivered_weights_stay_if_a_stricter_proof_fails(repair, tmp_path):
    delivered = repair(remove=0).weights
    content = delivered.read_bytes()
    (policy := tmp_path / "policy.toml").write_text("[limits]\nmin_units = 99\nfirst_pairs = 99")
    again = repair(remove=0, policy=policy)
    assert again.failed and again.weights != delivered and delivered.read_bytes() == content


def test_it_reads_only_what_it_can_use_and_fails_if_nothing_was_learned(
    repair, without_training, monkeypatch
):
    monkeypatch.setattr("eclad_rapids.repairs.division._MAX_HELD_OUT", 10)
    sizes, read_many = [], ImageFiles.read_many
    monkeypatch.setattr(
        ImageFiles, "read_many", lambda s, i, d: (sizes.append(len(i)), read_many(s, i, d))[1]
    )
    result = repair(remove=0, steps=2)
    assert 2 * 24 - 10 <= len(without_training) < 70
    assert max(sizes) < 140
    assert result.failed and result.check.outcome == "shortcut"
    assert result.reliance["after"].tolist() == result.reliance["before"].tolist() == [1, 1]


@pytest.mark.slow
def test_an_interrupted_repair_goes_on_and_other_files_stay(repair, tagged, tmp_path, monkeypatch):
    def interrupt(*_arguments):
        raise KeyboardInterrupt

    repair(remove=0, steps=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("eclad_rapids.api.repair.check_again", interrupt)
        repair(remove=0, overwrite=True)
    instead_of_training(monkeypatch, interrupt)
    assert repair(remove=0).outcome == "repaired"
    with pytest.raises(InputError, match="add --overwrite"):
        repair(remove=0, seed=1)
    (tmp_path / "notes.pt").write_text("mine")
    with pytest.raises(InputError, match="add --overwrite"):
        repair(remove=0, out=tmp_path / "notes.pt")
    with pytest.raises(InputError, match="holds the old weights"):
        repair(remove=0, model=Learner(), out=tagged / "old.safetensors", overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to remove"),
        ({"remove": 99}, "has no concept '99'"),
        ({"remove": "frme"}, "Did you mean frame"),
        ({"remove": "padding"}, "No edit of the images can remove 'padding'"),
        ({"remove": 0, "out": "fixed.onnx"}, "--out must be a file that ends in"),
        ({"remove": 0, "group": "lot"}, "must be grouped by 'lot'"),
        ({"remove": 0, "model": None}, "Name it yourself with --model"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(repair, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        repair(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("clean_fresh_check")
def test_flagged_follows_the_review(checked_scenes, copy_of, red_run, tmp_path):
    options = QUICK | {"flagged": True, "out": tmp_path / "a.pt", "steps": 1}
    options["train"] = checked_scenes / "images"
    with pytest.raises(InputError, match="has no audit"):
        eclad.repair(red_run, **options)
    run, model = copy_of(checked_scenes / "flaw.zarr"), scenes.reads_red()
    with pytest.raises(InputError, match="that a repair can remove is a shortcut"):
        eclad.repair(run, model=model, **options)
    eclad.review(run, name={0: "flaw"}, unexpected=["flaw", "lighting"], reviewer="QA")
    assert eclad.repair(run, model=model, **options).removed == (0, "lighting")


@pytest.mark.usefixtures("clean_fresh_check")
def test_a_cheap_method_that_suffices_spares_the_fine_tuning(repair, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "fine_tune", None)
    monkeypatch.setattr(choice, "_CHEAP_SHORTFALL", 0.15)  # The tag's edit covers some flaws.
    result = repair(remove=0, steps=None, learning_rate=None)
    assert result.outcome == "repaired" and result.method != "fine-tuning"
    assert true_accuracy(result.weights, tmp_path, "tag") >= 0.9


@pytest.mark.usefixtures("clean_fresh_check")
@pytest.mark.parametrize(
    ("cheap", "tuned", "rounds_kept", "rounds_run"),
    [
        ((0.5, 0.8), [(0.49, 0.8)], 0, 1),
        ((0.5, 0.8), [(0.2, 0.9)], 1, 1),
        ((1.0, 0.5), [(1.0, 0.5), (0.6, 0.7), (0.8, 0.6)], 2, 3),
    ],
)
def test_the_validation_chooses(repair, monkeypatch, cheap, tuned, rounds_kept, rounds_run):
    """An attempt is a loss and a worst group. Each round adds 1 to a bias."""
    scores, trained_on, validated_on = iter(tuned), [], []

    def fine_tune(_session, job, state, _turn):
        trained_on.append(job.extra[0].images.positions)
        return state | {"head.bias": state["head.bias"] + 1}

    def validated(_module, lesson, *_rest):
        validated_on.append(lesson.images.positions)
        return Attempt("fine-tuning", *next(scores))

    monkeypatch.setattr(choice, "refitted", lambda old, *_: (old, [Attempt("projection", *cheap)]))
    monkeypatch.setattr(choice, "fine_tune", fine_tune)
    monkeypatch.setattr(choice, "_validated", validated)
    result = repair(remove=0, steps=None, learning_rate=None)
    assert load_file(result.weights)["head.bias"].tolist() == [rounds_kept] * 2
    assert len(trained_on) == rounds_run and not np.isin(validated_on[0], trained_on[0]).any()
    assert len(trained_on[0]) + len(validated_on[0]) == 140 - result._answers.n_images


@pytest.mark.slow
@pytest.mark.usefixtures("clean_fresh_check")
def test_several_workers_take_the_steps_of_one(repair, tmp_path):
    options = {"remove": 0, "steps": 6, "batch_size": 7}
    alone = load_file(repair(**options, out=tmp_path / "a.safetensors").weights)
    torch.testing.assert_close(
        load_file(repair(**options, workers=2).weights), alone, atol=1e-3, rtol=0
    )
    assert alone["head.weight"][0, 0] < 3.5 and not list(tmp_path.glob(".*workers*"))


@pytest.mark.slow
def test_a_shortage_of_memory_changes_no_step(repair, tmp_path, monkeypatch):
    expected = load_file(repair(remove=0, steps=3, out=tmp_path / "a.safetensors").weights)
    run_for_logits = logits.run_for_logits

    def cramped(location, module, inputs):
        if len(inputs) > 6 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return run_for_logits(location, module, inputs)

    monkeypatch.setattr(logits, "run_for_logits", cramped)
    torch.testing.assert_close(load_file(repair(remove=0, steps=3).weights), expected)


@pytest.mark.slow
@pytest.mark.parametrize("where", REAL_AND_SIMULATED)
def test_a_gpu_gives_the_cpus_repair(repair, repaired, where):
    result = repair(flagged=True, device=where)
    assert (result.outcome, result.removed) == ("repaired", (0,))
    weights = map(load_file, (result.weights, repaired.weights))
    torch.testing.assert_close(*weights, rtol=0.05, atol=0.05)


def test_the_intervals_are_the_published_ones():
    def images(*counts):
        return np.repeat([True, False] * (len(counts) // 2), counts)

    assert share_interval(images(81, 182), np.arange(263))[1:] == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )  # Newcombe (1998), table 2
    assert share_interval(images(8, 0), np.arange(8) // 2) == share_interval(
        images(4, 0), np.arange(4)
    )
    rng = np.random.default_rng(0)
    pairs = rng.random((1000, 2, 25)) < np.array([0.95, 0.8])[:, None]
    found = np.array([difference_interval(*pair, np.arange(25)) for pair in pairs])
    assert 0.93 < ((found[:, 1] <= 0.15) & (found[:, 2] >= 0.15)).mean() < 0.99


def test_compare_names_the_lost_tag(tagged, repaired, copy_of, tmp_path):
    before = eclad.review(copy_of(tagged / "run.zarr"), name={0: "tag"}, reviewer="QA")
    runs = (before.path, copy_of(repaired.check.run.path).path)
    document = eclad_json("compare", *runs, "--out", tmp_path / "out", "--fail-on", "worse")
    assert (document["outcome"], document["safer"]) == ("better", "b")
    assert [row["name"] for row in document["concepts"] if row["status"] == "lost"] == ["tag"]
    backwards = eclad_cli("compare", *runs[::-1], "--out", tmp_path / "out", "--fail-on", "worse")
    assert backwards.exit_code == 1 and "A new shortcut" in backwards.stdout
