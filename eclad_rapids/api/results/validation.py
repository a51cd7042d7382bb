"""The result of `validate` and `validate_masks`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import mpl_figure
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.runs.review import Review
from eclad_rapids.runs.summary import ranking_of
from eclad_rapids.validation.correctness import (
    MEASURES,
    SECTION,
    Correctness,
    associate,
    correctness,
)


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How well concepts match the *primitives*, which are the things known to be in the images.

    Attributes
    ----------
    primitives : pandas.DataFrame
        For each primitive's number: its `name`, whether it is `important`, and how many `images`
        hold it.
    importances : numpy.ndarray
        Each concept's importance.
    dst, dst_pixels : pandas.DataFrame
        The distance (DST) from each primitive (rows) to each concept (columns), summed over pixels
        and as a mean in pixels. Both are averaged over the images that hold the primitive.
    jaccard, nmi, ari : pandas.DataFrame
        In the same layout: the Jaccard index, the normalised mutual information and the adjusted
        Rand index.
    summed : Correctness
        The scores under the ECLAD paper's distance, which is a sum over pixels.
    per_pixel : Correctness
        The scores under the distance in pixels, which does not favour small primitives.

    Examples
    --------
    >>> import numpy as np
    >>> primitives = np.zeros((1, 8, 8), int)
    >>> primitives[0, :4, :4] = 1
    >>> masks = np.stack([primitives == 1, primitives == 0], axis=1)  # two perfect concepts
    >>> result = eclad.validate_masks(masks, [1.0, 0.25], primitives, important=[1])
    >>> result.concepts["aligned_pixels"].tolist()
    [True, False]
    """

    primitives: pd.DataFrame = field(repr=False)
    importances: np.ndarray = field(repr=False)
    dst: pd.DataFrame = field(repr=False)
    dst_pixels: pd.DataFrame = field(repr=False)
    jaccard: pd.DataFrame = field(repr=False)
    nmi: pd.DataFrame = field(repr=False)
    ari: pd.DataFrame = field(repr=False)
    summed: Correctness
    per_pixel: Correctness
    _review: Review = field(default_factory=Review, repr=False)

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import validation_html

        return validation_html(self)

    def plot(self) -> "mpl_figure.Figure":
        """Draw each concept's importance against its distance to the nearest primitive.

        Returns
        -------
        matplotlib.figure.Figure
            With a panel for each form of the distance.
        """
        from eclad_rapids.report.charts import association_figure

        return association_figure(self)

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        `primitive`, `dst` and `aligned` follow the paper's DST. `primitive_pixels`, `dst_pixels`
        and `aligned_pixels` follow DST in pixels, as do the `jaccard`, `nmi` and `ari` beside them.
        A review adds `name` and `merged_into`.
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
        ranking = ranking_of(self.importances / (np.abs(self.importances).max() or 1))
        return self._review.with_names(pd.DataFrame(columns).rename_axis("concept").iloc[ranking])


def validation_from_means(
    primitives: pd.DataFrame,
    means: Mapping[str, np.ndarray],
    importances: np.ndarray,
    thresholds: tuple[float, float],
) -> Validation:
    """Build a validation from each measure's (primitive, concept) means.

    `thresholds` are for the summed DST and for DST in pixels.
    """
    important = primitives["important"].to_numpy()
    concepts = pd.RangeIndex(len(importances), name="concept")
    return Validation(
        primitives=primitives,
        importances=importances,
        summed=correctness(means["dst"], important, importances, thresholds[0]),
        per_pixel=correctness(means["dst_pixels"], important, importances, thresholds[1]),
        **{name: pd.DataFrame(means[name], primitives.index, concepts) for name in MEASURES},
    )


def read_validation(run: Run | StrPath) -> Validation | None:
    """Read the validation that a run's store holds.

    Parameters
    ----------
    run : Run or str or PathLike
        A run, or the path of its store.

    Returns
    -------
    Validation or None
        None if the run has not been validated.

    Examples
    --------
    >>> _ = eclad.validate(run)
    >>> eclad.read_validation("run.zarr").dst.shape
    (4, 3)
    """
    stored = reopen_run(run)
    details = stored.attributes.get(SECTION)
    if details is None:
        return None
    primitives = pd.DataFrame(details["primitives"]).set_index("primitive")
    means = {name: stored.store.read(f"{SECTION}/{name}") for name in MEASURES}
    thresholds = (details["summed"]["threshold"], details["per_pixel"]["threshold"])
    importances = stored.store.read("relative_importance")
    found = validation_from_means(primitives, means, importances, thresholds)
    return replace(found, _review=stored.review)
