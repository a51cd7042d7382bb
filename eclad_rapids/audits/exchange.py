"""Exchanging the pixels under a concept's mask between images, and running the model on them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.effects import with_answers
from eclad_rapids.audits.pairs import ROLES
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.regions import masks_of, union_of
from eclad_rapids.runs.stored_run import StoredRun

_GROWTH = 2  # pixels, so that a thing's own edge goes with it


def feathered(masks: torch.Tensor) -> torch.Tensor:
    """Turn boolean (image, y, x) masks into weights that reach a little further, and fade out."""
    grown = functional.max_pool2d(masks.float(), 2 * _GROWTH + 1, 1, _GROWTH)
    return functional.avg_pool2d(grown, 3, 1, 1, count_include_pad=False)


def moved_at_random(mask: np.ndarray, seed: int, pair: Any) -> np.ndarray:
    rng = random_generator(seed, Stream.SHAM_PLACES, pair.carrier, pair.concept)
    return np.roll(mask, rng.integers(mask.shape), (0, 1))


def pair_masks(run: StoredRun, pair: Any, regions: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Return a pair's three (y, x) masks: the concept, its shape moved at random, and what stays.

    What stays is the carrier's more important evidence, which a halo would otherwise grow into, and
    the partner's `evidence`, unless the pair `is_contested`. `pair` is a row of the table of pairs,
    and `regions` its carrier's.
    """
    summary = run.summary
    (mask,) = masks_of(regions, [pair.concept])
    is_stronger = abs(summary.importance) > abs(summary.importance[pair.concept])
    is_telling = summary.telling_concepts[:, summary.class_to_test(pair.concept)]
    stronger = np.flatnonzero(is_stronger & is_telling)
    stays = union_of(regions, stronger) & ~mask
    if not pair.is_contested:
        stays |= resize_labels(evidence, mask.shape)
    return np.stack([mask, moved_at_random(mask, run.plan.settings.seed, pair), stays])


def variants(images: torch.Tensor, masks: torch.Tensor, is_contested: torch.Tensor) -> torch.Tensor:
    """Return each pair's `VARIANTS`, as (pair, variant, y, x, channel).

    `images` is (pair, role, y, x, channel), in the order of `ROLES`. `masks` has each pair's
    `pair_masks`. A sham makes the same kind of seam as its experiment, but neither brings
    the concept nor takes it away.

    In a contested pair, the partner's own evidence is in the concept's place. Its pixels from half
    an image away then fill in, so that taking out brings no evidence and the sham covers it too.
    """
    carrier, partner, donor = images.float().unbind(1)
    shifted = partner.roll([side // 2 for side in partner.shape[1:3]], (1, 2))
    filler, donor = (shifted.where(is_contested[:, None, None, None], x) for x in (partner, donor))
    mask, moved, stays = masks.unbind(1)
    here = (feathered(mask) * ~stays)[..., None]
    elsewhere = (feathered(moved) * ~stays)[..., None] * (1 - here)
    taken_out = [carrier, carrier.lerp(filler, here), carrier.lerp(filler, elsewhere)]
    pasted = [partner, partner.lerp(carrier, here), partner.lerp(donor, here)]
    return torch.stack(taken_out + pasted, dim=1)


def exchange(worker: AuditWorker, pairs: pd.DataFrame, masks: np.ndarray) -> pd.DataFrame:
    """Run the model on the variants of some pairs, and return those `with_answers`."""
    arrays = (masks, pairs["is_contested"].to_numpy())
    roles, outputs = pairs[ROLES].to_numpy(), pairs["output"].to_numpy()
    answers = worker.answers(roles, outputs, variants, *arrays, in_place=True)
    return with_answers(pairs, *answers)


def exchange_concepts(
    worker: AuditWorker, block: int, pairs: pd.DataFrame, evidence: Mapping[int, np.ndarray]
) -> pd.DataFrame:
    """Run the pairs whose carriers are in a block. `evidence` is that of `Thumbnails`."""
    carriers = worker.in_block(block, np.unique(pairs["carrier"]))
    regions = dict(zip(carriers, worker.regions(carriers), strict=True))
    pairs = pairs[pairs["carrier"].isin(carriers)]
    masks = [
        pair_masks(worker.run, pair, regions[pair.carrier], evidence[pair.partner])
        for pair in pairs.itertuples()
    ]
    return exchange(worker, pairs, np.stack(masks))


def drawn_variants(images: ImageSource, pair: Any, masks: np.ndarray) -> np.ndarray:
    """Make a pair's variants again as uint8, from previews in the images' true colours."""
    pixels = np.stack([preview(images, getattr(pair, role)) for role in ROLES])
    arrays = (pixels[None], resize_labels(masks, pixels.shape[1:3])[None], [pair.is_contested])
    return variants(*map(torch.tensor, arrays))[0].round().byte().numpy()
