"""The cheap methods of repair, which fit the last layer anew to features that are computed once.

Weighting the groups follows Kirichenko et al. (2023), and projecting a cause out follows Anders et
al. (2022).
"""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from eclad_rapids.backend.device import Device
from eclad_rapids.models.tracing import probe_input
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.edits import Steps
from eclad_rapids.repairs.lesson import CLEARLY_LOWER, FOLDS, Attempt, Lesson, Scorer, minimise
from eclad_rapids.repairs.proof import Answerer
from eclad_rapids.tasks.logit_location import CLASSES

WEIGHTED, PROJECTED = "weighted groups", "projection"

_PENALTIES = (3, 0.3, 0.03, 0.003)  # for features whose spread is 1
_MAX_IMAGES, _MAX_PER_CLASS = 2000, 20  # whichever is more
_ANEW_FROM = 30  # images of each class. With fewer, the fit stays near the old weights.
_MAX_WEIGHT = 4  # of an unedited image in a rare group
_ROUNDING = 0.05  # in a loss


class Layer(NamedTuple):
    """Holds a linear layer's (output, feature) weights and its biases."""

    weight: torch.Tensor
    bias: torch.Tensor

    def outputs(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self.weight.T + self.bias


def last_layer_of(module: nn.Module, plan: Plan) -> str | None:
    """Return the name of the last linear or convolutional layer that the model runs."""
    called: list[str] = []
    with ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if isinstance(part, nn.Linear | nn.Conv2d):
                hooks.enter_context(part.register_forward_hook(lambda *_, n=name: called.append(n)))
        module(probe_input(module, plan.preprocessing))
    return called[-1] if called else None


def refitted(
    module: nn.Module, lesson: Lesson, edits: Sequence[Steps], device: Device
) -> tuple[nn.Module, list[Attempt]] | None:
    """Return a copy with the best of the refitted last layers, and the attempts, the best first.

    Return None unless the model's output is that of a linear layer with biases.
    """
    name, plan = last_layer_of(module, lesson.plan), lesson.plan
    if (
        name is None
        or type(layer := module.get_submodule(name)) is not nn.Linear
        or layer.bias is None
    ):
        return None
    per_class = max(_MAX_PER_CLASS, _MAX_IMAGES // plan.n_classes)
    turns = pd.Series(lesson.folds).groupby([lesson.images.classes, lesson.folds]).cumcount()
    lesson = lesson.only(turns.to_numpy() < per_class / FOLDS)
    answerer, seen = Answerer(own := copy.deepcopy(module), plan, device), []
    own.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    features, logits = [], []
    for versions in lesson.versions(edits, device):
        logits.append(answerer.logits(versions, before=seen.clear))
        if (inputs := torch.cat(seen)).shape != (versions.shape[:2].numel(), layer.in_features):
            return None
        features.append(inputs.float().unflatten(0, versions.shape[:2]))
    with device.computing(), torch.inference_mode(False):
        old = Layer(*(device.send(each.detach().float()) for each in (layer.weight, layer.bias)))
        fitter = _Fitter(lesson, torch.cat(features, dim=1), old, device)
        if not fitter.explains(Scorer(lesson, device).losses(torch.cat(logits, dim=1))[0]):
            return None
        found = [fitter.best(PROJECTED), fitter.best(WEIGHTED)]
    if found[1][0] < CLEARLY_LOWER * found[0][0]:
        found.reverse()
    new = copy.deepcopy(module)
    new.get_submodule(name).load_state_dict(found[0][2]._asdict())
    return new, [attempt for _, attempt, _ in found]


class _Fitter:
    """Holds (version, image, feature) features, of which the last version is the unedited one."""

    def __init__(self, lesson: Lesson, features: torch.Tensor, old: Layer, device: Device) -> None:
        self._lesson, self._features, self._old, self._device = lesson, features, old, device
        plan = lesson.plan
        is_one_for_two = len(old.bias) == 1 and plan.head.location.form == CLASSES

        def as_logits(outputs: torch.Tensor) -> torch.Tensor:
            both = torch.cat([-outputs, outputs], dim=1) / 2 if is_one_for_two else outputs
            return plan.head.as_logits(both)

        self._scorer = Scorer(lesson, device, as_logits)
        self._mean = features.mean(dim=(0, 1))
        self._spread = (features - self._mean).square().mean().sqrt().clamp(min=1e-9)
        # The old weights also hold what no image here shows, such as other outputs.
        counts = np.bincount(lesson.classes, minlength=plan.n_classes)
        is_all = plan.task.is_exclusive and len(old.bias) <= plan.n_classes
        self._is_anew = is_all and counts.min() >= _ANEW_FROM

    def _send(self, values: np.ndarray) -> torch.Tensor:
        return self._device.send(torch.tensor(values, dtype=torch.float32))

    def explains(self, losses: torch.Tensor) -> bool:
        """Say whether the old layer gives the whole model's losses, and so is all that is left."""
        own = self._scorer.losses(self._old.outputs(self._features))[0]
        return bool(((own - losses).abs() <= _ROUNDING * (1 + losses)).float().mean() > 0.9)

    def _directions(self) -> torch.Tensor:
        """Return how each cause moves the features: once as it is pasted, and once as it is."""
        edited, unedited = self._features[:-1], self._features[-1]
        pasted = self._send(self._lesson.is_given - 0.5).flatten(0, 1).T @ edited.flatten(0, 1)
        has = self._lesson.has - self._lesson.has.mean(axis=0)
        real = self._send(has).T @ (unedited - edited.mean(dim=0))
        return nn.functional.normalize(torch.cat([pasted, real]), dim=1)

    def _group_weights(self) -> np.ndarray:
        """Weigh the unedited images so that in each class, those with and without count alike."""
        lesson = self._lesson
        groups = lesson.classes, lesson.has.any(axis=1).astype(int)
        counts = np.zeros((lesson.classes.max() + 1, 2))
        np.add.at(counts, groups, 1)
        # The class with the rarest group sets the weight of all, so that none outweighs another.
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        return _MAX_WEIGHT * shares[lesson.classes].min() / shares[groups]

    def best(self, method: str) -> tuple[float, Attempt, Layer]:
        """Choose a method's penalty by cross-validation. Return its loss, attempt and layer."""
        lesson, scorer, features = self._lesson, self._scorer, self._features
        weights, basis = scorer.weights.repeat(len(features), 1), features[0, :0]
        if method == WEIGHTED:
            weights[-1] *= self._send(self._group_weights())
        else:
            _, sizes, axes = torch.linalg.svd(self._directions(), full_matrices=False)
            basis = axes * (sizes > 1e-3)[:, None]
        found = []
        for penalty in _PENALTIES:
            unseen = torch.zeros_like(self._old.outputs(features[:-1]))
            for fold in np.unique(lesson.folds):
                is_held = self._send(lesson.folds == fold)
                layer = self._fitted(weights * (1 - is_held), basis, penalty)
                unseen += is_held[:, None] * layer.outputs(features[:-1])
            found.append((scorer.relative_loss(unseen), penalty, unseen))
        loss, penalty, unseen = min(found, key=lambda each: each[0])
        layer = self._fitted(weights, basis, penalty)
        centre = layer.outputs(self._mean)
        scale = scorer.best_scale(unseen, centre.expand_as(unseen))
        hits = scorer.losses(centre.expand_as(unseen).lerp(unseen, scale))[1].cpu().numpy()
        validated = scorer.relative_loss(unseen, scorer.weights * self._send(lesson.folds == 0))
        attempt = Attempt(method, validated, lesson.worst_group(hits))
        return loss, attempt, Layer(scale * layer.weight, centre.lerp(layer.bias, scale))

    def _fitted(self, weights: torch.Tensor, basis: torch.Tensor, penalty: float) -> Layer:
        """Fit a layer that ignores the directions of an orthonormal basis."""
        old, centred = self._old, (self._features - self._mean) / self._spread
        start = old.weight * self._spread * (not self._is_anew)
        centre = old.outputs(self._mean) * (not self._is_anew)
        unit = float(np.mean(self._lesson.plan.task.spreads or 1))  # of a regressor's outputs
        change, shift = torch.zeros_like(start), torch.zeros_like(centre)

        def layer() -> Layer:
            weight = start + unit * change
            return Layer(weight - weight @ basis.T @ basis, centre + unit * shift)

        def loss() -> torch.Tensor:
            fit = self._scorer.loss(layer().outputs(centred), weights)
            return fit + 2 * penalty * change.square().sum()

        minimise(loss, change, shift)
        weight = layer().weight / self._spread
        return Layer(weight, layer().bias - weight @ self._mean)
