"""Choosing the images that each concept is tested on.

A *carrier* holds the concept, and the model gives it the concept's class. Its *partner* is a
similar image that the model gives another class. The *donor* is the image most like the partner
among those of the partner's class. Classes are the model's answers here, since it is on trial.
For a segmenter or a detector, the partner and the donor only lack the class in the carrier's place.

An exchange must not touch the partner's own evidence. If it did, pasting bare background would
"work" by covering that up.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.pairwise import euclidean_distances
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.answers import UNCLEAR
from eclad_rapids.runs.regions import masks_of, union_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present

ROLES = ["carrier", "partner", "donor"]

_MIN_PAIRS, _MAX_PAIRS = 8, 24  # for one concept
_ALL_PAIRS = 2400  # With many concepts, each gets fewer.
_MAX_EXTRA_IMAGES = 500  # that may be partners or donors without being carriers
_SIDE = 32  # of a thumbnail
_MAX_SHARED = 0.25  # of the carrier's place, in which a partner may have the class too


def choose_carriers(
    run: StoredRun, audited: np.ndarray, only_audited: bool
) -> tuple[pd.DataFrame, np.ndarray]:
    """Draw each concept's carriers, from the `audited` images first.

    Return a table with a `concept`, its `carrier`'s position and its `output` in each row, and
    the sorted positions of all the images that the experiments may use.
    """
    plan, summary = run.plan, run.summary
    turn = random_generator(plan.settings.seed, Stream.TESTED_IMAGES).random(plan.n_images) + 1
    turn[audited] -= 1
    given = run.answers.clearly_given()
    classes = np.array([summary.class_to_test(concept) for concept in range(run.n_concepts)], int)
    count = np.clip(_ALL_PAIRS // max(1, run.n_concepts), _MIN_PAIRS, _MAX_PAIRS)
    table = pd.DataFrame({"concept": [], "carrier": []}, dtype=int)
    for rows, counts in run.pixel_counts():
        is_carrier = is_present(counts, plan) & (given[rows][:, classes].toarray() > 0)
        if only_audited:
            is_carrier &= turn[rows, None] < 1
        images, concepts = np.nonzero(is_carrier)
        table = pd.concat(
            [table, pd.DataFrame({"concept": concepts, "carrier": images + rows.start})]
        )
        table = table.iloc[np.argsort(turn[table["carrier"]])].groupby("concept").head(count)
    extra = np.argsort(turn)[: min(len(audited), _MAX_EXTRA_IMAGES)]
    table = table.assign(output=np.take(plan.class_outputs, classes[table["concept"]]))
    return table, np.union1d(table["carrier"], extra)


class Thumbnails(NamedTuple):
    """Holds small versions of some images and masks, by which partners are chosen.

    Images are known by their positions in the run.
    """

    pixels: dict[int, np.ndarray]  # (value,)
    evidence: dict[int, np.ndarray]  # (y, x): the main concepts that may tell the image's own class
    masks: dict[tuple[int, int], np.ndarray]  # (y, x), by carrier and concept
    found: dict[int, np.ndarray]  # (y, x): the output that a segmenter or detector finds, or −1

    @classmethod
    def joined(cls, parts: Iterable["Thumbnails"]) -> "Thumbnails":
        whole = cls({}, {}, {}, {})
        for part in parts:
            whole.pixels.update(part.pixels)
            whole.evidence.update(part.evidence)
            whole.masks.update(part.masks)
            whole.found.update(part.found)
        return whole


def small_masks(masks: np.ndarray) -> np.ndarray:
    """Shrink (mask, y, x) masks to thumbnails, with a margin of one cell."""
    cells = functional.adaptive_max_pool2d(torch.from_numpy(masks).float(), _SIDE)
    return functional.max_pool2d(cells, 3, 1, 1).numpy() > 0


def thumbnails(
    worker: AuditWorker, block: int, positions: np.ndarray, carriers: pd.DataFrame
) -> Thumbnails:
    """Make the thumbnails of the images at `positions` that lie in a block."""
    run, chosen = worker.run, worker.in_block(block, positions)
    planes = worker.pixels(chosen).permute(0, 3, 1, 2).float()
    regions = dict(zip(chosen.tolist(), worker.regions(chosen), strict=True))
    is_telling = worker.given[chosen] @ run.summary.telling_concepts.T > 0
    is_telling &= run.rows_of("pixel_count", chosen) > 0
    sizes = is_telling * abs(run.summary.importance)
    is_main = is_telling & (sizes >= sizes.max(axis=1, keepdims=True, initial=0) / 2)
    evidence = list(map(union_of, regions.values(), map(np.flatnonzero, is_main)))
    here = carriers[carriers["carrier"].isin(chosen)]
    masks = {
        (carrier, concept): small_masks(masks_of(regions[carrier], [concept]))[0]
        for carrier, concept in zip(here["carrier"], here["concept"], strict=True)
    }
    pixels = functional.adaptive_avg_pool2d(planes, _SIDE).flatten(1).numpy()
    found = {}
    if run.plan.task.is_spatial:
        classes = resize_labels(run.found_classes(chosen), (2 * _SIDE, 2 * _SIDE))
        found = dict(zip(regions, np.take([*run.plan.class_outputs, -1], classes), strict=True))
    return Thumbnails(
        dict(zip(regions, pixels, strict=True)),
        dict(zip(regions, small_masks(np.stack(evidence)), strict=True)),
        masks,
        found,
    )


def choose_partners(
    carriers: pd.DataFrame, small: Thumbnails, sides: Callable[[int], np.ndarray]
) -> pd.DataFrame:
    """Add each row's `partner` and `donor`, and drop the rows for which there is none.

    `sides` is that of `Answers`. A partner whose evidence is clear of the mask is preferred. Within
    a concept none is used twice, so that its pairs are independent. A pair `is_contested` if that
    evidence is most of what the mask covers.
    """
    images = np.array(sorted(small.pixels))
    distances = euclidean_distances(np.stack([small.pixels[image] for image in images]))
    np.fill_diagonal(distances, np.inf)
    penalty = 1 + distances.max(initial=0, where=np.isfinite(distances))
    evidence = np.array([small.evidence[image].ravel() for image in images], np.float32)
    parts = [carriers.iloc[:0].assign(partner=0, donor=0, is_contested=False)]
    for (concept, output), rows in carriers.groupby(["concept", "output"]):
        own = np.searchsorted(images, rows["carrier"])
        if small.found:
            kinds, is_suitable = np.zeros(len(images)), _lack_in_place(small, images, own, output)
        else:
            kinds = sides(output)[images]
            has_donor = pd.Series(kinds).duplicated(keep=False).to_numpy()
            is_suitable = np.tile((kinds != output) & (kinds != UNCLEAR) & has_donor, (len(own), 1))
        others = np.flatnonzero(is_suitable.any(axis=0))
        masks = np.stack([small.masks[carrier, concept].ravel() for carrier in rows["carrier"]])
        covered = masks @ evidence[others].T / masks.sum(axis=1, keepdims=True)
        costs = distances[np.ix_(own, others)] + (covered > 0) * penalty
        kept, matched = linear_sum_assignment(np.where(is_suitable[:, others], costs, 4 * penalty))
        is_paired = is_suitable[kept, others[matched]]
        kept, matched = kept[is_paired], matched[is_paired]
        partners = others[matched]
        may_donate = is_suitable[kept] & (kinds == kinds[partners, None])
        donors = np.where(may_donate, distances[partners], np.inf).argmin(axis=1)
        chosen = {"partner": images[partners], "donor": images[donors]}
        parts.append(rows.iloc[kept].assign(**chosen, is_contested=covered[kept, matched] >= 0.5))
    return pd.concat(parts, ignore_index=True)


def _lack_in_place(
    small: Thumbnails, images: np.ndarray, own: np.ndarray, output: int
) -> np.ndarray:
    """Say for each (carrier, image) whether the image lacks a class where the carrier has it."""
    places = np.array([(small.found[image] == output).ravel() for image in images], np.float32)
    lacks = places[own] @ places.T < _MAX_SHARED * places[own].sum(axis=1, keepdims=True)
    return lacks & (lacks.sum(axis=1, keepdims=True) > 1)  # A partner needs a donor.
