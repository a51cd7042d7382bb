"""`check` on models whose reasons are known by construction."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.experiments import rounds
from eclad_rapids.experiments.edits import EDITS
from tests.helpers import eclad_cli, snapshot
from tests.scenes import OPTIONS, SIDE, Reader, write_scenes

ASPECTS = ("frame", "lighting", "histogram", "colour", "texture", "grain")
FLAGS = ("--size", SIDE, "--layers", "seen,fine,coarse", "--mean", 0.5, "--std", 0.25)
FLAGS += ("--device", "cpu", "--workers", 0)


def checked(tmp_path, what, data, **options):
    return eclad.check(Reader(what), data, out=tmp_path / "run.zarr", **OPTIONS | options)


def outcomes(result):
    return {check["kind"]: check["outcome"] for check in reversed(result.checks)}


@pytest.mark.parametrize(
    ("cue", "what", "kind"),
    [
        ("surround", "surround", "frame"),
        ("vignette", "vignette", "lighting"),
        ("contrast", "contrast", "histogram"),
        ("cast", "cast", "colour"),
        ("noise", "noise", "texture"),
        ("blocks", "blocks", "texture"),
        ("watermark", "watermark", "pattern"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_global_cue_is_named_only_for_the_model_that_reads_it(tmp_path, cue, what, kind):
    data = write_scenes(tmp_path, cue, per_class=16)
    result = checked(tmp_path, what, data)
    assert result.run.accuracy > 0.95
    assert (result.outcome, result.checks[0]["kind"]) == ("shortcut", kind)
    assert kind in result.verdict
    # The same images, and a model that goes by the flaw.
    assert checked(tmp_path, "red", data, overwrite=True).outcome == "none-found"


@pytest.mark.parametrize(
    ("cue", "signs"),
    [("tag", ["same place", "at the edge", "same pixels"]), ("sticker", ["same pixels"])],
)
@pytest.mark.slow_after(1)
def test_a_local_cue_is_named_with_its_signs(tmp_path, cue, signs, open_page):
    result = checked(tmp_path, "blue", write_scenes(tmp_path, cue))
    first = result.checks[0]
    assert (result.outcome, first["kind"], first["figures"]["signs"]) == (
        "shortcut",
        "artefact",
        signs,
    )
    name = {"tag": "a blue tag in the top left corner", "sticker": "a small blue patch"}[cue]
    assert f"shortcut: {name}" in result.verdict
    assert [cause["outcome"] for cause in result.causes].count("shortcut") == 1
    page = open_page(eclad.write_report(result.run))
    assert page.inner_text("#headline") == result.verdict
    assert page.locator(".cause.shortcut .finding").first.locator("img").count() == 6


@pytest.mark.slow_after(1)
def test_a_flaw_that_may_lie_anywhere_is_no_shortcut(tmp_path, device_name):
    result = checked(tmp_path, "red", write_scenes(tmp_path), device=device_name)
    assert result.outcome == "none-found"
    found = outcomes(result)
    assert {found[kind] for kind in (*ASPECTS[:-1], "pattern", "artefact", "padding", "twins")} == {
        "none-found"
    }
    assert {found[kind] for kind in ("masks", "twin-splits", "scope")} == {"untested"}
    assert not re.search(
        "safe|trust", " ".join([result.verdict, result.next_step, *result.findings])
    )


def test_a_flaw_that_is_always_in_the_middle_is_a_doubt(tmp_path):
    result = checked(tmp_path, "red", write_scenes(tmp_path, central=True))
    assert (result.outcome, result.checks[0]["figures"]["signs"]) == ("doubt", ["same place"])


def test_padding_and_zoom_sway_a_model_that_reads_the_border(tmp_path):
    result = checked(tmp_path, "border", write_scenes(tmp_path, "border", per_class=8))
    found = {c["classes"][0]: c for c in result.checks if c["kind"] == "zoom"}
    figures = {"images": 8, "flips": 1, "sham_flips": 0, "class": "flawed"}
    assert (found["flawed"]["outcome"], found["flawed"]["figures"]) == ("doubt", figures)
    assert found["sound"]["outcome"] == "none-found"


def test_too_few_images_are_a_doubt_and_not_a_pass(tmp_path):
    result = checked(tmp_path, "cast", write_scenes(tmp_path, "cast", per_class=3))
    assert (result.outcome, outcomes(result)["whole-image"]) == ("doubt", "doubt")
    assert outcomes(result)["predictors"] == "untested"


def test_copies_of_one_image_are_no_experiment(tmp_path):
    data = write_scenes(tmp_path, per_class=1)
    for file in list(data.rglob("*.png")):
        for copy in range(10):
            shutil.copy(file, file.with_stem(f"copy{copy}"))
    result = checked(tmp_path, "red", data)
    assert (result.outcome, outcomes(result)["whole-image"]) == ("doubt", "doubt")


@pytest.mark.parametrize("lots", [(4, 6), (6, 4), (3, 3)])
@pytest.mark.slow_after(1)
def test_few_groups_in_one_class_do_not_hide_a_shortcut(tmp_path, lots):
    files = sorted(write_scenes(tmp_path, "cast", per_class=12).rglob("*.png"))
    rows = [(f, f.parent.name, f"{i // 12}-{i % lots[i // 12]}") for i, f in enumerate(files)]
    pd.DataFrame(rows, columns=["path", "label", "lot"]).to_csv(tmp_path / "list.csv", index=False)
    found = outcomes(checked(tmp_path, "cast", tmp_path / "list.csv", group="lot"))
    expected = ("shortcut", None) if max(lots) >= 5 else (None, "doubt")
    assert (found.get("colour"), found.get("whole-image")) == expected


def test_a_warning_that_is_not_about_accuracy_is_only_noted(tmp_path):
    data = write_scenes(tmp_path, per_class=12)
    (data / "sound" / "broken.png").write_bytes(b"no image")
    result = checked(tmp_path, "red", data, skip_unreadable=True)
    assert (result.outcome, outcomes(result)["cautions"]) == ("none-found", "note")


def test_the_terminal_the_json_and_python_agree_and_fail_on_gates(tmp_path):
    data, store = write_scenes(tmp_path, "tag", per_class=12), tmp_path / "run.zarr"
    command = ("check", data, "--model", "tests/scenes.py:reads_blue", "--out", store, *FLAGS)
    shown = eclad_cli(*command)
    assert shown.exit_code == 0
    gated = eclad_cli(*command, "--fail-on", "shortcut", "--json")
    assert gated.exit_code == 1 and "already holds this audit" in gated.stderr
    document, result = json.loads(gated.stdout), eclad.read_audit(store)
    assert (document["outcome"], document["failed"], result.failed) == ("shortcut", True, True)
    assert document["checks"] == result.checks
    assert [check["text"] for check in document["checks"]] == result.findings
    assert [check["text"] for check in result.checks] == result.findings
    for check in result.checks:
        assert re.search(f"^{check['outcome']} +{re.escape(check['text'])}", shown.stdout, re.M)
    assert f"Verdict: {result.verdict}" in shown.stdout and store.with_suffix(".html").is_file()


@pytest.mark.parametrize(
    ("central", "failures"), [(False, [False, False]), (True, [False, True])], ids=["none", "doubt"]
)
@pytest.mark.slow_after(1)
def test_each_gate_fails_from_its_own_outcome_on(tmp_path, central, failures):
    data = write_scenes(tmp_path, central=central)
    gated = (checked(tmp_path, "red", data, fail_on=level) for level in ("shortcut", "doubt"))
    assert [result.failed for result in gated] == failures


def test_an_interrupted_check_repeats_no_finished_trial(tmp_path, monkeypatch):
    data, run_task, done = write_scenes(tmp_path, per_class=8), rounds._run_and_record, []

    def watched(worker, task, pairs, journal, name):
        if len(done) == stop_at:
            raise KeyboardInterrupt
        done.append(name)
        return run_task(worker, task, pairs, journal, name)

    monkeypatch.setattr(rounds, "_run_and_record", watched)
    stop_at = 5
    with pytest.raises(KeyboardInterrupt):
        checked(tmp_path, "red", data)
    assert any(name.startswith("run_trials") for name in done)
    labels, stop_at = snapshot(tmp_path / "run.zarr" / "labels"), None
    resumed = checked(tmp_path, "red", data)
    assert len(done) == len(set(done)) > 5
    assert snapshot(tmp_path / "run.zarr" / "labels") == labels
    assert not list(tmp_path.glob(".*trials"))
    checks, trials = resumed.checks, resumed.trials
    fresh = checked(tmp_path, "red", data, overwrite=True)
    assert fresh.checks == checks
    pd.testing.assert_frame_equal(fresh.trials, trials)


def test_mistakes_about_masks_are_refused_before_any_work(tmp_path):
    data = write_scenes(tmp_path, per_class=2)
    with pytest.raises(InputError, match="is not a folder"):
        checked(tmp_path, "red", data, masks=tmp_path / "nowhere")
    with pytest.raises(InputError, match="--ignore-masks"):
        checked(tmp_path, "red", data, masks=tmp_path / "masks", ignore_masks=True)
    assert not (tmp_path / "run.zarr").exists()


@pytest.mark.slow
def test_workers_give_the_same_checks(tmp_path):
    data = write_scenes(tmp_path, "tag", per_class=12)
    options = {"masks": tmp_path / "masks", "batch_size": 4, "overwrite": True}
    here, there = (
        pd.json_normalize(
            eclad.check(
                "tests/scenes.py:reads_blue",
                data,
                out=tmp_path / "run.zarr",
                **OPTIONS | options | {"workers": workers},
            ).checks
        )
        for workers in (0, 2)
    )
    pd.testing.assert_frame_equal(here, there, atol=1e-4)


@pytest.mark.parametrize("aspect", ASPECTS)
def test_an_aspect_moves_no_small_thing(tmp_path, aspect):
    files = sorted(write_scenes(tmp_path, per_class=4, central=True).rglob("*.png"))
    flawed, sound = torch.tensor(np.stack([Image.open(file) for file in files])).float().chunk(2)
    if aspect != "grain":  # That is laid out in another order.
        torch.testing.assert_close(EDITS[aspect].give(flawed, flawed), flawed, atol=0.05, rtol=0)

    def red_pixels(images):
        return (images[..., 0] - images[..., 1] > 100).sum(dim=(1, 2))

    assert (red_pixels(EDITS[aspect].give(flawed, sound)) >= 0.9 * red_pixels(flawed)).all()
    assert not red_pixels(EDITS[aspect].give(sound, flawed)).any()


def test_grain_moves_but_the_edges_of_a_busy_image_stay():
    generator = torch.Generator().manual_seed(0)
    squares = torch.rand(2, 16, 16, 3, generator=generator).mul(255)
    busy = squares.repeat_interleave(4, dim=1).repeat_interleave(4, dim=2)
    assert (EDITS["grain"].give(busy, busy.flip(0)) - busy).std() < 2

    plain = torch.full_like(busy, 128)
    noisy = plain + 5 * torch.randn(plain.shape, generator=generator)
    assert EDITS["grain"].give(plain, noisy).std() > 4
    assert EDITS["grain"].give(noisy, plain).std() < 2.5
