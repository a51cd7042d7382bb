import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.weights import WeightsFile, fingerprint
from eclad_rapids.options.studies import TrainOptions
from eclad_rapids.sources.decoding import digest
from eclad_rapids.sources.factory import open_source
from eclad_rapids.store.locks import reserved
from eclad_rapids.training.recipes import OneCycle
from eclad_rapids.training.split import by_split, split_images
from tests.helpers import MODEL_FILE, eclad_json, tiny_net, write_patches


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("recipe", ["one-cycle", "paper"])
def test_both_recipes_converge(tmp_path, recipe, where):
    data = write_patches(tmp_path / "data", per_class=40)
    options = {"size": 32, "recipe": recipe, "device": where, "from_scratch": True}
    result = eclad.train("resnet10t", data, out=tmp_path / "w.safetensors", **options)
    assert (result.held_out_images, result.held_out_accuracy) == (12, 1)


def test_the_weights_carry_the_model_classes_and_preprocessing(tmp_path, own_patches):
    weights = tmp_path / "w.safetensors"
    options = ("--from-scratch", "--size", "32x48", "--mean", 0.3, "--epochs", 1)
    eclad_json("train", own_patches, "--model", "resnet10t", "--out", weights, *options)
    (own_patches / "plain").rename(tmp_path / "elsewhere")
    document = eclad_json(
        "extract", own_patches, "--weights", weights, "--out", tmp_path / "r.zarr"
    )
    assert document["class_outputs"] == [1]
    assert document["preprocessing"]["size"] == [32, 48]
    assert document["preprocessing"]["mean"] == [0.3] * 3
    explained = eclad_json("explain", tmp_path / "r.zarr", own_patches, "--out", tmp_path / "maps")
    assert len(explained["images"]) == 6


def test_training_is_seeded_and_keeps_what_exists(tmp_path, patches):
    def trained(name, seed):
        path = tmp_path / f"{name}.safetensors"
        eclad.train(MODEL_FILE, patches, out=path, size=32, epochs=2, seed=seed, device="cpu")
        return fingerprint(eclad.load_model(MODEL_FILE, path))

    state = torch.get_rng_state()
    assert trained("a", 0) == trained("b", 0) != trained("c", 1)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(InputError, match="--overwrite"):
        trained("a", 1)
    with pytest.raises(InputError, match="Name the model with --model"):
        eclad.load_model(weights=tmp_path / "a.safetensors")


def trained_on(weights):
    return set(WeightsFile.read(weights).record.trained_on)


@pytest.mark.parametrize("title", ["Split", "partition"])
def test_only_a_manifests_training_split_is_trained_on(tmp_path, own_patches, title):
    names = sorted(own_patches.glob("*/*.png"))
    splits = ["train", "Train", "train", "train", "val", "test"] * 2
    Image.open(names[5]).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(names[0])
    table = pd.DataFrame({"path": names, "label": [name.parent.name for name in names]})
    table.assign(**{title: splits}).to_csv(data := tmp_path / "list.csv", index=False)
    options = {"out": tmp_path / "w.safetensors", "size": 32, "epochs": 1, "device": "cpu"}
    assert eclad.train(MODEL_FILE, data, **options).held_out_images == 2
    allowed = [names[i] for i in (1, 2, 3, 6, 7, 8, 9)]  # The first is a test image's twin.
    assert trained_on(options["out"]) == {digest(name.read_bytes()) for name in allowed}
    table.assign(split=[0, 1] * 6).to_csv(data, index=False)
    with pytest.raises(InputError, match="none of those is for training"):
        eclad.train(MODEL_FILE, data, overwrite=True, **options)


@pytest.mark.parametrize(
    ("title", "values", "n_training"),
    [
        ("Usage", ("Training", "PublicTest"), 6),
        ("subset", ("train", "held-out"), 6),
        ("origin", ("TRAIN", "TEST_A"), 6),
        ("split", ("train_2", "non-train"), 6),
        ("split", ("train", "train_eval"), 6),
        ("vehicle", ("train", "bus"), 12),
        ("is_valid", ("False", "True"), None),
        ("test", (0, 1), None),
    ],
)
def test_splits_are_known_by_other_names_or_refused(tmp_path, patches, title, values, n_training):
    names = sorted(patches.glob("*/*.png"))
    table = pd.DataFrame({"path": names, "label": [name.parent.name for name in names]})
    table.assign(**{title: values * 6}).to_csv(data := tmp_path / "list.csv", index=False)
    if n_training is None:
        with pytest.raises(InputError, match="not for training"):
            by_split(open_source(data, None))
    else:
        assert by_split(open_source(data, None))[0].tolist() == [*range(0, 12, 12 // n_training)]


@pytest.mark.parametrize("share", [0.15, 0.5, 0.9])
@pytest.mark.parametrize("seed", range(5))
def test_training_keeps_an_image_of_every_class(share, seed):
    classes = np.repeat(range(4), [1, 2, 5, 40])
    groups = np.random.default_rng(seed).integers(8, size=len(classes))
    kept, held = split_images(classes, groups, share, seed)
    assert set(classes[kept]) == set(range(4)) and len(held)


def test_folders_of_splits_inside_the_classes_are_refused(own_patches):
    for number, file in enumerate(sorted(own_patches.glob("*/*.png"))):
        (folder := file.parent / ("train", "test")[number % 2]).mkdir(exist_ok=True)
        file.rename(folder / file.name)
    with pytest.raises(InputError, match="lie in the folders"):
        by_split(open_source(own_patches, None))


@pytest.mark.parametrize(
    ("asked", "is_changed"), [({}, False), ({"turns": True}, True), ({"brightness": 0.3}, True)]
)
def test_no_image_is_changed_unasked(asked, is_changed):
    images = 100 * torch.rand(16, 8, 8, 3, generator=torch.Generator().manual_seed(0))
    recipe = OneCycle(tiny_net(), 1, TrainOptions("", "", out="", **asked))
    assert torch.equal(recipe.augment(images), images) != is_changed


def test_two_trainings_never_share_a_file(tmp_path, patches):
    with reserved(out := tmp_path / "w.safetensors"), pytest.raises(InputError, match="Another"):
        eclad.train(MODEL_FILE, patches, out=out, size=32, epochs=1, device="cpu")
