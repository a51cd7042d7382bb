"""Taking out what the masks mark, to see whether the model's answer survives without it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from eclad_rapids.audits import effects, exchange
from eclad_rapids.audits.expected_region import ExpectedRegion
from eclad_rapids.audits.pairs import Thumbnails, choose_partners, small_masks, thumbnails
from eclad_rapids.audits.session import AuditSession, Picture, pictures_with_odds
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.windows import resize_labels

_MAX_PAIRS = 32  # for one class
_GROWTH = 0.02  # of the side, because a mask seldom holds all of a defect's rim and shadow


def take_out_marked(
    session: AuditSession, region: ExpectedRegion, marked: np.ndarray
) -> tuple[pd.DataFrame, Thumbnails]:
    """Run the concepts' experiments on the masks of the images at the `marked` positions.

    Return the pairs `with_answers`, in which `concept` is the class, and their thumbnails.
    """
    run = session.run
    classes = run.classes()[marked]
    is_right = run.answers.clearly_given()[marked, classes] > 0
    outputs = np.take(run.plan.class_outputs, classes)
    carriers = pd.DataFrame({"concept": classes, "carrier": marked, "output": outputs})[is_right]
    carriers = carriers.sample(frac=1, random_state=0).groupby("concept").head(_MAX_PAIRS)
    carriers = carriers.assign(unit=session.units[carriers["carrier"]])
    used = np.union1d(session.audited, carriers["carrier"])
    small = Thumbnails.joined(session.by_block("Pairing images", _thumbnails, used, used, carriers))
    pairs = choose_partners(carriers, small, run.answers.sides)
    if len(pairs):
        arguments = (pairs["carrier"], pairs, small.evidence)
        pairs = pd.concat(session.by_block("Taking out the marked regions", _run_pairs, *arguments))
    return pairs, small


def _grown(region: ExpectedRegion, position: int) -> np.ndarray:
    marked = region.marked(position)
    if not marked.any():
        return marked
    return ndimage.distance_transform_edt(~marked) <= _GROWTH * max(marked.shape)


def _thumbnails(
    worker: AuditWorker, block: int, positions: np.ndarray, carriers: pd.DataFrame
) -> Thumbnails:
    """Make a block's thumbnails. What a partner's own mask marks counts as its evidence."""
    small = thumbnails(worker, block, positions, carriers.iloc[:0])
    classes = dict(zip(carriers["carrier"], carriers["concept"], strict=True))
    for position in small.pixels:
        (mask,) = small_masks(_grown(worker.region, position)[None])
        small.evidence[position] |= mask
        if position in classes:
            small.masks[position, classes[position]] = mask
    return small


def _pair_masks(region: ExpectedRegion, seed: int, pair: Any, evidence: np.ndarray) -> np.ndarray:
    """Return the masks that `exchange.variants` takes. Nothing that is marked stays."""
    mask = _grown(region, pair.carrier)
    stays = resize_labels(evidence, mask.shape) & ~mask
    return np.stack([mask, exchange.moved_at_random(mask, seed, pair), stays])


def _run_pairs(
    worker: AuditWorker, block: int, pairs: pd.DataFrame, evidence: Mapping[int, np.ndarray]
) -> pd.DataFrame:
    pairs = pairs[pairs["carrier"] // worker.plan.block_size == block]
    seed = worker.plan.settings.seed
    masks = [_pair_masks(worker.region, seed, p, evidence[p.partner]) for p in pairs.itertuples()]
    return exchange.exchange(worker, pairs, np.stack(masks))


def removal_pictures(
    session: AuditSession,
    region: ExpectedRegion,
    topic: str,
    pairs: pd.DataFrame,
    small: Thumbnails,
) -> list[Picture]:
    """Draw a typical pair's carrier as it is, with the region taken out, and as the sham."""
    pair, plan = effects.typical_pair(pairs), session.run.plan
    masks = _pair_masks(region, plan.settings.seed, pair, small.evidence[pair.partner])
    drawn = exchange.drawn_variants(session.images, pair, masks)
    captions = ("A marked image", "Its marked region taken out", "Sham: taken out elsewhere")
    name = plan.output_name(pair.output)
    return pictures_with_odds(topic, name, captions, drawn[:3], effects.odds_of(pair)[:3])
