"""The worker that runs a finished run's model again, and keeps the images that it has drawn."""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.constants import constant
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.kept_images import KeptImages
from eclad_rapids.experiments import patterns
from eclad_rapids.experiments.draw import Draw
from eclad_rapids.experiments.edit import (
    CONCEPT,
    PATTERN,
    REGION_EDITS,
    SURROUNDINGS,
    Edit,
    frame_mask,
)
from eclad_rapids.experiments.expected_region import ExpectedRegion
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.partners import Partners, describe_partners
from eclad_rapids.experiments.suspects import Placement, Suspect
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.methods.eclad.engine import Engine
from eclad_rapids.references.names import Glossary, Lexicon
from eclad_rapids.references.networks import References
from eclad_rapids.runs.regions import masks_of, union_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.windows import Window, resize_labels


class Setup(NamedTuple):
    """Holds what a job of experiments sends to each worker, as its `extra`."""

    edits: Mapping[str, Edit]
    units: np.ndarray  # by image: those with the same number are not independent
    audited: np.ndarray  # the sorted positions of a sample with some images of each class
    only_audited: bool  # whether the user has ruled out adding others to that sample
    region: ExpectedRegion | None
    limits: Limits
    glossary: Glossary | None = None  # None without the references
    suspects: Mapping[str, Suspect] = {}  # by key

    def draw(self, run: StoredRun) -> Draw:
        return Draw(run, self.units, self.audited, self.limits, only=self.only_audited)


class ExperimentWorker(RunWorker):
    """Runs a finished run's model on its images, which tasks name by their positions in the run."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.setup: Setup = job.extra
        self.edits = self.setup.edits
        self.engine = Engine(self.load_model(), self.plan, self.batching)
        self._kept = job.kept or KeptImages()
        self._partners: dict[str, Partners] = {}
        self._describing = threading.Lock()

    @property
    def region(self) -> ExpectedRegion:
        assert self.setup.region is not None
        return self.setup.region

    @cached_property
    def draw(self) -> Draw:
        return self.setup.draw(self.run)

    @cached_property
    def given(self) -> sparse.csr_array:
        """The classes that the model gives each image."""
        return self.run.answers.given()

    @cached_property
    def _digests(self) -> np.ndarray:
        return self.store.read("image_digest")

    @cached_property
    def references(self) -> References:
        assert self.setup.glossary is not None
        return References(self.setup.glossary.files, self.batching)

    @cached_property
    def lexicon(self) -> Lexicon:
        assert self.setup.glossary is not None
        _, vocabulary, class_words = self.setup.glossary
        meanings = map(self.references.phrase_meanings, (list(vocabulary), class_words))
        return Lexicon(vocabulary, *meanings)

    @cached_property
    def _geometry(self) -> tuple[np.ndarray, np.ndarray]:
        return self.store.read("image_size"), self.store.read("image_window")

    def geometry(self, image: int) -> tuple[np.ndarray, Window]:
        """Return an image's own size, and the window of it that the model sees."""
        size, window = self._geometry[0][image], Window(*self._geometry[1][image])
        return size, window if window.is_known else Window.whole(tuple(size))

    @property
    def is_padded(self) -> bool:
        return self.plan.preprocessing.fill is not None

    def extents(self, images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Return the height, width, top and left of each image in an input drawn at `size`."""
        if not self.is_padded:
            return np.broadcast_to((*size, 0, 0), (*images.shape, 4))
        own, windows = (each[images] for each in self._geometry)
        corners, scales = windows[..., :2], size / (windows[..., 2:] - windows[..., :2])
        starts = (-corners * scales).round().clip(0, np.subtract(size, 1))
        ends = ((own - corners) * scales).round().clip(starts + 1, size)
        return np.concatenate([ends - starts, starts], axis=-1).astype(int)

    def own_part(self, image: int, size: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the rows and columns that an image fills of an input drawn at `size`."""
        height, width, top, left = self.extents(np.array(image), size)
        return slice(top, top + height), slice(left, left + width)

    def frame(self, image: int, size: tuple[int, ...]) -> np.ndarray:
        """Return the (y, x) mask of an image's frame, in an input drawn at `size`."""
        mask, own = np.zeros(size, bool), self.own_part(image, size)
        mask[own] = frame_mask(*mask[own].shape)
        return mask

    def placements(self, images: np.ndarray, turns: np.ndarray | int = 0) -> Iterator[Placement]:
        for image, turn in np.broadcast(images, turns):
            rng = random_generator(self.plan.settings.seed, Stream.SUSPECT_PLACES, image, turn)
            yield *self.geometry(image), rng

    def upload(self, values: np.ndarray) -> torch.Tensor:
        """Start copying an array to the device, which the caller holds."""
        return self.device.send(torch.tensor(values))

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        return self.device.download({0: tensor})[0]

    def in_block(self, block: int, positions: np.ndarray) -> np.ndarray:
        """Return those of some sorted positions that lie in a block."""
        return positions[self.plan.indices_in_block(block, positions)]

    def decode(self, positions: np.ndarray) -> torch.Tensor:
        """Read some images on the host, and refuse those that have changed since the run."""
        batch = self.images.read_many(positions.tolist(), self.device)
        differs = batch.digests != self._digests[positions]
        if changed := [self.images.names[i] for i in positions[differs]]:
            raise InputError(f"{some_of(changed)} changed since the run. Give its own --data.")
        return batch.pixels

    def pixels(self, positions: np.ndarray) -> torch.Tensor:
        """Return some images on the device. Only those that are not there yet are decoded."""
        kept = {image: self._kept.get(image) for image in positions.tolist()}
        found = {image: pixels for image, pixels in kept.items() if pixels is not None}
        missing = sorted(kept.keys() - found.keys())
        decoded = self.decode(np.array(missing)) if missing else None
        with self.device.computing():
            if decoded is not None:
                for image, pixels in zip(missing, self.device.send(decoded), strict=True):
                    found[image] = self._kept.keep(image, pixels, self.device)
            return torch.stack([found[image] for image in positions.tolist()])

    def regions(self, positions: np.ndarray) -> np.ndarray:
        """Read the labels or masks of some images."""
        return self.run.rows_of(self.run.traits.region_array, positions)

    def partners(self, edit: str) -> Partners:
        with self._describing:
            if edit not in self._partners:
                self._partners[edit] = describe_partners(self, edit)
        return self._partners[edit]

    def masks(self, pairs: pd.DataFrame, regions: np.ndarray | None = None) -> np.ndarray:
        """Return the (pair, y, x) regions that one of the `REGION_EDITS` exchanges."""
        if pairs["edit"].iloc[0] != CONCEPT:
            return np.stack(list(map(self.region.grown, pairs["image"])))
        regions = self.regions(pairs["image"].to_numpy()) if regions is None else regions
        return np.concatenate(list(map(masks_of, regions, pairs[["target"]].to_numpy())))

    def places(self, pairs: pd.DataFrame) -> Callable[[slice], torch.Tensor] | None:
        """Prepare the `where` of one edit's pairs. Return a function that gives some rows of it."""
        if (edit := pairs["edit"].iloc[0]) == PATTERN:
            keys = list(zip(pairs["target"], pairs["turn"] % 2, strict=True))
            made = {key: self._pattern(*key) for key in set(keys)}
            return lambda rows: torch.stack([made[key] for key in keys[rows]])
        if edit == SURROUNDINGS:
            found = self.run.found_classes(pairs["image"].to_numpy())
            boxes = found == pairs["target"].to_numpy()[:, None, None]
            return lambda rows: self.upload(boxes[rows, None])
        if edit not in REGION_EDITS:
            return None
        masks = self._pair_masks(pairs)
        bits = (masks[:, 0] + np.uint8(2) * masks[:, 1] + np.uint8(4) * masks[:, 2])[:, None]
        values = constant(torch.tensor, self.device.torch, (1, 2, 4)).byte()[:, None, None]
        return lambda rows: (self.upload(bits[rows]) & values) > 0

    def _pattern(self, target: int, half: int) -> torch.Tensor:
        if (pattern := self._kept.get((PATTERN, target, half))) is not None:
            return pattern
        sides = list(map(self.pixels, self.draw.pattern_images(target, half)))
        pattern = self.batching.retrying(lambda: patterns.difference(*sides))
        with self.device.computing():
            return self._kept.keep(
                (PATTERN, target, half), patterns.of_length_one(pattern), self.device
            )

    def _pair_masks(self, pairs: pd.DataFrame) -> np.ndarray:
        """Return each pair's three (y, x) masks: its region, that moved at random, and what stays.

        The donor's evidence stays, unless the pair is contested. So do the image's more important
        concepts, which a halo would otherwise grow into. Nothing stays where a user's mask is.
        """
        edit, seed = pairs["edit"].iloc[0], self.plan.settings.seed
        regions = self.regions(pairs["image"].to_numpy()) if edit == CONCEPT else None
        masks, partners = self.masks(pairs, regions), self.partners(edit)
        moved = np.zeros_like(masks)
        for mask, sham, pair in zip(masks, moved, pairs.itertuples(), strict=True):
            rng = random_generator(seed, Stream.SHAM_PLACES, pair.image, pair.target, pair.turn)
            part = self.own_part(pair.image, mask.shape)
            sham[part] = np.roll(mask[part], rng.integers(mask[part].shape), (0, 1))
        evidence = partners.on_host[np.searchsorted(partners.images, pairs["donor"])]
        stays = resize_labels(evidence, masks.shape[1:])
        if regions is None:
            stays = stays & ~masks
        else:
            stronger = {target: self._stronger_than(target) for target in set(pairs["target"])}
            own = np.stack(list(map(union_of, regions, map(stronger.__getitem__, pairs["target"]))))
            stays = (stays & ~pairs["is_contested"].to_numpy()[:, None, None]) | (own & ~masks)
        return np.stack([masks, moved, stays], axis=1)

    def _stronger_than(self, concept: int) -> np.ndarray:
        """Return the more important concepts that may tell the same class."""
        summary = self.run.summary
        is_stronger = abs(summary.importance) > abs(summary.importance[concept])
        return np.flatnonzero(
            is_stronger & summary.telling_concepts[:, summary.class_to_test(concept)]
        )
