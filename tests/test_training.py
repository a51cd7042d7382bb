import pytest
import torch

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.weights import fingerprint
from tests.helpers import MODEL_FILE, eclad_json, write_patches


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
