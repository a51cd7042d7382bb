"""Repairing a multi-label model and a regressor that read a blue square in place of the red."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import eclad_rapids as eclad
from tests.counted_things import COLOURS, OPTIONS, SIDE, SIZE, Squares, counts_of
from tests.helpers import instead_of_training
from tests.page_checks import assert_sound
from tests.simulated_gpu import REAL_AND_SIMULATED

pytestmark = pytest.mark.slow

QUICK = {"learning_rate": 0.1, "steps": 60, "last_layer": True, "device": "cpu", "workers": 0}


class Weigher(nn.Linear):
    def forward(self, cells):
        return super().forward(counts_of(cells) - 0.5)


def cheat():
    """Its first output goes by blue, and its second rightly by green."""
    model = Squares(Weigher(3, 2))
    with torch.no_grad():
        model.head.weight.copy_(torch.tensor([[0.0, 0, 4], [0, 4, 0]]))
        model.head.bias.zero_()
    return model


def draw(rng, counts):
    """Draw a blue square, and red and green things of the same area that no test takes for a tag.

    Those are ragged, lie anywhere but in the frame, and keep clear of the square.
    """
    pixels = rng.integers(110, 140, (SIZE, SIZE, 3), dtype=np.uint8)
    if counts["blue"]:
        pixels[:SIDE, :SIDE] = COLOURS["blue"]
    for colour, cell in zip(("red", "green"), rng.permutation([1, 2, 3]), strict=False):
        top, left = 8 + 16 * np.array(divmod(cell, 2)) + rng.integers(5, size=2)
        rows, columns = divmod(rng.permutation(12**2)[: counts[colour] * SIDE**2], 12)
        pixels[top + rows, left + columns] = COLOURS[colour]
    return pixels


def write_cued(root, task, count=120):
    """Draw images in which a blue square comes with the red one."""
    rng, rows = np.random.default_rng(0), []
    root.mkdir(exist_ok=True)
    for i in range(count):
        counts = {"red": i % 2, "green": i // 2 % 2, "blue": i % 2}
        Image.fromarray(draw(rng, counts)).save(root / f"{i:03d}.png")
        rows.append({"path": f"{i:03d}.png", "red": counts["red"], "green": counts["green"]})
    table = pd.DataFrame(rows)
    if task == "regression":
        table[["red", "green"]] = 4 * table[["red", "green"]] - 2
    table.to_csv(root / "labels.csv", index=False)
    return root / "labels.csv"


@pytest.fixture(scope="module", params=["multilabel", "regression"])
def cued(request, tmp_path_factory):
    """A checked run, and its concept that lies on the blue squares."""
    root = tmp_path_factory.mktemp(request.param)
    save_file(cheat().state_dict(), root / "old.safetensors")
    options = {"weights": root / "old.safetensors", "targets": "red,green", **OPTIONS}
    result = eclad.check(
        f"{__file__}:cheat",
        write_cued(root / "train", request.param),
        out=root / "run.zarr",
        **options,
    )
    table = result.run.concepts
    return result.run, int(table.index[table["evidence_for"].isin(["red", "higher red"])][0])


def repair(cued, out, **options):
    run, blue = cued
    return eclad.repair(run, remove=blue, model=f"{__file__}:cheat", out=out, **QUICK | options)


@pytest.mark.parametrize("where", ["cpu", *REAL_AND_SIMULATED])
def test_the_repaired_model_goes_by_red(cued, tmp_path, where, open_page):
    result = repair(cued, tmp_path / "fixed.safetensors", device=where)
    (red, _, blue), (_, green, _) = load_file(result.weights)["head.weight"]
    assert red > 3 and abs(blue) < 0.15 * red and green > 3
    assert result.outcome == "repaired", result.verdict
    reliance = result.reliance.set_index("class").iloc[0]
    assert reliance["before"] > 0.9 and reliance["after"] == 0
    assert result.check.run.task == cued[0].task
    assert_sound(page := open_page(eclad.write_report(result)))
    text = page.inner_text("body")
    assert ("accuracy" in text.lower()) == (cued[0].task == "multilabel")
    assert ("mean absolute error" in text) == (cued[0].task == "regression")


class Counts(nn.Module):
    def forward(self, cells):
        return counts_of(cells) - 0.5


def test_a_plain_last_layer_is_refitted(cued, tmp_path):
    model = Squares(nn.Sequential(Counts(), nn.Linear(3, 2)))
    model.head[1].load_state_dict(cheat().head.state_dict())
    data, out = write_cued(tmp_path / "train", cued[0].task, 80), tmp_path / "new.safetensors"
    options = {"targets": "red,green", "method": "evidence", **OPTIONS}
    run = eclad.extract(model, data, out=tmp_path / "run.zarr", **options)
    blue = int(run.concepts.index[run.concepts["evidence_for"].isin(["red", "higher red"])][0])
    here = {"device": "cpu", "workers": 0}
    result = eclad.repair(run, remove=blue, model=model, last_layer=True, out=out, **here)
    (red, _, blue), (_, green, _) = load_file(result.weights)["head.1.weight"]
    assert result.method != "fine-tuning" and red > 3 and abs(blue) < 0.15 * red and green > 3


def test_a_repair_that_changes_little_fails(cued, tmp_path):
    manifest = f"{cued[0].attributes['data']['root']}/labels.csv"
    test = pd.read_csv(manifest)[-40:]
    test.assign(path=cued[0].attributes["data"]["root"] + "/" + test["path"]).to_csv(
        tmp_path / "test.csv", index=False
    )
    options = {"learning_rate": 1e-4, "steps": 2, "train": manifest, "test": tmp_path / "test.csv"}
    result = repair(cued, tmp_path / "fixed.safetensors", **options)
    assert result.outcome == "nothing-else" and "On 40 unedited" in result.findings[0]


def test_a_regressor_that_is_still_shifted_is_not_repaired(cued, tmp_path, monkeypatch):
    """Each answer is on the right side of the mean, and only the values give it away."""

    def half_repair(module, *_):
        module.head.weight.data[0] = torch.tensor([3.4, 0, 0.6])

    instead_of_training(monkeypatch, half_repair)
    result = repair(cued, tmp_path / "fixed.safetensors")
    assert (result.reliance["after"] < 0.1).all()
    assert result.outcome == {"regression": "still-relies", "multilabel": "repaired"}[cued[0].task]


def test_counterfactuals_keep_their_rows_of_labels(cued):
    run, blue = cued
    items = eclad.Counterfactuals(run, remove=blue, device="cpu")
    np.testing.assert_array_equal([items[i][1] for i in range(8)], run.read("image_label")[:8])
