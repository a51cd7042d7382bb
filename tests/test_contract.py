"""One contract for real libraries' segmenters and detectors: answers, geometry and layers."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import eclad_rapids as eclad
from eclad_rapids.methods.base.engine import matrices_for
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.models.tracing import model_input
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.windows import resize_labels
from tests.model_zoo import N_CLASSES, SIDE, ZOO, lively

SHAPES = {"square": (SIDE, SIDE), "wide": (SIDE, 2 * SIDE)}


def smooth_pictures(shape, count):
    """Patches of colour with soft edges, which every filter resizes alike."""
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 256, (count, shape[0] // 32, shape[1] // 32, 3), np.uint8)
    return [Image.fromarray(each).resize(shape[::-1], Image.Resampling.BICUBIC) for each in cells]


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("shape", list(reversed(SHAPES)))
@pytest.mark.slow_after(2)
def test_a_librarys_model(tmp_path, name, shape):
    specimen, pictures = ZOO[name], smooth_pictures(SHAPES[shape], 2)
    (tmp_path / "images").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / "images" / f"{number}.png")
    given = model = lively(specimen, inputs_like(specimen))
    options = specimen.options | {"class_map": {f"class {k}": k for k in range(N_CLASSES)}}
    if specimen.processor is not None:
        model.save_pretrained(given := str(tmp_path / "model"))
        specimen.processor().save_pretrained(given)
    elif specimen.task == "segmentation":
        options |= {"size": SHAPES[shape], "task": "segmentation"}
    answers = [specimen.library_answer(model, picture) for picture in pictures]
    if specimen.task == "detection":
        options["min_confidence"] = 0.01
    elif "Former" in type(model).__name__ or not (
        specimen.processor or "torchvision" in type(model).__module__
    ):
        options["activation"] = "softmax"  # Random weights were trained with neither.
    options |= {"method": "evidence", "test_concepts": False, "device": "cpu"}
    run = StoredRun.open(
        eclad.extract(given, tmp_path / "images", out=tmp_path / "run.zarr", **options).path
    )

    assert run.plan.task.name == specimen.task
    assert not any("own library" in warning for warning in run.attributes["warnings"])
    (assert_same_detections if specimen.task == "detection" else assert_same_maps)(
        run, answers, pictures
    )
    assert_encoder_layers(run, model, specimen)
    assert_a_spot_shows_in_its_place(run, model)
    assert run.store.read("evidence_peak").max() > 0


def inputs_like(specimen):
    pixels = torch.tensor(np.stack(smooth_pictures(SHAPES["square"], 3))).permute(0, 3, 1, 2) / 255
    takes_pixels = specimen.task == "detection" and specimen.processor is None
    return (pixels if takes_pixels else (pixels - 0.45) / 0.225).contiguous()


def assert_same_maps(run, answers, _pictures):
    ours = run.store.read("found_class").astype(int) - 1
    theirs = resize_labels(np.stack(answers), ours.shape[1:])
    is_same, mirrored = ours == theirs, ours[..., ::-1] == theirs
    assert is_same.mean() > 0.9 and 1 - is_same.mean() < (1 - mirrored.mean()) / 2


def assert_same_detections(run, answers, pictures):
    stored, found = run.plan.task.probabilities(run.answers.odds), run.store.read("found_class")
    for own, painted, theirs, picture in zip(stored, found, answers, pictures, strict=True):
        best = theirs["scores"].argmax()
        assert own[theirs["labels"][best]] == pytest.approx(own.max(), abs=0.03)
        assert own.max() == pytest.approx(theirs["scores"][best].item(), abs=0.03)
        left, top, right, bottom = theirs["boxes"][best].numpy()
        y, x = (top + bottom) / 2 / picture.height, (left + right) / 2 / picture.width
        assert painted[int(y * painted.shape[0]), int(x * painted.shape[1])]


def assert_encoder_layers(run, model, specimen):
    layers = run.plan.layers
    assert len(layers) >= 3 and all(re.match(specimen.encoder, each.name) for each in layers), (
        layers
    )
    assert not any("Pad" in type(model.get_submodule(each.module)).__name__ for each in layers)
    assert len({each.height for each in layers}) >= 3 or all(each.has_tokens for each in layers)


def assert_a_spot_shows_in_its_place(run, model):
    """Change a few pixels, and enlarge what that does to the finest layer as the run would."""
    used, layer, seen = run.plan.preprocessing, run.plan.layers[0], []
    place = np.array([0.8, 0.3]) * used.size // 16 * 16 + 8
    pixels = np.full((2, *used.size, 3), 128, np.uint8)
    y, x = place.astype(int)
    pixels[1, y - 4 : y + 4, x - 4 : x + 4] = (255, 0, 60)
    part = model.get_submodule(layer.module)
    with (
        torch.no_grad(),
        part.register_forward_hook(lambda *hook: seen.append(main_tensor(hook[2]).clone())),
    ):
        model(model_input(model, used, pixels))
    before, after = layer.as_grid(seen[layer.call - 1])
    rows, columns = matrices_for(run.plan)[0]
    change = rows @ functional.pairwise_distance(after, before).numpy() @ columns.T
    peak = np.unravel_index(change.argmax(), change.shape)
    assert abs(peak - place).max() <= 4 + used.size[0] / layer.height
