"""Association, representation correctness (Eq. 10) and importance correctness (Eq. 11)."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from eclad_rapids.errors import InputError
from eclad_rapids.runs.ground_truth import require_known
from eclad_rapids.runs.summary import ranking_of
from eclad_rapids.validation.distances import MEASURES, Totals


@dataclass(frozen=True)
class Correctness:
    """RC and IC under one form of DST. They are None, with a reason, where undefined."""

    rc: float | None
    ic: float | None
    aligned: int
    threshold: float
    reason: str | None


def associate(
    distances: np.ndarray, important: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each concept's nearest primitive and if it is aligned, from (primitive, concept) DST."""
    nearest = distances.argmin(axis=0)
    return nearest, important[nearest] & (distances.min(axis=0) < threshold)


def correctness(
    distances: np.ndarray, important: np.ndarray, importances: np.ndarray, threshold: float
) -> Correctness:
    _, aligned = associate(distances, important, threshold)
    if not aligned.any():
        reason = "No concept is aligned with an important primitive."
        return Correctness(None, None, 0, threshold, reason)
    rc, weights = -float(distances.min(axis=0)[aligned].mean()), np.abs(importances)
    if not weights.any():
        return Correctness(rc, None, int(aligned.sum()), threshold, "Every importance is 0.")
    unaligned = 0.0 if aligned.all() else weights[~aligned].mean()
    ic = float((weights[aligned].mean() - unaligned) / weights.max())
    return Correctness(rc, ic, int(aligned.sum()), threshold, None)


def default_thresholds(size: tuple[int, int]) -> tuple[float, float]:
    """For DST, 1e6 at 224 px, growing as a sum of distances over an area does; for DST in pixels,
    a tenth of the diagonal."""
    return 1e6 * (math.sqrt(size[0] * size[1]) / 224) ** 3, math.hypot(*size) / 10


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How well a method's concepts match the ground truth.

    `dst`, `dst_pixels`, `jaccard`, `nmi` and `ari` have a row per primitive and a column per
    concept. Each is a mean over the images that hold the primitive.
    """

    primitives: pd.DataFrame = field(repr=False)
    """By number: `name`, `important`, and how many `images` hold it."""
    importances: np.ndarray = field(repr=False)
    dst: pd.DataFrame = field(repr=False)
    dst_pixels: pd.DataFrame = field(repr=False)
    jaccard: pd.DataFrame = field(repr=False)
    nmi: pd.DataFrame = field(repr=False)
    ari: pd.DataFrame = field(repr=False)
    summed: Correctness
    """Under the paper's DST, a sum over pixels."""
    per_pixel: Correctness
    """Under DST in pixels, which does not favour small primitives."""

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        `primitive`, `dst` and `aligned` follow the paper's DST. `primitive_pixels`, `dst_pixels`
        and `aligned_pixels` follow DST in pixels, as do the `jaccard`, `nmi` and `ari` beside them.
        """
        important = self.primitives["important"].to_numpy()
        columns = {"importance": self.importances}
        for suffix, table, scores in (
            ("", self.dst, self.summed),
            ("_pixels", self.dst_pixels, self.per_pixel),
        ):
            nearest, aligned = associate(table.to_numpy(), important, scores.threshold)
            columns[f"primitive{suffix}"] = self.primitives["name"].to_numpy()[nearest]
            columns[f"dst{suffix}"] = table.to_numpy().min(axis=0)
            columns[f"aligned{suffix}"] = aligned
        for name in MEASURES[2:]:
            columns[name] = getattr(self, name).to_numpy()[nearest, np.arange(len(nearest))]
        return (
            pd.DataFrame(columns)
            .rename_axis("concept")
            .iloc[ranking_of(self.importances / (np.abs(self.importances).max() or 1))]
        )


def assemble(
    primitives: pd.DataFrame,
    means: Mapping[str, np.ndarray],
    importances: np.ndarray,
    thresholds: tuple[float, float],
) -> Validation:
    important = primitives["important"].to_numpy()
    concepts = pd.RangeIndex(len(importances), name="concept")
    return Validation(
        primitives=primitives,
        importances=importances,
        summed=correctness(means["dst"], important, importances, thresholds[0]),
        per_pixel=correctness(means["dst_pixels"], important, importances, thresholds[1]),
        **{name: pd.DataFrame(means[name], primitives.index, concepts) for name in MEASURES},
    )


def conclude(
    totals: Totals,
    importances: np.ndarray,
    important: Collection[int],
    names: Mapping[int, str],
    thresholds: tuple[float, float],
) -> Validation:
    numbers = sorted(totals)
    require_known(important, numbers)
    primitives = pd.DataFrame(
        {
            "name": [names.get(n, f"primitive {n}" if n else "background") for n in numbers],
            "important": [n in important for n in numbers],
            "images": [totals[n][0] for n in numbers],
        },
        pd.Index(numbers, name="primitive"),
    )
    means = np.stack([totals[n][1] / totals[n][0] for n in numbers], axis=1)
    return assemble(primitives, dict(zip(MEASURES, means, strict=True)), importances, thresholds)


def choose_thresholds(
    size: tuple[int, int], threshold: float | None, threshold_pixels: float | None
) -> tuple[float, float]:
    for option, value in (("--threshold", threshold), ("--threshold-pixels", threshold_pixels)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} must be a finite number above 0, not {value}.")
    usual = default_thresholds(size)
    return threshold or usual[0], threshold_pixels or usual[1]
