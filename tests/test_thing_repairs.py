"""Repairing a model that goes by a companion, its scenery or a suspect, and comparing it."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from tests.helpers import eclad_cli
from tests.picture_book import COLOURS, OPTIONS, Looker, _likeness, write_book

pytestmark = pytest.mark.slow

HERE = {"device": "cpu", "workers": 0}


class Weigher(nn.Module):
    """Weighs how much of each colour there is, and starts with only one."""

    def __init__(self, what, level):
        super().__init__()
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.head = nn.Linear(len(COLOURS), 2).requires_grad_(False)
        self.head.weight.zero_()[:, list(COLOURS).index(what)] = torch.tensor([4, -4]) / level
        self.head.bias.copy_(torch.tensor([-4, 4]))

    def forward(self, x):
        return self.head(self.coarse(self.fine(self.seen(_likeness(x)))).mean((2, 3)))


def accuracy(model, folder, weights=None):
    if weights:
        model = Weigher("a ball", 1)
        model.load_state_dict(load_file(weights))
    files = sorted(folder.glob("*/*.png"))
    inputs = torch.tensor(np.array([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    return np.mean(model(inputs).argmax(dim=1).numpy() == [f.parent.name == "lemon" for f in files])


def write_others(root, **leans):
    """Write images that no run has, by mirroring the book's."""
    for file in write_book(root, **leans).glob("*/*.png"):
        Image.open(file).transpose(Image.Transpose.TRANSPOSE).save(file)
    return root


CASES = {
    "part-ball:apple": (("a ball", 0.012), "balls", (5 / 6, 1 / 12)),
    "part-sea:lemon": (("a forest", 0.35), "grounds", (11 / 12, 1 / 12)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, by_colour, tmp_path_factory):
    (looks_at, option, shares), root = CASES[request.param], tmp_path_factory.mktemp("things")
    model, test = Weigher(*looks_at), write_book(root / "test", **{option: shares})
    write_others(root / "train", per_class=48, **{option: shares})
    write_others(root / "reversed", **{option: (0, 1)})
    run = eclad.check(model, test, out=root / "run.zarr", **by_colour).run
    options = {"train": root / "train", "test": test, "references": by_colour["references"]}
    result = eclad.repair(
        run, flagged=True, model=model, out=root / "new.safetensors", **options, **HERE
    )
    return request.param, root, model, result


def test_a_thing_is_found_in_other_images_and_removed(case):
    cause, root, model, result = case
    assert accuracy(model, root / "reversed") == 0
    assert accuracy(None, root / "reversed", result.weights) >= 0.95
    assert (result.removed, result.outcome) == ((cause,), "repaired")
    assert result.reliance["before"].min() > 0.8 and result.reliance["after"].max() < 0.1
    assert cause.partition(":")[0] in set(result.check.trials["edit"])


def test_the_rare_groups_are_those_in_which_the_old_model_fails(case, tmp_path):
    _, _, model, result = case
    groups = result.groups.set_index(["class", "has_it"])
    assert groups["before"].tolist() == [1, 0, 0, 1] and (groups["after"] == 1).all()
    rare = pd.read_csv(result.rare_groups)
    in_training = sum(each["images"] for each in result.to_collect)
    assert rare["split"].value_counts().to_dict() == {"train": in_training, "test": in_training / 2}
    assert (
        eclad.extract(model, result.rare_groups, out=tmp_path / "r.zarr", **OPTIONS).accuracy == 0
    )


def test_compare_names_the_safer_of_several_and_what_they_share(case, by_colour, tmp_path):
    _, root, model, result = case
    old, new = root / "run.zarr", result.check.run.path
    twin = eclad.check(model, root / "test", seed=1, out=tmp_path / "twin.zarr", **by_colour).run
    alike = eclad.compare(old, twin, out=tmp_path / "alike")
    assert (
        alike.safer is None and f"Both share a weakness: {alike.causes['name'][0]}" in alike.verdict
    )
    three = eclad.compare(old, twin, [new], out=tmp_path / "three")
    row = three.causes.iloc[0]
    assert three.safer == "c" and row["is_shared"] and row["name"] not in three.verdict
    assert row["outcome_a"] == row["outcome_b"] == "shortcut"
    assert row["outcome_c"] in ("none-found", "note")
    printed = eclad_cli("compare", new, old, twin.path, "--out", tmp_path / "cli").stdout
    assert "Run a (new-check.zarr) is safer." in printed and "Run c (twin.zarr)" in printed
    with pytest.raises(InputError, match="take two runs"):
        eclad.compare(old, twin, [new], fail_on="worse")
    # This one has no shortcut, since it always says "lemon".
    blind = eclad.check(Looker("apple", 9), root / "test", out=tmp_path / "blind.zarr", **by_colour)
    assert eclad.compare(old, blind.run, out=tmp_path / "blind").safer != "b"


def test_counterfactuals_even_a_thing_out(case, by_colour):
    cause, root, model, _ = case
    arguments, options = (root / "run.zarr", root / "train"), {"remove": cause, "model": model}
    with pytest.raises(InputError, match="needs the reference networks"):
        eclad.Counterfactuals(*arguments, references="none", **options)
    items = eclad.Counterfactuals(*arguments, references=by_colour["references"], **options)
    torch.manual_seed(0)
    inputs, labels = next(iter(torch.utils.data.DataLoader(items, len(items))))
    assert (model(inputs).argmax(dim=1) == labels).float().mean() == pytest.approx(0.5, abs=0.15)
    assert (Looker("apple")(inputs).argmax(dim=1) == labels).float().mean() > 0.9


def add_ball(picture):
    ImageDraw.Draw(picture).circle((10, 50), 8, COLOURS["a ball"])
    return picture


def test_a_suspect_that_no_image_has_is_removed_by_its_own_edit(tmp_path):
    model, data = Weigher("apple", 0.04), write_book(tmp_path / "train", per_class=80)
    model.head.weight[:, list(COLOURS).index("a ball")] = torch.tensor([400, -400])
    suspect, out = {"ball": add_ball}, tmp_path / "new.safetensors"
    run = eclad.check(model, data, suspect=suspect, out=tmp_path / "run.zarr", **OPTIONS).run
    with pytest.raises(InputError, match="Give it again with --suspect"):
        eclad.repair(run, remove="suspect-ball", model=model, out=out, **HERE)
    result = eclad.repair(run, remove="suspect-ball", suspect=suspect, model=model, out=out, **HERE)
    assert result.outcome == "repaired"
    with_balls = write_others(tmp_path / "balls", balls=(1, 1))
    assert (accuracy(model, with_balls), accuracy(None, with_balls, out)) == (0.5, 1)
