"""Exchanging a class's *fixed pattern*: the detail that most of its images have in the same place.

A faint watermark is such a pattern. No single image shows which of its detail belongs to it, so it
is taken from many, and the sham takes it from other images of the same class.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from eclad_rapids.audits import effects
from eclad_rapids.audits.aspect_pairs import ROLES
from eclad_rapids.audits.aspects import within_range_of
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.answers import UNCLEAR

_DETAIL = 1 / 24  # the width of the blur whose residue is the detail, as a share of the side
_MAX_IMAGES = 48  # in one set
_CHANCE = 2.5  # A difference fades out below this many times its variance.


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (y, x, channel) detail that one set of images has beyond another set.

    It fades out wherever chance could explain it, since noise alone would sway many models.
    """
    sigma = _DETAIL * max(first.shape[1:3])
    details = [x - ndimage.gaussian_filter(x, sigma, axes=(1, 2)) for x in (first, second)]
    change = details[0].mean(axis=0) - details[1].mean(axis=0)
    variance = np.sum([detail.var(axis=0, ddof=1) / len(detail) for detail in details], axis=0)
    signal, noise = (ndimage.uniform_filter(x.mean(axis=2), 3) for x in (change**2, variance))
    return change * (1 - (_CHANCE * noise / signal.clip(1e-6)) ** 2).clip(0)[..., None]


def variants(patterns: np.ndarray, images: torch.Tensor) -> torch.Tensor:
    """Return the `effects.VARIANTS` of (pair, 2, y, x, channel) carriers and partners.

    `patterns` has the `difference` between the two classes, and one within each of them.
    """
    between, within_own, within_other = torch.tensor(patterns).to(images)
    carrier, partner = images.unbind(1)
    taken_out = [carrier, carrier - between, carrier + within_own]
    pasted = [partner, partner + between, partner + within_other]
    return within_range_of(images, torch.stack(taken_out + pasted, dim=1))


def exchange_pattern(
    worker: AuditWorker, output: int, pairs: dict[int, pd.DataFrame], candidates: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one class's pairs `with_answers`, and the patterns that `variants` takes."""
    answers_given = worker.run.answers.sides(output)[candidates]
    is_own = answers_given == output
    sides = [candidates[is_own], candidates[~is_own & (answers_given != UNCLEAR)]]
    size = min(_MAX_IMAGES, *(len(side) // 2 for side in sides))
    own, other, own_again, other_again = (
        worker.pixels(side[start:][:size]).float().numpy() for start in (0, size) for side in sides
    )
    compared = ((own, other), (own_again, own), (other_again, other))
    patterns = np.stack([difference(*sets) for sets in compared])
    table = pairs[output]
    roles, outputs = table[ROLES[:2]].to_numpy(), table["output"].to_numpy()
    answers = worker.answers(roles, outputs, partial(variants, patterns))
    return effects.with_answers(table, *answers), patterns


def drawn_variants(images: ImageSource, pair: Any, patterns: np.ndarray) -> np.ndarray:
    """Make a pair's variants again as uint8, from previews in the images' true colours."""
    pixels = np.stack([preview(images, pair.carrier), preview(images, pair.partner)])
    small = resize_labels(np.moveaxis(patterns, 3, 1), pixels.shape[1:3])
    edited = variants(np.moveaxis(small, 1, 3), torch.from_numpy(pixels)[None].float())
    return edited[0].round().byte().numpy()
