"""Each task's importances and evidence, against dense tensors and its score written out plainly."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

from examples.detector_checkpoints import detector
from tests import oracle
from tests.helpers import Wrapped, assert_close, model_inputs, tiny_net
from tests.test_evidence import upsampled

PLAIN = {"mean": 0, "std": 1, "batch_size": 5}


def centred(model, last, root, axes=0):
    """Shift a random model's outputs, which would otherwise give every image the same answer."""
    pixels = np.stack([Image.open(file) for file in sorted(root.rglob("*.png"))])
    with torch.no_grad():
        last.bias -= model(torch.tensor(pixels / 255).float().permute(0, 3, 1, 2)).mean(dim=axes)
    return model


def with_labels(root, folder, labels):
    table = pd.DataFrame(labels, columns=[*"abc"][: labels.shape[1]])
    table.assign(path=sorted(root.rglob("*.png"))).to_csv(folder / "labels.csv", index=False)
    return {"data": folder / "labels.csv", "targets": list(table)}


def multilabel(root, folder):
    labels = np.random.default_rng(0).integers(2, size=(12, 3))
    model = tiny_net(3)
    options = with_labels(root, folder, labels)
    return centred(model, model[-1], root), options, lambda out: out, labels > 0


def regression(root, folder):
    labels = np.random.default_rng(0).normal(size=(12, 2))
    labels = (labels - labels.mean(axis=0)) * (3, 0.1)
    model = tiny_net(2)

    def scores(out):
        a, b = (out / torch.tensor(labels.std(axis=0))).T
        return torch.stack([a, -a, b, -b], dim=1)

    options = with_labels(root, folder, labels)
    return centred(model, model[-1], root), options, scores, np.ones((12, 4), bool)


def segmentation(root, _folder):
    torch.manual_seed(0)
    model = nn.Sequential(*tiny_net()[:3], nn.Conv2d(10, 3, 1), nn.Upsample(scale_factor=4))

    def scores(out):
        sums = [(out[:, k] * (out.argmax(dim=1) == k)).mean(dim=(1, 2)) for k in (1, 2)]
        return torch.stack(sums, dim=1)

    options = {"task": "segmentation", "layers": ["0", "1", "2"], "class_map": {"a": 1, "b": 2}}
    return centred(model, model[3], root, (0, 2, 3)), options, scores, None


def summed_log_odds(limit):
    def scores(found):
        sums = [
            each["scores"].logit()[(each["labels"] == k) & (each["scores"] > limit)].sum()
            for each in found
            for k in (1, 2)
        ]
        return torch.stack(sums).view(-1, 2)

    return scores


def detection_options(model, root):
    """Count only the surest detections, so that some images lack a class."""
    pixels = np.stack([Image.open(file) for file in sorted(root.rglob("*.png"))])
    with torch.no_grad():
        found = model(torch.tensor(pixels / 255).float().permute(0, 3, 1, 2))
    best = [[f["scores"][f["labels"] == k].max() for f in found] for k in (1, 2)]
    limit = float(np.median(best, axis=1).min())
    options = {"class_map": {"one": 1, "two": 2}, "min_confidence": limit}
    return model, options | {"layers": ["backbone.0", "backbone.3"]}, summed_log_odds(limit), None


def smooth_backbone():
    stages = tiny_net()
    backbone = nn.Sequential(*stages[0], nn.Identity(), nn.Conv2d(6, 24, 3, 2, 1), nn.Tanh())
    backbone.out_channels = 24
    return backbone


def faster_rcnn(root, _folder):
    torch.manual_seed(0)
    model = detector().eval()
    model.backbone, model.roi_heads.box_predictor = smooth_backbone(), FastRCNNPredictor(64, 3)
    model.transform.min_size, model.transform.max_size = (32,), 32
    return detection_options(model, root)


def retinanet(root, _folder):
    torch.manual_seed(0)
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    model = RetinaNet(smooth_backbone(), 3, 32, 32, anchor_generator=anchors).eval()
    head = model.head.classification_head
    head.conv = nn.Identity()
    nn.init.normal_(head.cls_logits.weight, std=0.2)
    nn.init.constant_(head.cls_logits.bias, -1)
    return detection_options(model, root)


def embedding(root, _folder):
    model = tiny_net(9)

    def scores(out):
        means = functional.normalize(out.detach()).view(2, 6, -1).mean(dim=1)
        return functional.cosine_similarity(out[:, None], means, dim=2)

    groups = np.repeat(np.eye(2, dtype=bool), 6, axis=0)
    return centred(model, model[-1], root), {"task": "embedding"}, scores, groups


def dense(run, model, scores, root):
    """Return the scores, the layers' activations, and each class's gradients, in float64."""
    scorer = Wrapped(lambda net, inputs: scores(net(inputs)), copy.deepcopy(model).double())
    inputs, layers = model_inputs(run, root), [f"net.{name}" for name in run.layers]
    return scorer(inputs).detach(), *oracle.run_network(
        scorer, inputs, layers, range(len(run.class_names))
    )


@pytest.mark.parametrize(
    "case", [multilabel, regression, segmentation, faster_rcnn, retinanet, embedding]
)
@pytest.mark.slow_after(6)
def test_importances_are_the_oracles(extract, patches, tmp_path, device_name, case):
    model, options, scores, groups = case(patches, tmp_path)
    run = extract(model, **options, **PLAIN, device=device_name, descriptors="store")
    values, activations, gradients = dense(run, model, scores, patches)
    lads = oracle.descriptors(activations, (32, 32))
    labels = torch.from_numpy(run.read("labels").astype(int))
    nearest = oracle.nearest_centroid(lads, torch.from_numpy(run.read("centroids")))
    assert (nearest == labels).double().mean() >= 0.9999
    maps = [oracle.sensitivities(lads, oracle.descriptors(each, (32, 32))) for each in gradients]
    groups = values != 0 if groups is None else torch.from_numpy(groups)
    expected = oracle.contrastive_sensitivity(labels, maps, groups, 4)
    assert_close(run.read("contrastive_sensitivity"), expected, 1e-3)
    assert_close(run.gradients(1).compute(), oracle.descriptors(gradients[1], (32, 32)), 1e-3)


@pytest.mark.parametrize("case", [multilabel, regression, embedding])
def test_forward_mode_and_focus_take_the_task(extract, patches, tmp_path, case):
    model, options, *_ = case(patches, tmp_path)
    runs = [
        extract(model, **options, **PLAIN, focus=True, scoring=way)
        for way in ("forward", "backward")
    ]
    assert [run.attributes["scoring"] for run in runs] == ["forward", "backward"]
    assert_close(*(run.read("sensitivity_sum") for run in runs), 1e-3)


def dense_evidence(activations, gradients, references, k):
    """Return one class's evidence in every image, against the images that `references` mark."""
    maps = []
    for layer, gradient in zip(activations, gradients, strict=True):
        usual = layer[references[k]]
        floor = np.mean(
            [layer[each].var(dim=(0, 2, 3), correction=0).mean() for each in references]
        )
        overall = usual.var(dim=(0, 2, 3), correction=0)
        variance = usual.var(dim=0, correction=0) + (overall / 2 + floor / 100)[:, None, None]
        deviations = layer - usual.mean(dim=0)
        surprise = (deviations**2 / variance).mean(dim=1, keepdim=True)
        cells = surprise.sqrt() * (deviations * gradient).clamp(min=0).sum(dim=1, keepdim=True)
        if (step := 32 // cells.shape[-1]) == 2:
            cells = functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
        maps.append(upsampled(cells, step, 32))
    return torch.cat(maps, dim=1).prod(dim=1) ** (1 / len(maps))


@pytest.mark.parametrize("case", [multilabel, regression, segmentation, retinanet, embedding])
@pytest.mark.slow_after(5)
def test_each_given_class_has_the_oracles_evidence(extract, patches, tmp_path, device_name, case):
    model, options, scores, groups = case(patches, tmp_path)
    options |= {"method": "evidence", "n_concepts": None, "device": device_name}
    run = extract(model, **options, **PLAIN)
    values, activations, gradients = dense(run, model, scores, patches)
    is_given = values > 0 if groups is not None else values != 0
    if case is regression:
        groups = np.stack(
            [run.images["a"] > 0, run.images["a"] < 0, run.images["b"] > 0, run.images["b"] < 0], 1
        )
    if case is embedding:
        is_given = values == values.amax(dim=1, keepdim=True)
        margin = [first - second for first, second in zip(*gradients, strict=True)]
        gradients = [margin, [-layer for layer in margin]]
    slots = run.read("evidence_class").reshape(12, -1)
    assert [sorted(row[row >= 0]) for row in slots] == [list(row.nonzero()) for row in is_given]
    assert case is embedding or (slots[:, 1] >= 0).any()
    lacking = np.ones((len(gradients), 12), bool) if groups is None else ~groups.T
    references = torch.tensor(lacking | (lacking.sum(axis=1, keepdims=True) < 5))
    maps = [
        dense_evidence(activations, of_class, references, k) * is_given[:, k, None, None]
        for k, of_class in enumerate(gradients)
    ]
    maps = torch.stack(maps, dim=1).numpy()
    peaks = maps.max(axis=(2, 3))
    expected = np.take_along_axis(peaks, slots, axis=1) * (slots >= 0)
    np.testing.assert_allclose(run.read("evidence_peak").reshape(12, -1), expected, rtol=3e-3)
    scaled = maps / np.where(peaks, peaks, 1)[..., None, None]
    assert_close(run.evidence().compute(), scaled.max(axis=1), 0.005)
