import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from eclad_rapids import InputError
from eclad_rapids.clustering.kmeans import Frame
from eclad_rapids.models.centres import receptive_centres
from eclad_rapids.models.interpolation import centred_matrices
from eclad_rapids.models.tracing import trace
from eclad_rapids.sources.preprocessing import Preprocessing
from tests import oracle
from tests.helpers import assert_close, assert_same_result, model_inputs, red_detector, tiny_net


def test_centres_are_those_of_the_receptive_fields():
    stages = [
        nn.Conv2d(3, 2, 7, 2, 3),
        nn.AvgPool2d(2),
        nn.Conv2d(2, 2, 3, (2, 1), (0, 2), dilation=(1, 2)),
    ]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    for weight in model.parameters():
        nn.init.ones_(weight)
    preprocessing = Preprocessing((64, 48))
    centres = receptive_centres(model, preprocessing, trace(model, preprocessing).layers[:3])
    for depth, (y, x, step_y, step_x) in enumerate(centres, start=1):
        inputs = torch.zeros(1, 3, 64, 48, requires_grad=True)
        (field,) = torch.autograd.grad(model[:depth](inputs)[0, 0, 3, 5], inputs)
        found = np.average(np.indices((64, 48)) + 0.5, axis=(1, 2), weights=field[0, 0])
        np.testing.assert_allclose(found, [y + 3 * step_y, x + 5 * step_x])


def test_centred_matrices_interpolate_between_the_centres():
    values = np.random.default_rng(0).normal(size=5)
    matrix = centred_matrices((5, 4), (40, 32), "bilinear", (0.5, 4, 8, 8)).y
    assert_close(matrix @ values, np.interp(np.arange(40), 8 * np.arange(5), values), 1e-9)


@pytest.mark.parametrize("upsample", ["nearest", "bilinear", "bicubic"])
@pytest.mark.slow_after(2)
def test_focus_matches_the_oracle(extract, patches, device_name, upsample):
    run = extract(focus=True, upsample=upsample, device=device_name, workers=0)
    inputs = model_inputs(run, patches)
    activations, gradients = oracle.run_network(tiny_net().double(), inputs, run.layers, range(2))

    def dense(layers):
        matrices = ([run.read(f"upsampling/{axis}_{i}") for axis in "yx"] for i in range(4))
        pairs = zip(layers, matrices, strict=True)
        maps = [np.einsum("ncij,yi,xj->nyxc", a, *m, optimize=True) for a, m in pairs]
        return torch.from_numpy(np.concatenate(maps, axis=3))

    lads, labels = dense(activations), torch.from_numpy(run.read("labels").astype(int))
    centroids, scale = (torch.from_numpy(run.read(n)) for n in ("centroids", "channel_scale"))
    nearest = oracle.nearest_centroid(lads * scale, centroids * scale)
    assert (nearest == labels).double().mean() >= 0.9999
    maps = [oracle.sensitivities(lads, dense(layers)) for layers in gradients]
    expected = oracle.contrastive_sensitivity(labels, maps, torch.arange(12) // 6, 4)
    assert_close(run.read("contrastive_sensitivity"), expected, 1e-4)
    first = run.explain(tiny_net(), patches / "plain/000.png", device="cpu")[0]
    assert (first.labels == labels[0].numpy()).mean() > 0.999


def test_blocks_and_scoring_do_not_change_it(extract):
    other = extract(focus=True, batch_size=1, scoring="forward", descriptors="recompute")
    assert_same_result(other, extract(focus=True))


def test_a_speck_gets_a_concept_only_with_focus(extract, tmp_path):
    rng, specks = np.random.default_rng(0), np.zeros((12, 128, 128), bool)
    for index, speck in enumerate(specks):
        pixels = np.full((128, 128, 3), 60, np.uint8)
        pixels[..., 2] = np.linspace(90, 255, 128)  # The model sees this ramp, and ignores it.
        y, x = 2 * rng.integers(64, size=2)
        speck[y : y + 2, x : x + 2] = index >= 6
        pixels[speck, 0] = 255
        folder = tmp_path / "specks" / ("red" if index >= 6 else "plain")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index:02d}.png")

    def best_iou(focus):
        options = {"size": 128, "layers": ["1"], "n_concepts": 3, "focus": focus}
        run = extract(red_detector(), tmp_path / "specks", **options)
        top = run.read("labels") == run.concepts.index[0]
        return (top & specks).sum() / (top | specks).sum()

    assert best_iou(focus=False) < 0.01
    assert best_iou(focus=True) == 1


@pytest.mark.parametrize("option", [{"clusterer": "minibatch"}, {"align_corners": True}])
def test_options_that_focus_replaces_are_refused(extract, option):
    with pytest.raises(InputError, match="no effect on --focus"):
        extract(focus=True, **option)


def test_the_sphere_is_the_same_on_the_device_and_on_the_host(device):
    points = np.random.default_rng(0).uniform(size=(50, 6)).astype("float32")
    points[0], points[1] = 0, 3 * points[2]
    moved = device.from_host(points.copy())
    frame = Frame.adopt(moved, device, standardize=False, shares=[(2, 1.0), (4, 0.25)])
    assert_close(np.add.reduceat(device.to_host(moved).var(axis=0), [0, 2]), [1, 0.25], 1e-4)
    frame = frame.on_sphere(moved)
    assert_close(device.to_host(moved), frame.enter(points), 1e-5)
    back = frame.leave(device.to_host(moved))
    assert_close(back[1], back[2], 1e-5)
    assert_close(np.linalg.norm(back * frame.scale, axis=1), [0] + [frame.radius] * 49, 1e-5)
