"""LayerCAM (Jiang et al., 2021), from Jacob Gildenblat's `grad-cam` package."""

from contextlib import closing

import numpy as np
from pytorch_grad_cam import LayerCAM

import eclad_rapids as eclad
from benchmarks.mask_scores import Scores, Truth, iou_of
from eclad_rapids.api.results.run import reopen_run
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.methods.original_inputs import model_of_run
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.sources.preprocessing import normalise

_LAYERS = ("layer1", "layer2", "layer3", "layer4")
_THRESHOLDS = np.arange(1, 20) / 20


def _maps(run: eclad.Run) -> np.ndarray:
    """Return the (image, y, x) maps for the predicted class, fused over ResNet's four stages."""
    stored = reopen_run(run)
    plan, files = stored.plan, stored.source(None)
    model, *_ = model_of_run(stored, ModelSource(None, None))
    layers = [model.get_submodule(name) for name in _LAYERS]
    with closing(Device()) as host, LayerCAM(model.requires_grad_(), layers) as cam:
        batches = (files.read_many(range(len(files))[rows], host) for rows in slices(len(files), 8))
        return np.concatenate([cam(normalise(plan.preprocessing, b.pixels), None) for b in batches])


def layer_cam_scores(run: eclad.Run, truth: Truth) -> Scores:
    """Score LayerCAM on a run's model and images, at the threshold that suits them best.

    Like a concept, it marks nothing in an image that the model takes for a sound one.
    """
    is_flagged = run.images["predicted_name"].isin(truth.marked_classes).to_numpy()
    maps = _maps(run) * is_flagged[:, None, None]
    return max((truth.scores(maps > level) for level in _THRESHOLDS), key=iou_of)
