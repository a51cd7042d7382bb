"""ACE and ConceptSHAP."""

import copy
import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.methods.ace import clusters, patches
from eclad_rapids.methods.conceptshap import bottleneck
from eclad_rapids.methods.conceptshap.shapley import shapley_design
from eclad_rapids.models.grids import with_grid
from eclad_rapids.models.layer_choice import choose_one_layer
from eclad_rapids.models.network import Network
from eclad_rapids.models.tracing import trace
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.head import Head
from tests.faults import disk_full, watching
from tests.helpers import assert_close, eclad_json, red_detector, tiny_net, write_patches
from tests.simulated_gpu import REAL_AND_SIMULATED

RED_DETECTOR = f"{__file__}:red_detector"
OPTIONS = {"ace": {"n_concepts": 5}, "conceptshap": {"n_concepts": 4}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=24)


def is_red(run, data):
    return np.stack([Image.open(data / name) for name in run.images["name"]])[..., 0] == 230


@pytest.fixture(scope="module", params=["ace", pytest.param("conceptshap", marks=pytest.mark.slow)])
def run(request, data, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("runs") / "run.zarr", OPTIONS[request.param]
    return eclad.extract(
        RED_DETECTOR, data, out=out, method=request.param, size=32, device="cpu", **options
    )


def rerun(extract, run, data, **changes):
    options = {name: run.settings[name] for name in ("method", "n_concepts")}
    return extract(RED_DETECTOR, data, **options | changes)


def test_the_planted_feature_comes_first(run, data):
    red, masks = is_red(run, data), run.masks().compute()[:, run.concepts.index[0]]
    assert (masks & red).sum() / red.sum() > 0.5
    if run.settings["method"] == "ace":
        assert (masks & red).sum() / masks.sum() > 0.5
    else:
        # It is active on red alone. Its mask, being all that is above the mean, holds more.
        on_red, on_blue = run.read("conceptshap/vectors")[run.concepts.index[0]]
        assert on_red > 0 >= on_blue


@pytest.mark.slow
def test_validation_the_report_and_explain(run, data, tmp_path, open_page):
    for name, mask in zip(run.images["name"], is_red(run, data), strict=True):
        (tmp_path / "masks" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(tmp_path / "masks" / name)
    result = eclad.validate(run, tmp_path / "masks", device="cpu")
    expected = eclad.validate_masks(
        run.masks().compute(),
        run.read("importance"),
        is_red(run, data),
        important=[1],
        device="cpu",
    )
    assert_close(result.dst, expected.dst, 1e-9)
    page = open_page(eclad.write_report(run))
    assert f"found by {run.settings['method']}" in page.inner_text("main").lower()
    assert page.locator("section.concept").first.locator("img").count() >= 4

    options = ("--model", RED_DETECTOR, "--out", tmp_path / "out", "--device", "cpu")
    listed = eclad_json("explain", run.path, data / "red" / "023.png", *options)["images"][0]
    stored, top = run.masks()[-1].compute(), run.concepts.index[0]
    written = [Image.open(f"{listed['masks']}/{j}.png") for j in range(len(stored))]
    np.testing.assert_array_equal(np.stack(written), stored)
    labels = np.asarray(Image.open(listed["labels"]))
    np.testing.assert_array_equal(labels == top, stored[top])
    np.testing.assert_array_equal(labels == 255, ~stored.any(axis=0))
    table = pd.read_csv(tmp_path / "out" / "importance.csv").set_index("concept")
    assert table["area"][top] == pytest.approx(stored[top].mean())


@pytest.mark.slow
def test_resuming_gives_the_same_result_at_another_batch_size(run, data, extract, tmp_path):
    task, stop, left = {"ace": ("patches", 30, 11), "conceptshap": ("subsets", 1, 1)}[
        run.settings["method"]
    ]
    options = {"out": tmp_path / "resumed.zarr", "batch_size": 7}
    with watching(task, stop, disk_full), pytest.raises(eclad.RunError):
        rerun(extract, run, data, **options)
    with watching(task) as calls, watching("learn") as fits:
        resumed = rerun(extract, run, data, **options)
    assert (len(calls), fits) == (left, [])
    assert_close(resumed.read("importance"), run.read("importance"), 1e-9)
    np.testing.assert_array_equal(resumed.read("masks"), run.read("masks"))


def assert_alike(run, other):
    assert_close(run.read("importance"), other.read("importance"), 0.05)
    assert (run.read("masks") == other.read("masks")).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("gpu", REAL_AND_SIMULATED)
def test_on_a_gpu(run, data, extract, gpu):
    assert_alike(rerun(extract, run, data, device=gpu), run)


@pytest.mark.slow
def test_running_out_of_memory_in_the_steps_on_the_whole_sample(run, data, extract, monkeypatch):
    split, centres, attempts = Network.split, clusters.cluster_centres, []

    def cramped_split(network, pixels):
        if len(pixels) > 16:
            raise torch.OutOfMemoryError
        return split(network, pixels)

    def cramped_centres(*args):
        attempts.append(args)
        if len(attempts) == 1:
            raise torch.OutOfMemoryError
        return centres(*args)

    monkeypatch.setattr(Network, "split", cramped_split)
    monkeypatch.setattr(clusters, "cluster_centres", cramped_centres)
    cramped = rerun(extract, run, data)
    assert [fallback["kind"] for fallback in cramped.fallbacks] == ["memory"]
    assert_alike(cramped, run)


def test_options_of_another_method_are_refused(extract):
    with pytest.raises(InputError, match="--standardize has no effect on --method ace"):
        extract(method="ace", standardize=True)
    with pytest.raises(InputError, match="one layer, but --layers names 2"):
        extract(method="conceptshap", layers=["1", "2"])


@pytest.mark.slow
def test_ace_embeds_each_patch_once(extract, data, monkeypatch):
    forward, rows = Network.forward, []
    monkeypatch.setattr(
        Network, "forward", lambda n, p, **k: (rows.append(len(p)), forward(n, p, **k))[1]
    )
    run = extract(red_detector(), data, method="ace", n_concepts=5)
    images = [np.asarray(Image.open(path)) for path in data.rglob("*.png")]
    assert sum(rows) == len(images) + sum(int(patches.segment(image).max()) for image in images)
    assert run.layers == ["input of 5"]
    np.testing.assert_allclose(run.read("importance"), 2 * run.read("ace/tcav") - 1)
    assert run.concepts[["class", "evidence_for"]].query("`class` == 'red'").iloc[0].tolist() == [
        "red",
        "red",
    ]


def test_ace_drops_tiny_and_repeated_segments():
    coarse = np.repeat([1, 2], 1000)[None]
    fine = np.repeat([1, 2, 3, 4, 5], [600, 400, 500, 498, 2])[None]
    # 1 is 60% of a coarser segment, 3 is exactly half of one, and 5 is 0.1% of the image.
    kept = patches.keep_distinct([coarse, fine])
    assert kept[1, 0, [0, 600, 1000, 1500, 1999]].tolist() == [0, 3, 4, 5, 0]
    masks = patches.masks_from(kept, np.array([[1, 0, 0, 1, 0], [0, 0, 1, 0, 0]], bool))
    assert masks.sum(axis=(1, 2)).tolist() == [1500, 400]


def test_ace_stretches_a_patch_on_grey():
    segments = np.zeros((1, 16, 16), np.int16)
    segments[0, 4:12, 2:6] = segments[0, 8:12, 6:10] = 1
    (patch,) = patches.stretched_patches(torch.full((16, 16, 3), 200, dtype=torch.uint8), segments)
    assert patch[[0, 0, -1, -1], [0, -1, 0, -1], 0].tolist() == pytest.approx([200, 117, 200, 200])


@pytest.mark.parametrize(
    ("n", "u", "accepted"),
    [
        (20, 20, False),
        (21, 11, True),
        (21, 6, True),
        (21, 5, False),
        (40, 10, False),
        (100, 11, True),
        (110, 11, False),
    ],
)
def test_aces_acceptance_rules(n, u, accepted):
    assert clusters.is_accepted(n, u, 20) == accepted


def test_too_few_images_for_ace(extract):
    with pytest.raises(InputError, match="Too few images for ACE: plain has 2"):
        extract(method="ace", max_per_class=2)
    noise = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with pytest.raises(InputError, match="Too few images for ACE: no cluster"):
        extract(data=TensorDataset(noise, torch.arange(6) % 2), method="ace", n_concepts=1)


@pytest.mark.parametrize("n_players", [1, 4, 12])
def test_shapley_values(n_players):
    subsets, weights = shapley_design(n_players, seed=0)
    assert (subsets[0].any(), subsets[-1].all()) == (False, True)
    assert len(subsets) <= max(2**10, 100 * n_players)
    own = np.arange(1.0, n_players + 1)
    np.testing.assert_allclose(weights @ (subsets @ own + 5), own)
    worth = np.random.default_rng(0).random(len(subsets))
    assert (weights @ worth).sum() == pytest.approx(worth[-1] - worth[0])
    if n_players == 4:
        table, expected = dict(zip(map(tuple, subsets), worth, strict=True)), np.zeros(4)
        for order in itertools.permutations(range(4)):
            chain = [table[tuple(np.isin(range(4), order[:n]))] for n in range(5)]
            expected[list(order)] += np.diff(chain) / 24
        np.testing.assert_allclose(weights @ worth, expected)


@pytest.mark.slow
@pytest.mark.parametrize("retrain", [False, True])
def test_an_ignored_concept_scores_near_zero(extract, data, monkeypatch, retrain):
    """The concepts are fixed to the detector's two channels: red, and the blue that it ignores."""
    start, train = bottleneck.initial_weights, bottleneck.train
    monkeypatch.setattr(
        bottleneck, "initial_weights", lambda *a: start(*a) | {"vectors": torch.eye(2)}
    )
    monkeypatch.setattr(
        bottleneck, "train", lambda *a, **k: train(*a, **k | {"move_vectors": False})
    )
    run = extract(red_detector(), data, method="conceptshap", n_concepts=2, retrain=retrain)
    np.testing.assert_allclose(run.read("importance"), [1, 0], atol=0.05)
    assert run.attributes["conceptshap"]["completeness"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("n_concepts", [3, 11])
def test_the_shapley_values_add_up_to_the_completeness(extract, data, monkeypatch, n_concepts):
    monkeypatch.setattr(bottleneck, "train", partial(bottleneck.train, steps=150))
    run = extract(red_detector(), data, method="conceptshap", n_concepts=n_concepts)
    details = run.attributes["conceptshap"]
    assert run.read("importance").sum() == pytest.approx(
        details["completeness"] - details["completeness_of_none"]
    )
    assert details["completeness"] == 1


def test_a_model_at_chance(extract, data):
    with pytest.raises(InputError, match="The model is at chance"):
        extract(tiny_net(), data, method="conceptshap")


def split(model, name=None):
    preprocessing = Preprocessing((32, 32))
    model = model.eval().requires_grad_(False).double()
    layer = choose_one_layer(model, trace(model, preprocessing).layers, name and [name])
    pixels = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0))
    network = Network(copy.deepcopy(model), [layer], Head(CLASSIFIER, (0, 1)), preprocessing, "cpu")
    activations, rest = network.split(pixels)
    other = (activations.flip(0) + 0.1).requires_grad_()
    model.get_submodule(layer.module).register_forward_hook(
        lambda _m, _i, out: with_grid(layer, out, other)
    )
    expected = model(normalise(preprocessing, pixels, torch.float64).contiguous())[:, :2]
    return network, rest, other, expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer", "options"),
    [
        ("resnet18", "layer3.1.conv1", {"zero_init_last": False}),
        ("densenet121", "features.denseblock3.denselayer20.conv2", {}),
        ("efficientnet_b0", "blocks.3.2.conv_pwl", {}),
        ("vit_tiny_patch16_224", "blocks.9", {"img_size": 32}),
    ],
)
def test_the_rest_of_a_model_runs_without_what_precedes_the_layer(name, layer, options):
    torch.manual_seed(0)
    network, rest, other, expected = split(timm.create_model(name, **options), layer)
    next(network._module.parameters()).fill_(torch.nan)
    for _ in range(2):
        assert_close(rest(other).detach(), expected.detach(), 1e-9)
    gradients = [torch.autograd.grad(y.sum(), other)[0] for y in (rest(other), expected)]
    assert_close(*gradients, 1e-9)


class ScalesByANumber(nn.Module):
    def forward(self, x):
        return x * x.max().item()


def test_a_model_that_cannot_be_replayed_runs_whole(caplog):
    model = tiny_net()
    model[3].append(ScalesByANumber())
    _, rest, other, expected = split(model, "2")
    assert "cannot be run on its own" in caplog.text
    assert_close(rest(other).detach(), expected.detach(), 1e-9)
