"""Turning the sums over all images into a validation, and choosing its thresholds."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from eclad_rapids.errors import InputError
from eclad_rapids.runs.ground_truth import require_known
from eclad_rapids.validation.distances import Totals
from eclad_rapids.validation.results import MEASURES, Validation, validation_from_means


def choose_thresholds(
    size: tuple[int, int], threshold: float | None, threshold_pixels: float | None
) -> tuple[float, float]:
    """Check the thresholds that were given, and use the default for any that was not.

    That of the summed DST is 1e6 at 224 px, and grows with the cube of the side, as a sum of
    distances over an area does. That of DST in pixels is a tenth of the diagonal.
    """
    for option, value in (("--threshold", threshold), ("--threshold-pixels", threshold_pixels)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} must be a finite number above 0, not {value}.")
    summed = 1e6 * (math.sqrt(size[0] * size[1]) / 224) ** 3
    return threshold or summed, threshold_pixels or math.hypot(*size) / 10


def validation_from_totals(
    totals: Totals,
    importances: np.ndarray,
    important: Collection[int],
    names: Mapping[int, str],
    thresholds: tuple[float, float],
) -> Validation:
    """Average the totals over the images that hold each primitive, and build the validation."""
    numbers = sorted(totals)
    require_known(important, numbers)
    primitives = pd.DataFrame(
        {
            "name": [names.get(n, "background" if n == 0 else f"primitive {n}") for n in numbers],
            "important": [n in important for n in numbers],
            "images": [totals[n][0] for n in numbers],
        },
        pd.Index(numbers, name="primitive"),
    )
    means = np.stack([totals[n][1] / totals[n][0] for n in numbers], axis=1)
    return validation_from_means(
        primitives, dict(zip(MEASURES, means, strict=True)), importances, thresholds
    )
