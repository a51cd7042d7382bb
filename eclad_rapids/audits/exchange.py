"""Exchanging the pixels under a concept's mask between images, and running the model on them."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.worker import AuditWorker, log_odds
from eclad_rapids.backend.device import slices
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.regions import masks_of, union_of
from eclad_rapids.runs.stored_run import StoredRun

VARIANTS = ("carrier", "take_out", "take_out_sham", "partner", "paste", "paste_sham")
"""The images that one pair gives, in the order of `variants`."""

_GROWTH = 2  # pixels, so that a thing's own edge goes with it


def feathered(masks: torch.Tensor) -> torch.Tensor:
    """Turn boolean (image, y, x) masks into weights that reach a little further, and fade out."""
    grown = functional.max_pool2d(masks.float(), 2 * _GROWTH + 1, 1, _GROWTH)
    return functional.avg_pool2d(grown, 3, 1, 1, count_include_pad=False)


def pair_masks(run: StoredRun, pair: Any, regions: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Return a pair's three (y, x) masks: the concept, its shape moved at random, and what stays.

    What stays is the carrier's more important evidence, which a halo would otherwise grow into, and
    the partner's `evidence`, unless the pair `is_contested`. `pair` is a row of the table of pairs,
    and `regions` its carrier's.
    """
    summary = run.summary
    (mask,) = masks_of(regions, [pair.concept])
    rng = random_generator(run.plan.settings.seed, Stream.SHAM_PLACES, pair.position, pair.concept)
    moved = np.roll(mask, rng.integers(mask.shape), (0, 1))
    is_stronger = abs(summary.importance) > abs(summary.importance[pair.concept])
    is_telling = summary.telling_concepts[:, summary.class_to_test(pair.concept)]
    stronger = np.flatnonzero(is_stronger & is_telling)
    stays = union_of(regions, stronger) & ~mask
    if not pair.is_contested:
        stays |= resize_labels(evidence, mask.shape)
    return np.stack([mask, moved, stays])


def variants(images: torch.Tensor, masks: torch.Tensor, is_contested: torch.Tensor) -> torch.Tensor:
    """Return each pair's `VARIANTS`, as (pair, variant, y, x, channel).

    `images` is (pair, 3, y, x, channel): the carrier, the partner and the donor. `masks` has each
    pair's `pair_masks`. A sham makes the same kind of seam as its experiment, but neither brings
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


def run_pairs(
    worker: AuditWorker, block: int, pairs: pd.DataFrame, evidence: np.ndarray
) -> pd.DataFrame:
    """Run the model on the variants of the pairs whose carriers are in a block.

    `evidence` is that of `Thumbnails`. For each variant, the pair's row gains `<variant>_odds`,
    the log-odds of its `output`, and `<variant>_wins`, whether that output is the highest.
    """
    pairs = pairs[pairs["carrier"].isin(worker.in_block(block))]
    regions = worker.regions(pairs["carrier"].unique().tolist())
    rows, _ = pd.factorize(pairs["carrier"])
    masks = np.stack(
        [
            pair_masks(worker.run, pair, regions[row], evidence[pair.partner])
            for row, pair in zip(rows, pairs.itertuples(), strict=True)
        ]
    )
    needed, places = np.unique(pairs[["carrier", "partner", "donor"]], return_inverse=True)
    pixels = worker.pixels(needed.tolist())
    columns = (pairs[name].to_numpy(copy=True) for name in ("is_contested", "output"))
    arrays = (places.reshape(-1, 3), masks, *columns)

    def run_batches() -> np.ndarray:
        images, results = worker.device.send(pixels), []
        for part in slices(len(pairs), worker.batching.batch_size):
            place, mask, contested, output = (
                torch.from_numpy(a[part]).to(images.device) for a in arrays
            )
            logits = worker.engine.logits(variants(images[place], mask, contested).flatten(0, 1))
            outputs = output.repeat_interleave(len(VARIANTS))
            results.append(torch.stack([log_odds(logits, outputs), logits.argmax(1) == outputs]))
        return torch.cat(results, dim=1).cpu().numpy()

    odds, wins = worker.batching.retrying(run_batches).reshape(2, len(pairs), len(VARIANTS))
    results = {f"{name}_odds": odds[:, i] for i, name in enumerate(VARIANTS)}
    results |= {f"{name}_wins": wins[:, i] > 0 for i, name in enumerate(VARIANTS)}
    return pairs.assign(**results)
