"""Choosing the images that a region is exchanged with.

An image's *donor* is a similar one that the model gives another class. The sham's pixels come from
the image most like the donor, among those of its class. For a segmenter or a detector, those two
only lack the class in the first image's place.

An exchange must not touch the donor's own evidence. If it did, pasting bare background would
"work" by covering that up.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.experiments.trials import NO_IMAGE
from eclad_rapids.runs.regions import union_of
from eclad_rapids.sources.windows import resize_labels
from eclad_rapids.tasks.answers import UNCLEAR

if TYPE_CHECKING:
    from eclad_rapids.experiments.worker import ExperimentWorker

_SIDE = 32  # of a thumbnail
_MAX_SHARED = 0.25  # of the image's place, in which a donor may have the class too
_AT_ONCE = 64  # images


class Partners(NamedTuple):
    """Holds small versions of the images that may be donors."""

    images: np.ndarray  # their sorted positions in the run
    thumbnails: torch.Tensor  # (image, value)
    distances: np.ndarray  # (image, image), between those
    evidence: torch.Tensor  # (image, y, x): the main concepts that may tell the image's own class
    on_host: np.ndarray  # the same


class Candidates(NamedTuple):
    """Holds how well each partner suits each image, as (image, partner) arrays."""

    distances: np.ndarray
    covered: np.ndarray  # the share of the image's region in which the partner's evidence lies
    is_suitable: np.ndarray
    kinds: np.ndarray  # (partner,): those with the same number can stand in for each other


def small_masks(masks: torch.Tensor) -> torch.Tensor:
    """Shrink (mask, y, x) masks to float thumbnails, with a margin of one cell."""
    return functional.max_pool2d(functional.adaptive_max_pool2d(masks.float(), _SIDE), 3, 1, 1)


def thumbnails(pixels: torch.Tensor) -> torch.Tensor:
    planes = (part.permute(0, 3, 1, 2).float() for part in pixels.split(_AT_ONCE))
    return torch.cat([functional.adaptive_avg_pool2d(x, _SIDE).flatten(1) for x in planes])


def distances_between(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.cdist(first.double(), second.double())  # TF32 would round the difference away.


def describe_partners(worker: "ExperimentWorker", edit: str) -> Partners:
    """Make the partners' thumbnails. For the masks' edit, what those mark counts as evidence."""
    run, images, small, evidence = worker.run, worker.draw.partners, [], []
    for part in (images[rows] for rows in slices(len(images), _AT_ONCE)):
        is_telling = worker.given[part] @ run.summary.telling_concepts.T > 0
        is_telling &= run.rows_of("pixel_count", part) > 0
        sizes = is_telling * abs(run.summary.importance)
        is_main = is_telling & (sizes >= sizes.max(axis=1, keepdims=True, initial=0) / 2)
        masks = np.stack(list(map(union_of, worker.regions(part), map(np.flatnonzero, is_main))))
        if edit == MASKS:
            masks |= np.stack(list(map(worker.region.grown, part)))
        pixels = worker.pixels(part)
        with worker.device.computing():
            small.append(thumbnails(pixels))
            evidence.append(small_masks(worker.upload(masks)))
    with worker.device.computing():
        shrunk, shown = torch.cat(small), torch.cat(evidence)
        distances = distances_between(shrunk, shrunk)
    apart = worker.download(distances).copy()
    np.fill_diagonal(apart, np.inf)
    return Partners(images, shrunk, apart, shown, worker.download(shown) > 0)


def choose_donors(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Record:
    """Give pairs their `donor` and `donor_sham`, or `NO_IMAGE`, and say which are contested.

    Rows that have a donor already are their tests' earlier pairs.
    """
    edit, is_new = pairs["edit"].iloc[0], pairs["donor"].to_numpy() == NO_IMAGE
    partners, new = worker.partners(edit), pairs[is_new].reset_index(drop=True)
    pixels, masks = worker.pixels(new["image"].to_numpy()), worker.masks(new)
    with worker.device.computing():
        small = small_masks(worker.upload(masks)).flatten(1)
        covered = small @ partners.evidence.flatten(1).T / small.sum(dim=1, keepdim=True)
        both = torch.stack([distances_between(thumbnails(pixels), partners.thumbnails), covered])
    distances, covered = worker.download(both)
    donors, lenders = np.full((2, len(new)), NO_IMAGE)
    is_contested = np.zeros(len(new), bool)
    for (target, output), rows in new.groupby(["target", "output"]).indices.items():
        images, earlier = (
            new["image"].to_numpy()[rows],
            pairs[~is_new & (pairs["target"] == target)],
        )
        suitable = _suitable(worker, partners.images, images, output)
        met = np.searchsorted(partners.images, earlier["donor"].to_numpy())
        history = list(zip(earlier["image"].tolist(), met.tolist(), strict=True))
        found = Candidates(distances[rows], covered[rows], *suitable)
        for row, donor, lender in matched(images, found, partners.distances, history):
            donors[rows[row]], lenders[rows[row]] = partners.images[[donor, lender]]
            is_contested[rows[row]] = found.covered[row, donor] >= 0.5
    return {"donor": donors, "donor_sham": lenders, "is_contested": is_contested}


def _suitable(
    worker: "ExperimentWorker", partners: np.ndarray, images: np.ndarray, output: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `is_suitable` and `kinds` of `Candidates`. A donor needs another of its kind."""
    if worker.plan.task.is_spatial:
        position, size = worker.plan.class_outputs.index(output), (2 * _SIDE, 2 * _SIDE)
        found = (
            resize_labels(worker.run.rows_of("found_class", x), size) for x in (images, partners)
        )
        own, theirs = ((x == position + 1).reshape(len(x), -1).astype(np.float32) for x in found)
        lacks = own @ theirs.T < _MAX_SHARED * own.sum(axis=1, keepdims=True)
        return lacks & (lacks.sum(axis=1, keepdims=True) > 1), np.zeros(len(partners))
    kinds = worker.run.answers.sides(output)[partners]
    has_second = pd.Series(kinds).duplicated(keep=False).to_numpy()
    return np.tile((kinds != output) & (kinds != UNCLEAR) & has_second, (len(images), 1)), kinds


def matched(
    images: np.ndarray, found: Candidates, apart: np.ndarray, history: list[tuple[int, int]]
) -> list[tuple[int, int, int]]:
    """Return each image's row with its donor and its sham's, as positions among the partners.

    `history` has the test's earlier images with their donors. No two images meet twice. A donor
    whose evidence is clear of the region is preferred, then one that the test has used less often,
    and then the nearest.
    """
    penalty = 1 + found.distances.max(initial=0)
    chosen: list[Any] = []
    history = list(history)
    laps = pd.Series(images).groupby(images).cumcount().to_numpy()
    for rows in (np.flatnonzero(laps == lap) for lap in np.unique(laps)):
        earlier, met = np.array(history, int).reshape(-1, 2).T
        may_meet = found.is_suitable[rows]
        again, entries = np.nonzero(images[rows, None] == earlier)
        may_meet[again, met[entries]] = False
        uses = np.bincount(met, minlength=len(apart))
        costs = found.distances[rows] + penalty * (
            uses + (found.covered[rows] > 0) * (1 + uses.max())
        )
        barred = len(rows) * (1 + costs.max())
        for row, donor in zip(
            *linear_sum_assignment(np.where(may_meet, costs, barred)), strict=True
        ):
            if may_meet[row, donor]:
                is_alike = found.is_suitable[rows[row]] & (found.kinds == found.kinds[donor])
                chosen.append((rows[row], donor, np.where(is_alike, apart[donor], np.inf).argmin()))
                history.append((images[rows[row]], donor))
    return chosen
