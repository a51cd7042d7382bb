"""Both scores on a real, untrained Faster R-CNN."""

import numpy as np
import pytest
import torch
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.detectors import box_logits
from eclad_rapids.scores.heads import best_detections
from examples.detector_checkpoints import detector
from tests.helpers import write_concepts
from tests.simulated_gpu import REAL_AND_SIMULATED


@pytest.fixture
def model():
    torch.manual_seed(0)
    network = detector().eval()
    network.roi_heads.box_predictor = FastRCNNPredictor(64, 3)
    # With no regression, a detection's box is the one that the box head scored.
    for parameter in network.roi_heads.box_predictor.bbox_pred.parameters():
        parameter.data.zero_()
    return network


@pytest.mark.parametrize("label", [None, 1, 2])
@torch.no_grad()
def test_the_fixed_box_scores_as_the_detection_did(model, label):
    images = torch.rand(2, 3, 48, 96, generator=torch.Generator().manual_seed(0))
    labels, scores, boxes = best_detections(model, images, label)
    for found, best in zip(model(list(images)), scores, strict=True):
        assert (
            best
            == (
                found["scores"] if label is None else found["scores"][found["labels"] == label]
            ).max()
        )
    again = box_logits(model, images, boxes).softmax(dim=1)[[0, 1], labels]
    np.testing.assert_allclose(again, scores, rtol=1e-4)


@pytest.mark.parametrize("where", ["cpu", *REAL_AND_SIMULATED])
@pytest.mark.slow_after(1)
def test_images_with_no_detection_are_counted_and_listed(model, patches, tmp_path, where):
    options = {"steps": 3, "device": where, "workers": 0}
    everything = eclad.consistency(model, patches, out=tmp_path / "all", **options).images
    model.roi_heads.score_thresh = everything["confidence"].median()
    missed = everything["name"][everything["confidence"] < model.roi_heads.score_thresh].tolist()
    assert len(missed) == 6

    result = eclad.consistency(model, patches, out=tmp_path / "c", **options)
    assert (result.without_detection, result.models["without_detection"][0]) == (missed, 6)
    assert result.score == pytest.approx(
        everything["score"][~everything["name"].isin(missed)].mean(), abs=1e-3
    )
    assert missed[-1] in eclad.write_report(result).read_text()
    concepts = write_concepts(tmp_path / "concepts")
    fair = eclad.fairness(
        model, patches, concepts, out=tmp_path / "f", attribution="integrated-gradients", **options
    )
    assert (fair.without_detection, fair.pairs["images"].sum()) == (missed, 6)

    model.roi_heads.score_thresh = 0.99
    with pytest.raises(InputError, match="detects nothing in any of the 12 images"):
        eclad.consistency(model, patches, out=tmp_path / "none", **options)
