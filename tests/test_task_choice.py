"""Which task a model and its labels make, and the ways in which labels can be given."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.spatial_outputs import locate_detections, read_detections
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.pipeline.inputs import open_inputs
from tests.counted_things import OPTIONS, Squares, boxes, write_squares
from tests.helpers import Wrapped, eclad_json, tiny_net

LISTS = ["Effusion|Mass", "Mass", "Effusion", "Mass|Nodule"]


@pytest.fixture
def files(patches):
    return sorted(patches.rglob("*.png"))


@pytest.fixture
def opened(files, tmp_path):
    """Open a model with a manifest of these columns, whose values repeat, or with a Dataset."""

    def run(model, data, class_map=None, **asked):
        if isinstance(data, dict):
            columns = {title: np.resize(values, 12) for title, values in data.items()}
            data = tmp_path / "list.csv"
            pd.DataFrame({"path": files} | columns).to_csv(data, index=False)
        options, model = (
            DataOptions(size=32, class_map=class_map),
            tiny_net(model) if isinstance(model, int) else model,
        )
        return open_inputs(model, None, data, options, asked=TaskOptions(**asked))

    return run


def summary(inputs):
    return inputs.task.name, dict(zip(inputs.images.class_names, inputs.class_outputs, strict=True))


THREE = {"Effusion": 0, "Mass": 1, "Nodule": 2}


@pytest.mark.parametrize(
    ("width", "columns", "asked", "task", "outputs"),
    [
        (3, {"label": LISTS}, {}, "multilabel", THREE),
        (3, {"Finding Labels": [*LISTS, "No Finding"]}, {}, "multilabel", THREE),
        (3, {"label": ["Effusion; Mass", "Mass", "Nodule", ""]}, {}, "multilabel", THREE),
        (
            3,
            {"tags": ["['Effusion', 'Mass']", "['Mass']", "['Nodule']", "[]"]},
            {"targets": "Tags"},
            "multilabel",
            THREE,
        ),
        (
            14,
            {"label": LISTS},
            {"class_map": THREE | {"Mass": 9}},
            "multilabel",
            THREE | {"Mass": 9},
        ),
        (3, {"label": LISTS}, {"class_map": {"Mass": 1}}, "multilabel", {"Mass": 1}),
        (
            1,
            {"a": ["TRUE", "FALSE"]},
            {"targets": "a", "task": "multilabel"},
            "multilabel",
            {"a": 0},
        ),
        (5, {"label": ["0|4", "4"]}, {}, "multilabel", {"0": 0, "4": 4}),
        (
            2,
            {"a": [0, 1], "b": [True, True, False]},
            {"targets": ["b", "a"]},
            "multilabel",
            {"b": 0, "a": 1},
        ),
        (1, {"a": [0, 1]}, {"targets": "a", "task": "multilabel"}, "multilabel", {"a": 0}),
        (1, {"a": [0, 1], "label": ["x"]}, {"targets": "a"}, "classification", {"0": 0, "1": 1}),
        (
            2,
            {"b": [0, 1], "a": [1, 0]},
            {"targets": "b,a", "task": "classification"},
            "classification",
            {"b": 0, "a": 1},
        ),
        (
            2,
            {"label": ["tench, Tinca", "pike, Esox"]},
            {},
            "classification",
            {"pike, Esox": 0, "tench, Tinca": 1},
        ),
        (
            1,
            {"age": [31, 45, 70]},
            {"targets": "age"},
            "regression",
            {"higher age": 0, "lower age": 1},
        ),
        (1, {"label": ["0,5", "1,25"]}, {}, "regression", {"higher output": 0, "lower output": 1}),
    ],
)
def test_the_task_is_inferred_where_there_is_no_doubt(opened, width, columns, asked, task, outputs):
    assert summary(opened(width, columns, **asked)) == (task, outputs)


@pytest.mark.parametrize(
    ("width", "columns", "asked", "message"),
    [
        (14, {"label": LISTS}, {}, "Nothing says which of the model's outputs.*--class-map"),
        (2, {"a": [0, 1], "b": [1, 0]}, {"targets": "a,b"}, "classification or --task multilabel"),
        (2, {"a": [0, -1], "b": [1]}, {"targets": "a,b"}, "uncertain"),
        (2, {"a": [0, 0.5], "b": [1]}, {"targets": "a,b", "task": "multilabel"}, "0 or 1, not 0.5"),
        (2, {"a": ["0", "?"], "b": [1]}, {"targets": "a,b"}, "In line 3 .* a is '[?]'"),
        (2, {"a": [0, 1]}, {"targets": "a,c"}, "names path, a and c"),
        (2, {"a": [0, 1]}, {"targets": "a,A"}, "each column of labels once"),
        (2, {"label": [0.5, 1.5]}, {}, "1 number for each image, but the model has 2 outputs"),
        (1, {"label": ["0.5", "big"]}, {"task": "regression"}, "'big' are not numbers"),
        (1, {"label": ["0.5", ""]}, {"task": "regression"}, "Line 3 .* has no label"),
        (1, {"label": ["1,250", "987"]}, {}, "1,250 could have thousands or decimals"),
        (2, {"a": ["1.250", "987"], "b": [1]}, {"targets": "a,b"}, "thousands or decimals"),
        (1, {"label": [0.5]}, {}, "Every image has the same"),
        (2, {"grade": ["a", "b"]}, {}, "name it with --targets.*--task classification, multilabel"),
        (2, {"label": ["a", "b", ""]}, {}, "Line 4 .* has no label.*--task multilabel"),
    ],
)
def test_doubtful_or_wrong_labels_are_refused(opened, width, columns, asked, message):
    with pytest.raises(InputError, match=message):
        opened(width, columns, **asked)


def test_lists_of_names_never_become_classes_in_silence(opened):
    inputs = opened(4, {"label": LISTS})
    assert inputs.task.name == "classification" and "--task multilabel" in inputs.warnings[-1]
    assert not opened(4, {"label": LISTS}, task="classification").warnings


def test_labels_stay_with_their_images(opened, files):
    values = np.random.default_rng(0).normal(size=(12, 2))
    images = opened(
        2, {"x": values[:, 0], "y": values[:, 1], "lot": range(12)}, targets="y,x"
    ).images
    rows = [files.index(images.root / name) for name in images.names]
    np.testing.assert_allclose(images.labels, values[rows, ::-1])
    assert (
        images.manifest_columns()["lot"].astype(int).tolist() == rows and "x" not in images.columns
    )


@pytest.mark.parametrize(
    ("width", "label", "task", "is_labelled"),
    [
        (2, lambda i: torch.tensor([i % 2, i % 3 > 0]), "multilabel", True),
        (2, lambda i: [0.1 * i, -i], "regression", True),
        (1, lambda i: 0.25 * i, "regression", True),
        (2, lambda i: {"boxes": []}, "classification", False),
        (2, None, "classification", False),
    ],
)
@pytest.mark.slow_after(1)
def test_a_dataset_gives_any_kind_of_label(files, extract, width, label, task, is_labelled):
    items = [
        Image.open(f) if label is None else (Image.open(f), label(i)) for i, f in enumerate(files)
    ]
    model = nn.Sequential(tiny_net(width), nn.Identity() if is_labelled else nn.Softmax(dim=1))
    run = extract(model, items)
    assert (run.task, run.attributes["task"]["is_labelled"]) == (task, is_labelled)
    assert run.images["name"].tolist() == list(map(str, range(12)))
    if is_labelled:
        expected = [np.ravel(label(i)) for i in range(12)]
        np.testing.assert_allclose(run.read("image_label"), expected)
    assert eclad.audit(run, model=model, data=items, seeds=0, device="cpu").outcome == "doubt"
    assert eclad.write_report(run, data=items).is_file()


def test_columns_of_labels_go_with_a_detector_or_a_segmenter(opened):
    columns, names = {"red": [0, 1], "green": [1, 0]}, {"red": 1, "green": 2}
    assert summary(opened(Squares(boxes), columns, names, targets="red,green")) == (
        "detection",
        names,
    )
    mapper = nn.Sequential(nn.Conv2d(3, 3, 1))
    mapper[0].bias.data[0] = 100  # Output 0 is the background, whatever the random weights are.
    assert summary(opened(mapper, columns, targets="red,green", task="segmentation"))[1] == names


def test_a_skipped_images_label_does_not_count(extract, files, tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    table = pd.DataFrame({"path": [*files, tmp_path / "bad.png"], "label": [0, 0.5] * 6 + [900]})
    table.to_csv(tmp_path / "list.csv", index=False)
    run = extract(tiny_net(1), tmp_path / "list.csv", skip_unreadable=True)
    assert (run.attributes["task"]["means"], run.attributes["task"]["spreads"]) == ([0.25], [0.25])


def test_a_bare_map_needs_its_task_by_name(opened, patches):
    mapper = nn.Sequential(nn.Conv2d(3, 1, 3, padding=1))
    with pytest.raises(InputError, match="add --task segmentation"):
        opened(mapper, patches)
    assert summary(opened(mapper, patches, task="segmentation")) == (
        "segmentation",
        {"output 0": 0},
    )
    assert (
        opened(Wrapped(lambda net, x: {"out": net(x)}, mapper), patches).task.name == "segmentation"
    )


@pytest.mark.parametrize(("width", "ending"), [(1, nn.Sigmoid()), (3, nn.Softmax(dim=1))])
def test_a_segmenter_may_end_in_probabilities(extract, width, ending):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, width, 1))
    options = {"task": "segmentation", "layers": ["0.1"], "class_map": {"thing": width - 1}}
    plain, squashed = (
        extract(nn.Sequential(net, end), **options) for end in (nn.Identity(), ending)
    )
    assert plain.read("found_class").any() and "probabilities" in squashed.warnings[-1]
    np.testing.assert_allclose(squashed.read("class_odds"), plain.read("class_odds"), atol=1e-4)


def tiny_detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 8, 8, 8],
        depths=[1] * 4,
        out_features=["stage1", "stage4"],
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 4}
    layers = {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label={0: "cat", 1: "dog"}, **sizes, **layers
    )
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config).eval()
    model.class_labels_classifier.bias.data[1] += 2
    return model


def test_detrs_detections_are_its_processors():
    model, inputs = tiny_detr(), torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        output = model(inputs)
    ours = read_detections(locate_detections(model, output), output, (64, 64))
    processed = transformers.DetrImageProcessor().post_process_object_detection(output, threshold=0)
    for rows, theirs in zip(ours, processed, strict=True):
        torch.testing.assert_close(rows[:, :4], theirs["boxes"])
        torch.testing.assert_close(rows[:, 5].sigmoid(), theirs["scores"])
        assert rows[:, 4].tolist() == theirs["labels"].tolist()


def tiny_segformer():
    config = transformers.SegformerConfig(
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
        id2label={0: "road", 1: "sky"},
    )
    return transformers.SegformerForSemanticSegmentation(config)


def tiny_dino():
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=64, patch_size=16
    )
    return transformers.Dinov2Model(config)


@pytest.mark.parametrize(
    ("build", "task", "names"),
    [
        (tiny_detr, "detection", {"dog"}),
        (tiny_segformer, "segmentation", {"road", "sky"}),
        (tiny_dino, "embedding", {"plain", "red"}),
    ],
)
@pytest.mark.slow_after(1)
def test_hugging_face_models_load_as_what_they_are(patches, tmp_path, build, task, names):
    torch.manual_seed(0)
    build().save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--size", 64, "--n-concepts", 3, "--device", "cpu")
    found = eclad_json("extract", patches, *options, "--out", tmp_path / "run.zarr", "--no-report")
    assert found["task"]["name"] == task and set(found["class_names"]) <= names
    assert not any("decode" in layer["name"] for layer in found["layers"])
    assert max(abs(concept["importance"]) for concept in found["concepts"]) == 1
    assert (
        len(eclad.open_run(tmp_path / "run.zarr").explain(None, patches / "red", device="cpu")) == 6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("lraspp_mobilenet_v3_large", 64),
        ("ssdlite320_mobilenet_v3_large", None),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", None),
    ],
)
def test_torchvisions_models_load_from_their_weights(patches, tmp_path, name, size):
    from torchvision.models import get_model

    torch.manual_seed(0)
    model = get_model(name, num_classes=3, weights_backbone=None)
    for part in model.modules():  # Untrained statistics would let every map fade to nothing.
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1
    model.backbone(4 * torch.randn(2, 3, 320, 320))
    if name.startswith("fasterrcnn"):
        model.roi_heads.box_predictor.cls_score.bias.data[1] += 3
        for part in (model.rpn.head.bbox_pred, model.roi_heads.box_predictor.bbox_pred):
            part.weight.data.zero_()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    options = {
        "weights": tmp_path / "weights.pt",
        "size": size,
        "max_per_class": 2,
        "device": "cpu",
    }
    options |= {"class_map": {"a": 1, "b": 2}, "min_confidence": 0.2, "method": "evidence"}
    run = eclad.extract(f"torchvision/{name}", patches, out=tmp_path / "run.zarr", **options)
    assert run.task == ("segmentation" if size else "detection")
    assert all(layer.startswith("backbone.") and "fpn" not in layer for layer in run.layers)
    assert run.read("evidence_peak").max() > 0


def test_a_detection_needs_no_deep_layer_to_have_evidence(tmp_path):
    def two_levels(net, inputs, deep):
        cells = net(inputs)
        return boxes(cells + 0 * deep(cells).mean(dim=(2, 3), keepdim=True))

    model = Wrapped(two_levels, Squares(nn.Identity()), deep=nn.AvgPool2d(2))
    data, layers = write_squares(tmp_path, 16) / "images", ["net.coarse", "others.deep"]
    run = eclad.extract(
        model, data, method="evidence", layers=layers, out=tmp_path / "run.zarr", **OPTIONS
    )
    assert set(run.concepts["evidence_for"]) == {"output 1", "output 2"}
