import json

import numpy as np
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.synthetic.scenes import SCENES
from tests.helpers import eclad_json, snapshot


def load(root, part, name):
    return np.stack([Image.open(path) for path in sorted((root / part / name).iterdir())])


@pytest.mark.parametrize("dataset", SCENES)
@pytest.mark.slow_after(2)
def test_classes_differ_only_inside_the_important_masks(tmp_path, dataset):
    eclad_json("synth", dataset, "--out", tmp_path, "--per-class", 7)
    primitives = json.loads((tmp_path / "primitives.json").read_text())["primitives"]
    important = [entry["number"] for entry in primitives if entry["important"]]
    images, maps = (
        np.stack([load(tmp_path, part, name) for name in SCENES[dataset].classes])
        for part in ("train", "components")
    )
    assert images.shape == (2, 7, 224, 224, 3)
    assert np.unique(maps).tolist() == [entry["number"] for entry in primitives]
    marked = np.isin(maps, important)
    differs = (images[0] != images[1]).any(axis=-1)
    assert marked.any(axis=(2, 3)).all()
    assert not (differs & ~marked.any(axis=0)).any()
    assert differs[marked[0] != marked[1]].all()
    assert differs.any(axis=(1, 2)).all()
    for entry in primitives[:-1]:
        if not entry["important"]:
            np.testing.assert_array_equal(*(maps == entry["number"]))


def test_the_big_letter_is_100_pixels_high_and_the_small_40(tmp_path):
    eclad.synthesize("BigSmall", tmp_path, per_class=1)
    for name, number, height in (("big", 1, 100), ("small", 2, 40)):
        assert (load(tmp_path, "components", name)[0] == number).any(axis=1).sum() == height


def test_seeds(tmp_path):
    def drawn(folder, **options):
        eclad.synthesize("ABplus", tmp_path / folder, size=48, **options)
        return load(tmp_path / folder, "train", "A")

    first = drawn("a", per_class=2)
    np.testing.assert_array_equal(first, drawn("b", per_class=3)[:2])
    assert (first != drawn("c", per_class=2, seed=1)).mean() > 0.5
    before = snapshot(tmp_path)
    drawn("a", per_class=2)
    with pytest.raises(InputError, match="something else"):
        drawn("a", per_class=2, seed=1)
    assert snapshot(tmp_path) == before


def test_photographs_replace_materials(tmp_path, caplog):
    (tmp_path / "photos" / "cotton").mkdir(parents=True)
    Image.new("RGB", (30, 20), (1, 2, 3)).save(tmp_path / "photos" / "cotton" / "x.png")
    eclad.synthesize("AB", tmp_path / "AB", per_class=2, textures=tmp_path / "photos")
    images, maps = (load(tmp_path / "AB", part, "A") for part in ("train", "components"))
    np.testing.assert_array_equal((images == (1, 2, 3)).all(axis=-1), maps == 3)
    assert "cork, so that material is generated" in caplog.text
    with pytest.raises(InputError, match="named after materials"):
        eclad.synthesize("AB", tmp_path / "other", textures=tmp_path / "AB")
