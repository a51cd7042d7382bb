"""Running the old and the new model on counterfactuals of images that the repair never saw."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.execution.batching import Batching, retry_on_out_of_memory
from eclad_rapids.experiments.loop import answers_to
from eclad_rapids.methods.base.engine import network_for
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.answers import Answers, Example, answers_by_target, experiments_on
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.repairs.edits import Steps, counterfactuals, draws_for
from eclad_rapids.repairs.masked_images import MaskedImages, Scenes
from eclad_rapids.sources.previews import preview_of_levels

_EDITED_AT_ONCE = 32


class Answerer:
    """Runs a model on a device as its run did. It takes the module over."""

    def __init__(self, module: nn.Module, plan: Plan, device: Device) -> None:
        self.device = device
        self.batching = Batching(device, default_batch_size(device.kind, plan.n_pixels))
        with device.computing():
            self._network = network_for(module, plan, device.torch)

    @retry_on_out_of_memory
    def logits(
        self, versions: torch.Tensor, before: Callable[[], None] = lambda: None
    ) -> torch.Tensor:
        """Run (version, image, y, x, channel) pixels. Each try calls `before` first."""
        before()
        rows = answers_to(self._network, versions, self.batching.batch_size, lambda own, _: own)
        return rows.unflatten(0, versions.shape[:2])

    def answers(self, versions: torch.Tensor) -> np.ndarray:
        """Return the head's (version, image) rows of answers."""
        with self.device.computing():
            rows = self._network.head.answers(self.logits(versions).flatten(0, 1))
            return rows.unflatten(0, versions.shape[:2]).cpu().numpy()


@dataclass(frozen=True)
class Proof:
    """Holds the images that the repair never saw, and an edit for each cause."""

    plan: Plan
    causes: Sequence[Cause]
    edits: Sequence[Steps]
    images: MaskedImages
    has: np.ndarray  # (image, cause)
    seed: int

    def answers_of(
        self, modules: Sequence[nn.Module], units: np.ndarray, device: Device
    ) -> Answers:
        """Show the old and the new model every version of each image."""
        images = self.images
        answerers = [Answerer(copy.deepcopy(module), self.plan, device) for module in modules]
        pictured = _rows_to_picture(self.plan, images, self.causes)
        parts = slices(len(images), _EDITED_AT_ONCE)
        read = images.read_ahead(parts, device)
        outputs, examples, first_of_kind = [], [], dict[tuple[int, bool, bool], int]()
        draws = draws_for(random_generator(self.seed, Stream.REPAIR_PROOF), *self.has.shape)
        for part, scenes in track(zip(parts, read, strict=True), "Testing the repair", len(parts)):
            with device.computing():
                versions = self._versions(scenes.on(device), draws[part])
            outputs.append([answerer.answers(versions) for answerer in answerers])
            for kind, row in self._kinds(np.stack(outputs[-1])):
                first_of_kind.setdefault(kind, part.start + row)
            wanted = {*pictured.tolist(), *first_of_kind.values()}
            for row in sorted(each for each in wanted if part.start <= each < part.stop):
                shown = map(preview_of_levels, versions[:, row - part.start].cpu().numpy())
                name = images.source.names[images.positions[row]]
                examples.append(Example(row, name, np.stack(list(shown))))
        found, experiments = np.concatenate(outputs, axis=2), experiments_on(self.causes)
        if images.source.labels is None:
            top = found[..., 0].astype(int)
            return Answers(self.plan, experiments, images.classes, units, self.has, top, examples)
        labels = images.source.labels[images.positions]
        return answers_by_target(self.plan, experiments, labels, units, self.has, found, examples)

    def _kinds(self, answers: np.ndarray) -> Iterator[tuple[tuple[int, bool, bool], int]]:
        """Yield each image's row for each cause, after whether that sways the old and new model.

        `answers` is (model, version, image, output).
        """
        for number, each in enumerate(experiments_on(self.causes)[: len(self.causes)]):
            is_single = self.images.source.labels is None
            says = answers[..., 0] if is_single else answers[..., each.causes[0].cued_class] > 0
            swayed = (says[:, each.given] != says[:, each.removed]).T.tolist()
            yield from (((number, old, new), row) for row, (old, new) in enumerate(swayed))

    def _versions(self, scenes: Scenes, draws: np.ndarray) -> torch.Tensor:
        """Return some images as they are, and with and without the causes of each experiment.

        Both edits of an image leave a seam, so each is the other's control.
        """
        versions = [scenes.pixels.float()]
        for experiment in experiments_on(self.causes):
            numbers = [self.causes.index(cause) for cause in experiment.causes]
            edits, own = [self.edits[number] for number in numbers], draws[:, numbers]
            versions += [counterfactuals(edits, scenes, own, given) for given in (True, False)]
        return torch.stack(versions)


def _rows_to_picture(plan: Plan, images: MaskedImages, causes: Sequence[Cause]) -> np.ndarray:
    """Return the first image of each cued class and of another, whatever the models make of it."""
    sides = (images.are_of(plan.task, cause.cued_class) for cause in causes)
    return np.unique([(is_cued.argmax(), is_cued.argmin()) for is_cued in sides])
