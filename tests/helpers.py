"""Small models and images, and the comparison of a run with the oracle."""

import copy
import functools
import json
import re
from pathlib import Path

import numpy as np
import torch
from jsonschema import Draft202012Validator
from PIL import Image
from referencing import Registry
from torch import nn
from typer.testing import CliRunner

from eclad_rapids.cli import app
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.pipeline.inputs import open_inputs, select_images
from tests import oracle

SIZE = 32
COLOURS = {"blue": (60, 60, 200), "red": (200, 60, 60)}
SCHEMAS = Path(__file__).resolve().parents[1] / "docs" / "schemas"
MODEL_FILE = f"{__file__}:tiny_net"


def tiny_net(n_outputs=2, seed=0, activation=nn.Tanh, channels=3):
    """Smooth by default, so that rounding cannot flip a gradient."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        stages = [
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), activation())
            for a, b, stride in ((channels, 6, 1), (6, 8, 2), (8, 10, 2), (10, 12, 2))
        ]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, n_outputs)]
        return nn.Sequential(*stages, *head).eval()


class Cramped(nn.Module):
    """Runs out of memory on more than `limit` images."""

    limit = 3

    def __init__(self):
        super().__init__()
        self.net = tiny_net()

    def forward(self, inputs):
        if len(inputs) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.net(inputs)


def gpu_flags():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


def red_detector():
    """Says "red" (output 1) for a red patch and "plain" otherwise, and ignores blue."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)),
    )
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[1.0, -1, 0], [0, -1, 1]])[..., None, None])
        model[0].bias.fill_(-1)
        model[5].weight.copy_(torch.tensor([[-50.0, 0], [50, 0]]))
        model[5].bias.copy_(torch.tensor([1.0, -1]))
    return model.eval()


def patch_image(rng, *, red, size=SIZE):
    """Grey noise with a blue square on the left, and perhaps a red one on the right."""
    pixels = rng.integers(110, 140, (size, size, 3), dtype=np.uint8)
    side = size // 4
    blue_top, red_top = 2 * rng.integers(0, (size - side) // 2, 2)
    pixels[blue_top : blue_top + side, 2 : 2 + side] = (20, 20, 230)
    if red:
        pixels[red_top : red_top + side, -2 - side : -2] = (230, 20, 20)
    return pixels


def write_patches(root, per_class=6, classes=("plain", "red"), size=SIZE):
    rng = np.random.default_rng(0)
    for position, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = patch_image(rng, red=position % 2, size=size)
            Image.fromarray(pixels).save(root / name / f"{index:03d}.png")
    return root


def write_concepts(root, colours=COLOURS, count=16, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(rng.normal(colour, 10), 20, (*rng.integers(20, 50, 2), 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")
    return root


STUDY = f"""
seeds = [0, 1]
models = ['{MODEL_FILE}']

[[datasets]]
synth = "colorGB"
per_class = 6
size = 48

[train]
epochs = 2

[validate]
threshold = 1e9

[[variants]]
name = "=three"
n_concepts = 3

[[variants]]
name = "five"
n_concepts = 5
layers = ["0", "2"]
"""


def write_study(folder, text=STUDY):
    (folder / "grid.toml").write_text(text, encoding="utf-8")
    return folder / "grid.toml"


def opened_inputs(model, data, **options):
    """What `extract` has before it plans a run."""
    options = DataOptions(**options)
    inputs = open_inputs(model, None, data, options, asked=TaskOptions(), use_listed_labels=True)
    return select_images(inputs, options)


def model_inputs(run, root):
    """The run's images, prepared without the package."""
    settings = run.settings
    pictures = [Image.open(root / name).convert("RGB") for name in run.images["name"]]
    resampling = Image.Resampling[settings["interpolation"].upper()]
    resized = [p.resize(settings["size"][::-1], resampling) for p in pictures]
    scaled = (np.stack(resized) / 255 - settings["mean"]) / settings["std"]
    return torch.from_numpy(scaled).permute(0, 3, 1, 2).contiguous()


def dense_reference(run, model, root, **how):
    """The oracle's LADs and per-class gradients, in float64."""
    settings = run.settings
    activations, gradients = oracle.run_network(
        copy.deepcopy(model).double().eval(),
        model_inputs(run, root),
        run.layers,
        run.attributes["class_outputs"],
        settings["target"] == "log-prob",
        **how,
    )
    upscale = (settings["size"], settings["upsample"], settings["align_corners"])
    return oracle.descriptors(activations, *upscale), [
        oracle.descriptors(per_layer, *upscale) for per_layer in gradients
    ]


def assert_matches_oracle(run, model, root, tolerance=1e-4, **how):
    lads, gradients = dense_reference(run, model, root, **how)
    centroids, scale = (torch.from_numpy(run.read(n)) for n in ("centroids", "channel_scale"))
    labels = oracle.nearest_centroid(lads * scale, centroids * scale)
    stored = torch.from_numpy(run.read("labels").astype(int))
    assert (labels == stored).double().mean() >= 0.9999
    classes = torch.tensor([run.class_names.index(name) for name in run.images["class"]])
    maps = [oracle.sensitivities(lads, gradient) for gradient in gradients]
    expected = oracle.contrastive_sensitivity(stored, maps, classes, len(centroids))
    assert_close(run.read("contrastive_sensitivity"), expected, tolerance)
    # With two classes, equal CS of opposite sign leave RI's sign to rounding.
    importance = oracle.relative_importance(expected).abs()
    assert_close(abs(run.read("relative_importance")), importance, tolerance)


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected magnitude, which must not be zero."""
    expected = np.asarray(expected)
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_result(run, other, agreement=0.999, gap=0.01):
    assert (run.read("labels") == other.read("labels")).mean() >= agreement
    importances = (r.read("relative_importance") for r in (run, other))
    np.testing.assert_allclose(*importances, rtol=0, atol=gap)


@functools.cache
def json_schema(name):
    """Return the validator of one of the documents that `--json` prints."""
    files = {path.name: json.loads(path.read_text()) for path in SCHEMAS.glob("*.json")}
    registry = Registry().with_contents(files.items())
    return Draft202012Validator(files[f"{name}.json"], registry=registry)


def eclad_cli(*arguments):
    """Run a command. Whatever any test has it print with `--json` must fit its schema."""
    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    if "--json" in words and result.stdout:
        document = json.loads(result.stdout)
        json_schema("error" if "exit_code" in document else words[0]).validate(document)
    return result


def eclad_json(*arguments):
    result = eclad_cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def page_data(report):
    """Return the JSON from which a report's scripts build the page."""
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text(), re.DOTALL)[1])


def snapshot(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


class Wrapped(nn.Module):
    """A network whose forward is `function(net, inputs)`, with any other modules as keywords."""

    def __init__(self, function, net=None, **others):
        super().__init__()
        self.function = function
        self.net = tiny_net() if net is None else net
        self.others = nn.ModuleDict(others)

    def forward(self, inputs):
        return self.function(self.net, inputs, **self.others)


def instead_of_training(monkeypatch, change):
    """Make a repair call `change(module, lesson)` on a copy of the model, and try no method."""
    from eclad_rapids.repairs.choice import Choice
    from eclad_rapids.repairs.lesson import Attempt

    def best_repair(lesson, _edits, setting, _device):
        change(module := copy.deepcopy(setting.old.module), lesson)
        return Choice(module, attempt := Attempt("fine-tuning", 1, 0.5), [attempt])

    monkeypatch.setattr("eclad_rapids.api.repair.best_repair", best_repair)
