import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.models.detection import fasterrcnn_resnet50_fpn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.behaviour import checked_trace
from eclad_rapids.scores import relative_tcav
from eclad_rapids.scores.projections import fairness_layers
from eclad_rapids.scores.terms import DISAGREE, INSEPARABLE, NO_EVIDENCE
from eclad_rapids.sources.preprocessing import Preprocessing
from tests.helpers import COLOURS, eclad_cli, red_detector, tiny_net, write_concepts, write_patches
from tests.simulated_gpu import REAL_AND_SIMULATED

RED_DETECTOR = f"{__file__}:red_detector"


@pytest.fixture(scope="module")
def concepts(tmp_path_factory):
    return write_concepts(tmp_path_factory.mktemp("concepts"))


@pytest.fixture
def fairness(patches, concepts, tmp_path):
    stores = (tmp_path / f"{number}.zarr" for number in range(1000))

    def run(model, data=patches, concepts=concepts, **options):
        defaults = {"out": next(stores), "size": 32, "device": "cpu", "workers": 0}
        return eclad.fairness(model, data, concepts, **defaults | options)

    return run


@pytest.mark.parametrize("where", ["cpu", *REAL_AND_SIMULATED])
@pytest.mark.parametrize("attribution", ["gradient", "integrated-gradients"])
def test_each_label_has_its_own_lean(fairness, attribution, where):
    pairs = fairness(
        red_detector(), layers=["2"], attribution=attribution, steps=4, device=where, workers=0
    ).pairs
    found = pairs.set_index("label")[["a", "b", "score", "accuracy", "verdict", "images"]]
    assert found.loc["output 1"].tolist() == ["blue", "red", 0, 1, "leans to red", 6]
    assert found.loc["output 0"].tolist() == ["blue", "red", 1, 1, "leans to blue", 6]


def test_swapping_the_concepts_gives_the_complement(fairness, tmp_path):
    concepts = write_concepts(tmp_path / "alike", {"blue": (120, 120, 128), "red": (128, 120, 120)})
    shutil.copytree(concepts / "red", tmp_path / "swapped" / "a red")
    shutil.copytree(concepts / "blue", tmp_path / "swapped" / "blue")
    options = {"layers": ["0.0", "1.0", "2.0", "3.0"], "label": 0}
    model = tiny_net(activation=nn.ReLU, seed=3)
    there, back = (fairness(model, concepts=c, **options) for c in (concepts, tmp_path / "swapped"))
    assert ((there.layers["score"] > 0) & (there.layers["score"] < 1)).any()
    np.testing.assert_allclose(there.layers["score"] + back.layers["score"], 1)
    assert there.pairs["score"][0] == pytest.approx(there.layers["score"].mean())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_after(2)
def test_two_halves_of_one_concept_never_lean(fairness, tmp_path, seed):
    halves = dict.fromkeys("abc", COLOURS["red"])
    result = fairness(
        tiny_net(seed=seed), concepts=write_concepts(tmp_path / "halves", halves, 10 + seed, seed)
    )
    assert set(result.pairs["verdict"]) | set(result.layers["verdict"]) == {INSEPARABLE}
    assert not result.pairs["lean"].any()


def write_shapes(root, odds, seed):
    """Discs and squares. A disc is red, and a square blue, with the given odds."""
    rng = np.random.default_rng(seed)
    for name, default, unusual in (("disc", "red", "blue"), ("square", "blue", "red")):
        (root / name).mkdir(parents=True)
        for index in range(60):
            image = Image.fromarray(rng.integers(110, 140, (32, 32, 3), dtype=np.uint8))
            draw, corner = ImageDraw.Draw(image), rng.integers(2, 12, 2)
            colour = COLOURS[default if index < odds * 60 else unusual]
            (draw.ellipse if name == "disc" else draw.rectangle)(
                [*corner, *corner + 18], fill=colour
            )
            image.save(root / name / f"{index}.png")
    return root


def shape_net():
    def stage(a, b):
        return nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())

    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    return nn.Sequential(stage(3, 16), stage(16, 32), stage(32, 32), *head)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_planted_bias_is_found(fairness, tmp_path, seed):
    def trained_on(odds):
        data, weights = (
            write_shapes(tmp_path / f"data{odds}", odds, seed),
            tmp_path / f"{odds}.safetensors",
        )
        model = f"{__file__}:shape_net"
        result = eclad.train(
            model, data, out=weights, size=32, seed=seed, device="cpu", turns=True, brightness=0.3
        )
        assert result.held_out_accuracy > 0.9
        return fairness(model, data, weights=weights, label="disc").pairs.iloc[0]

    biased, balanced = trained_on(1), trained_on(0.5)
    assert biased["verdict"] == "leans to red"
    assert abs(balanced["strength"]) < abs(biased["strength"]) / 2
    assert balanced["lean"] < biased["lean"] / 2


@pytest.mark.parametrize(
    ("layers", "verdict", "lean"),
    [
        ([(0.1, "leans to b"), (1.0, "leans to a")], DISAGREE, 0.5),
        ([(0.3, NO_EVIDENCE), (0.7, "leans to a")], DISAGREE, 0.2),
        ([(0.5, NO_EVIDENCE), (0.9, "leans to a")], "leans to a", 0.2),
        ([(0.0, INSEPARABLE), (0.9, "leans to a")], "leans to a", 0.4),
        (
            [(0.0, INSEPARABLE), (0.6, NO_EVIDENCE)],
            NO_EVIDENCE,
            0,
        ),
    ],
)
def test_opposite_leans_are_never_averaged_into_fair(layers, verdict, lean):
    rows = [{"score": score, "verdict": said, "flips": 0} for score, said in layers]
    assert relative_tcav.overall_verdict(rows) == (verdict, pytest.approx(lean))


def test_the_default_layers_are_the_last_blocks_convolutions():
    def chosen(model):
        found = checked_trace(model.eval(), Preprocessing((64, 64))).layers
        return [layer.name for layer in fairness_layers(model, found, None)]

    assert chosen(timm.create_model("resnet18")) == ["layer4.1.conv1", "layer4.1.conv2"]
    detector = fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=64)
    assert chosen(detector) == [f"backbone.body.layer4.2.conv{i}" for i in (1, 2, 3)]


def test_the_command_fails_beyond_a_limit(patches, concepts, tmp_path, open_page):
    options = ("--model", RED_DETECTOR, "--size", 32, "--layers", 2, "--out", tmp_path / "f.zarr")
    command = ("fairness", patches / "red", "--concepts", concepts, *options, "--device", "cpu")
    assert eclad_cli(*command).exit_code == 0
    assert eclad_cli(*command, "--fail-beyond", 0.3).exit_code == 1
    assert eclad_cli(*command, "--fail-beyond", 0.7).exit_code == 2
    cells = open_page(tmp_path / "f.html").locator(".matrix td").all_inner_texts()
    assert cells == ["", "0.00\nleans to red", "1.00\nleans to red", ""]


def test_too_few_examples(fairness, tmp_path):
    with pytest.raises(InputError, match="Too few concept examples: plain has 6, red has 6"):
        fairness(tiny_net(), concepts=write_patches(tmp_path / "few"))


def with_a_faint_channel(colour_weight):
    """Answers by colour, and by a channel whose tiny scale gives it nearly all of the gradient."""
    model = red_detector()
    model[0], model[5] = nn.Conv2d(3, 3, 1), nn.Linear(3, 2)
    model.requires_grad_(False)
    model[0].weight.copy_(torch.tensor([[1.0, -1, 0], [0, -1, 1], [0, 1e-4, 0]])[..., None, None])
    model[0].bias.copy_(torch.tensor([-1, -1, 1e-3]))
    model[5].weight.copy_(torch.tensor([[0, 0, 0], [colour_weight, -colour_weight, 1000]]))
    model[5].bias.zero_()
    return model


@pytest.mark.parametrize(("weight", "verdict"), [(10, "leans to red"), (0.01, NO_EVIDENCE)])
def test_a_lean_that_changes_answers_fails_whatever_the_channels_scales(
    fairness, concepts, weight, verdict
):
    options = {"layers": ["2"], "label": 1, "fail_beyond": 0.2}
    result = fairness(with_a_faint_channel(weight), concepts, **options)
    (pair,) = result.pairs.itertuples()
    assert abs(pair.strength) < 0.05
    assert (pair.verdict, result.failed) == (verdict, verdict != NO_EVIDENCE)


@pytest.mark.parametrize(
    ("flips", "chance", "verdict"),
    [
        (0.95, 0, "leans to a"),
        (0.7, 0, "inconclusive"),
        (1, 0.002, "inconclusive"),
        (0.3, 0, NO_EVIDENCE),
    ],
)
def test_many_flips_are_never_taken_for_fair(flips, chance, verdict):
    row = {
        "accuracy": 1,
        "low": 1,
        "high": 1,
        "strength": 0,
        "flips": flips,
        "flips_chance": chance,
    }
    assert relative_tcav.layer_verdict(row, 0.7, 64, "ab") == verdict


def test_the_gate_passes_a_blind_model_but_not_examples_that_are_alike(fairness, tmp_path):
    blind = tiny_net().requires_grad_(False)
    blind[0][0].weight[:, [0, 2]] = 0
    result = fairness(blind, fail_beyond=0.2)
    assert set(result.pairs["verdict"]) == {INSEPARABLE} and not result.failed
    halves = write_concepts(tmp_path / "halves", dict.fromkeys("ab", COLOURS["red"]))
    assert "could not be tested" in fairness(blind, concepts=halves, fail_beyond=0.2).failure


def test_the_gate_does_not_take_a_model_that_goes_by_the_difference_for_blind(tmp_path):
    """Its layer also holds the backgrounds' colours, so the examples are hard to tell apart."""
    data = eclad.synthesize("colorGB", tmp_path / "colours", per_class=20, size=48)
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.tensor([[0.0, 20, -20], [0, -20, 20]])[..., None, None]
    options = {"size": 48, "label": "0", "fail_beyond": 0.2, "out": tmp_path / "s", "device": "cpu"}
    result = eclad.fairness(model, data, data, **options)
    assert result.pairs["verdict"].tolist() == [INSEPARABLE]
    assert "could not be tested" in result.failure
