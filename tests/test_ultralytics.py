"""Ultralytics' own models, with random weights, against what its own calls give."""

import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn
from torchvision.ops import box_iou

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.files.ultralytics_files import _import_library
from eclad_rapids.models.tracing import model_input
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.pipeline.inputs import open_inputs
from eclad_rapids.sources.preprocessing import resize_tensors
from tests.boxed_things import write_boxed
from tests.helpers import eclad_json
from tests.test_exported_models import Touching

SIDE = 128


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        _import_library()
        yield sys.modules["ultralytics"]


def picture(height, width, seed=0):
    noise = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(height, width, 3)), (3, 3, 0)
    )
    return Image.fromarray((128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8))


def write_model(library, path, architecture, **more):
    """Save a network whose statistics fit some pictures, so that its answers depend on them."""
    torch.manual_seed(0)
    tasks, kind = library.nn.tasks, architecture.partition("-")[2]
    build = {
        "": tasks.DetectionModel,
        "seg": tasks.SegmentationModel,
        "cls": tasks.ClassificationModel,
    }[kind]
    network = build(f"{architecture}.yaml", nc=2, verbose=False)
    network.names = {0: "red", 1: "green"}
    for part in network.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
            nn.init.constant_(part.weight, 0.3)
        elif isinstance(part, nn.Conv2d) and part.out_channels == 2:
            nn.init.normal_(part.weight, 0, 0.6), nn.init.constant_(part.bias, -2 - (kind == "seg"))
    pixels = np.stack([np.asarray(picture(SIDE, SIDE, seed)) for seed in range(8)])
    with torch.no_grad():
        network.train()(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    trained = {"imgsz": SIDE, "task": {"": "detect", "seg": "segment", "cls": "classify"}[kind]}
    network.task = trained["task"]
    torch.save({"model": network.eval().half(), "train_args": trained, **more}, path)
    return str(path)


def opened(path, tmp_path, shape):
    (tmp_path / "one").mkdir(exist_ok=True)
    picture(*shape).save(tmp_path / "one" / "a.png")
    inputs = open_inputs(path, None, tmp_path / "one", DataOptions(), asked=TaskOptions())
    decoded = inputs.images.read(0)
    with torch.no_grad():
        output = inputs.module(
            model_input(inputs.module, inputs.images.preprocessing, decoded.pixels[None])
        )
    return inputs, decoded, output


@pytest.mark.parametrize("shape", [(75, 128), (300, 170), (50, 61)])
def test_the_letterbox_is_the_librarys(library, tmp_path, shape):
    from ultralytics.data.augment import LetterBox

    model, image = (
        eclad.load_model(write_model(library, tmp_path / "m.pt", "yolov8n")),
        picture(*shape),
    )
    used = model.preprocessing(sizes=lambda: [shape])
    expected = LetterBox(SIDE, auto=True)(image=np.asarray(image)).astype(int)
    on_device = resize_tensors(used, [torch.tensor(np.asarray(image)).permute(2, 0, 1)])[0].numpy()
    for ours in (used.resize(image), on_device):
        assert ours.shape == expected.shape
        assert np.abs(ours - expected).max() <= 1


@pytest.mark.parametrize("architecture", ["yolov8n", "yolo11n", "yolov10n", "yolo26n"])
@pytest.mark.slow_after(1)
def test_a_detector_gives_the_librarys_boxes(library, tmp_path, architecture):
    path = write_model(library, tmp_path / "m.pt", architecture)
    inputs, decoded, (ours,) = opened(path, tmp_path, (75, SIDE))
    theirs = library.YOLO(path).predict(picture(75, SIDE), conf=0.1, verbose=False)[0].boxes[:5]
    corners = ours["boxes"] + torch.tensor([decoded.window.left, decoded.window.top] * 2)
    corners = corners.clamp(min=0).minimum(torch.tensor([SIDE, 75] * 2))
    is_same = (box_iou(theirs.xyxy, corners) > 0.98) & (theirs.cls[:, None] == ours["labels"])
    assert (
        len(theirs)
        and (is_same & ((theirs.conf[:, None] - ours["scores"]).abs() < 0.01)).any(dim=1).all()
    )
    assert inputs.task.min_confidence == 0.25
    assert (inputs.task.name, inputs.card.class_names, inputs.assumed) == (
        "detection",
        ("red", "green"),
        None,
    )


@pytest.mark.slow
def test_a_segmenter_gives_the_librarys_masks(library, tmp_path):
    path = write_model(library, tmp_path / "m.pt", "yolov8n-seg")
    inputs, _, output = opened(path, tmp_path, (SIDE, SIDE))
    theirs = library.YOLO(path).predict(picture(SIDE, SIDE), verbose=False)[0].masks.data.any(dim=0)
    # The library enlarges its masks first, which blurs edges and cells that are near 0.
    shares = nn.functional.avg_pool2d(theirs[None].float(), 4)[0]
    is_whole = ((shares == 0) | (shares == 1)) & (output["out"][0].amax(dim=0).abs() > 0.05)
    ours, theirs = output["out"][0].amax(dim=0)[is_whole] > 0, shares[is_whole] > 0
    assert inputs.task.name == "segmentation"
    assert 0.05 < theirs.float().mean() < 0.95
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_a_classifier_gives_the_librarys_probabilities(library, tmp_path):
    path = write_model(library, tmp_path / "m.pt", "yolov8n-cls")
    logits = opened(path, tmp_path, (150, 240))[2]
    theirs = library.YOLO(path).predict(picture(150, 240), verbose=False)[0].probs.data
    np.testing.assert_allclose(logits.softmax(dim=1)[0], theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["yolov8n", "yolov8n-seg"])
def test_a_model_is_run_from_its_data_yaml_also_as_onnx(library, tmp_path, architecture):
    path, data = (
        write_model(library, tmp_path / "m.pt", architecture),
        write_boxed(tmp_path / "data", 8),
    )
    exported = library.YOLO(path).export(format="onnx", simplify=False)
    flags = [data / "data.yaml", "--method", "evidence", "--no-test-concepts", "--workers", 0]
    stores = [
        eclad_json("extract", *flags, "--model", x, "--out", f"{x}.zarr")["store"]
        for x in (path, exported)
    ]
    ours, theirs = (eclad.open_run(store) for store in stores)
    assert all(name.startswith("backbone.") for name in ours.layers)
    np.testing.assert_allclose(ours.read("class_odds"), theirs.read("class_odds"), atol=0.01)


class Running:
    def __init__(self, function, text):
        self.call = function, (text,)

    def __reduce__(self):
        return self.call


def test_a_checkpoint_can_run_nothing(library, tmp_path):
    trace = tmp_path / "ran"
    for thing in (
        Touching(trace),
        Running(os.mkdir, str(trace)),
        Running(eval, f"open('{trace}', 'w')"),
    ):
        path = write_model(library, tmp_path / "m.pt", "yolov8n-cls", extra=thing)
        with pytest.raises(InputError, match=r"Cannot load|would run"):
            eclad.load_model(path)
        assert not trace.exists()


def test_a_checkpoint_cannot_reach_a_constructor_that_evaluates_text(library, tmp_path):
    trace = tmp_path / "ran"
    config = {"nc": 1, "backbone": [], "head": [], "activation": f"open('{trace}', 'w')"}
    thing = Running(library.nn.tasks.DetectionModel, config)
    eclad.load_model(write_model(library, tmp_path / "m.pt", "yolov8n-cls", extra=thing))
    assert not trace.exists()


def test_the_library_leaves_pillow_alone_and_its_file_is_no_weights(library, tmp_path):
    assert Image.open.__module__ == "PIL.Image"
    assert not library.utils.ONLINE and not library.utils.AUTOINSTALL
    with pytest.raises(InputError, match="Give it as --model"):
        eclad.load_model("resnet18", write_model(library, tmp_path / "m.pt", "yolov8n-cls"))
