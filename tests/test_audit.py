import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import median_abs_deviation
from torch import nn
from torchvision.datasets import ImageFolder

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.lads import importance
from eclad_rapids.sources.preprocessing import normalise
from tests import oracle
from tests.helpers import (
    assert_close,
    dense_reference,
    eclad_cli,
    eclad_json,
    red_detector,
    tiny_net,
    write_patches,
)
from tests.page_checks import assert_sound

RED = {"layers": ["1", "2"], "n_concepts": 3}
TAG = (slice(0, 6), slice(0, 6))


def write_masks(data, colour):
    for path in data.rglob("*.png"):
        mask = data.parent / "ground_truth" / path.relative_to(data)
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(path))[..., colour] == 230).save(mask)


def spot_net():
    convolutions = (nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
    return nn.Sequential(*convolutions, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))


def write_spots(root, *, tagged):
    """A faint spot marks the flawed parts. So may a glaring tag in a corner."""
    rng = np.random.default_rng(0)
    for name, index in [(name, index) for name in ("flawed", "sound") for index in range(40)]:
        pixels, mask = rng.integers(115, 135, (32, 32, 3), np.uint8), np.zeros((32, 32), bool)
        y, x = rng.integers(14, 26, 2)
        if name == "flawed":
            mask[y : y + 5, x : x + 5] = True
            pixels[mask] -= np.array([0, 40, 0], np.uint8)
            pixels[TAG] = 255 if tagged else pixels[TAG]
        for folder, values in (("images", pixels), ("ground_truth", mask)):
            (root / folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / folder / name / f"{index}.png")
    return root / "images"


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.slow
def test_a_model_trained_with_a_tag_fails_and_one_without_passes(extract, tmp_path, tagged):
    model, weights = f"{__file__}:spot_net", tmp_path / "w.safetensors"
    data = write_spots(tmp_path, tagged=tagged)
    how = {"size": 32, "epochs": 40, "batch_size": 8, "turns": False, "device": "cpu"}
    assert eclad.train(model, data, out=weights, **how).held_out_accuracy == 1
    run = extract(model, data, weights=weights, layers=["1", "3"])
    result = eclad_cli("audit", run.path, "--model", model, "--fail-above", 0.5, "--seeds", 0)
    assert result.exit_code == tagged
    assert ("relies on a shortcut" in result.stdout) == tagged
    if tagged:
        first = eclad.read_audit(run).shortcuts.loc["flawed", "concepts"][0]
        region = run.read("labels") == first
        assert region[:40, :9, :9].sum() > 0.9 * region.sum()


@pytest.mark.slow_after(1)
def test_the_share_outside_is_the_oracles(extract, own_patches, device_name):
    write_masks(own_patches, 2)
    run = extract(data=own_patches)
    result = eclad.audit(run, model=tiny_net(), margin=0, seeds=0, device=device_name, workers=0)
    lads, gradients = dense_reference(run, tiny_net(), own_patches)
    margin = oracle.sensitivities(lads, gradients[1] - gradients[0]).numpy()[6:]
    floors = [np.median(m) + 3 * median_abs_deviation(m, axis=None) for m in margin]
    evidence = (margin - np.array(floors)[:, None, None]).clip(0)
    files = sorted((own_patches.parent / "ground_truth" / "red").iterdir())
    outside = ~np.stack([Image.open(file) for file in files])
    row = result.shortcuts.loc["red"]
    assert row["evidence_outside"] == pytest.approx(evidence[outside].sum() / evidence.sum(), 1e-3)
    assert row["area_outside"] == pytest.approx(15 / 16)


def test_a_known_model(extract, own_patches, open_page):
    write_masks(own_patches, 0)
    run = extract(red_detector(), own_patches, **RED)
    result = eclad.audit(run, model=red_detector(), fail_above=0.01, device="cpu")
    assert not result.failed
    top, *others = (row for _, row in result.concepts.iterrows())
    # Without its patch, a red image is a plain one, whose log-odds are -2.
    pixels = torch.from_numpy(np.array(Image.open(own_patches / "red/000.png")))[None]
    logits = red_detector()(normalise(run._stored.plan.preprocessing, pixels))[0].detach()
    assert top["removal"] == pytest.approx(float(logits[1] - logits[0] + 2), 0.01)
    assert top["random_removal"] < 0.3 * top["removal"]
    assert max(row["removal"] for row in others) < 0.01
    assert (top["high"], top["stability"]) == (1, 1)
    page = open_page(eclad.write_report(run))
    assert result.verdict in page.inner_text("main > h1 + #verdict")
    assert {c["outcome"] for c in result.checks if c["kind"] == "masks"} == {"none-found"}
    assert page.locator("#shortcuts img").count() == 12
    eclad.open_run(run.path).verify()
    assert [p.name for p in run.path.parent.glob(".seeds*")] == []


def lots(root, text=lambda path, index: f"L{index}"):
    paths = sorted(root.rglob("*.png"))
    rows = [f"{p},{p.parent.name},{text(p, int(p.stem))}" for p in paths]
    (root.parent / "lots.csv").write_text("\n".join(["path,label,lot", *rows]))
    return root.parent / "lots.csv"


def test_intervals_match_a_plain_bootstrap_and_widen_for_copies(extract, tmp_path):
    data = write_patches(tmp_path / "copies", per_class=8)
    for path in list(data.rglob("*.png")):
        for copy in range(1, 6):
            shutil.copy(path, path.with_name(f"{copy}{path.name}"))
    run = extract(data=lots(data, lambda path, index: f"{path.parent.name}{index % 1000}"))
    options = {"model": tiny_net(), "seeds": 0, "max_per_class": 1, "device": "cpu"}
    by_image, by_lot = (eclad.audit(run, group=g, **options).concepts for g in (None, "lot"))
    arrays = [run.read(name) for name in ("sensitivity_sum", "pixel_count")]
    arrays.append(np.eye(2, dtype=bool)[run.read("image_class")])
    resampled = [
        importance.relative_importance(
            importance.contrastive_sensitivity(
                importance.class_totals(*(a[rows] for a in arrays)), arrays[1][rows].sum(axis=0)
            )
        )
        for rows in np.random.default_rng(0).integers(96, size=(1000, 96))
    ]
    low, high = np.quantile(np.abs(resampled), [0.025, 0.975], axis=0)
    widths = [(table["high"] - table["low"]).sort_index() for table in (by_image, by_lot)]
    assert_close(widths[0], high - low, 0.25)
    assert widths[1].sum() > 1.7 * widths[0].sum()


def test_errors_and_confounders(extract, tmp_path, open_page):
    data = write_patches(tmp_path / "mixed", per_class=12)
    for index in range(4):
        (data / f"red/{index:03d}.png").rename(data / f"plain/{100 + index}.png")
    odd = "<img src=x onerror=alert(1)>"
    run = extract(red_detector(), lots(data, lambda _, i: odd if i >= 100 else i % 2), **RED)
    result, red = eclad.audit(run, model=red_detector(), seeds=0), run.concepts.index[0]
    assert result.errors["name"].tolist() == [f"plain/{100 + index}.png" for index in range(4)]
    assert set(result.errors["concept"]) == {red}
    assert set(result.errors["predicted_name"]) == {"red"}
    assert result.errors["confidence"].between(0.5, 1).all()
    assert result.concepts.loc[red, "errors"] == 4
    assert result.area_by("lot").loc[odd, red] == pytest.approx(1 / 16, abs=0.01)
    found = result.confounders.set_index("concept").loc[red]
    assert (found["column"], found["significant"], found["explained"] > 0.95) == ("lot", True, True)
    page = open_page(eclad.write_report(run))
    assert odd in page.inner_text(".confounder")
    assert "“lot” explains" in page.text_content("#verdict")
    assert_sound(page)


@pytest.mark.slow
def test_moved_images_and_datasets(extract, own_patches, tmp_path):
    run = extract(f"{__file__}:tiny_net", own_patches)
    command = ("audit", run.path, "--model", f"{__file__}:tiny_net", "--seeds", 1, "--no-report")
    moved = own_patches.rename(tmp_path / "moved")
    assert "--data" in eclad_cli(*command).stderr
    expected = pd.DataFrame(eclad_json(*command, "--data", moved)["concepts"])
    from_dataset = extract(data=ImageFolder(moved))
    result = eclad.audit(from_dataset, model=tiny_net(), data=ImageFolder(moved), seeds=1)
    assert_close(result.concepts["high"], expected["high"], 1e-3)
    pd.testing.assert_frame_equal(result.trials, eclad.read_audit(run).trials, atol=1e-4)
    assert len(result.trials)
    shutil.copy(moved / "red/000.png", moved / "red/001.png")
    assert "red/001.png changed since the run" in eclad_cli(*command, "--data", moved).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_above": 0.5}, "There is no mask"),
        ({"fail_above": 50}, "a share"),
        ({"group": "lot"}, "Extract from a manifest"),
        ({"model": tiny_net(seed=1)}, "weights differ"),
    ],
)
def test_refusals(extract, options, message):
    run = extract()
    with pytest.raises(InputError, match=message):
        eclad.audit(run, **{"model": tiny_net(), **options})
    assert eclad.read_audit(run) is None


def test_a_class_with_faint_evidence_is_named_and_not_judged(extract, own_patches):
    write_masks(own_patches, 2)  # the blue squares, which the model ignores
    run = extract(red_detector(), own_patches, **RED)
    result = eclad.audit(run, model=red_detector(), fail_above=0.5, seeds=0, device="cpu")
    assert result.failed
    assert result.shortcuts["judged"].to_dict() == {"plain": False, "red": True}
    assert "“plain” is too faint to judge" in eclad.write_report(run).read_text(encoding="utf-8")
