"""The result of `Run.explain` for one image."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from eclad_rapids._lazy import mpl_figure
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.runs.regions import as_labels, as_masks, no_concept
from eclad_rapids.runs.review import Review
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.windows import WHY_UNKNOWN, Size, Window, labels_in_image


@dataclass(frozen=True)
class Explanation:
    """Where the concepts are in one image, and how much they matter. `Run.explain` returns these.

    Attributes
    ----------
    name : str
        A file's path below the folder that holds all the images, or else the image's position.
    predicted : str
        The class with the highest output, or "output N" if that is none of the run's classes.
        For other tasks it is the classes that are given, with | between them, or the values.
    area : pandas.Series
        The share of the model's input that each concept covers.
    importance : pandas.DataFrame or None
        The mean sensitivity of each concept's pixels (rows) to each class (columns). Only ECLAD
        has one.

    Examples
    --------
    >>> (explanation,) = run.explain(model, data / "A" / "A_00000.png")
    >>> explanation.labels.shape, explanation.importance.shape
    ((48, 48), (3, 2))
    """

    name: str
    predicted: str
    area: pd.Series = field(repr=False)
    importance: pd.DataFrame | None = field(repr=False)
    _regions: np.ndarray = field(repr=False)  # at the model's size
    _size: Size = field(repr=False)
    _window: Window = field(repr=False)
    _ranking: np.ndarray = field(repr=False)
    _marks_novelty: bool = field(default=True, repr=False)
    _review: Review = field(default_factory=Review, repr=False)
    _picture: Source | np.ndarray | None = field(default=None, repr=False)  # or the window's pixels

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import explanation_html

        return explanation_html(self)

    def plot(self, top: int = 5) -> "mpl_figure.Figure":
        """Draw the image, with its concepts outlined.

        Parameters
        ----------
        top : int, default=5
            How many of the concepts in the image to outline, the most important first.

        Returns
        -------
        matplotlib.figure.Figure
            With the image as it is, and outlined beside it.
        """
        from eclad_rapids.report.notebook import explanation_figure

        require_range("top", top, 1)
        return explanation_figure(self, top)

    @property
    def names(self) -> dict[int, str]:
        """The names that a review has given to concepts, by their numbers."""
        return self._review.named

    @property
    def masks(self) -> np.ndarray:
        """Where each concept is, as booleans of shape (concept, y, x) at the image's own size."""
        return self._in_image(as_masks(self._regions[None], len(self.area))[0], False)

    @property
    def labels(self) -> np.ndarray:
        """Each pixel's concept, of shape (y, x) at the image's own size.

        Where masks overlap it is the most important one. Where there is none, as outside a crop or
        where the image is novel, it is the largest value of the array's type.
        """
        labels = as_labels(self._regions, self._ranking)
        return self._in_image(labels, no_concept(labels.dtype))

    @property
    def novel(self) -> np.ndarray:
        """What is unlike anything in the run's images, as booleans at the image's own size.

        Such pixels have no concept. Only ECLAD marks any.
        """
        return self._in_image(self._is_novel(), False)

    @property
    def novel_area(self) -> float:
        """The share of the model's input that is novel."""
        return float(self._is_novel().mean())

    def _is_novel(self) -> np.ndarray:
        if not self._marks_novelty:
            return np.zeros(self._regions.shape[-2:], bool)
        return self._regions == no_concept(self._regions.dtype)

    def _in_image(self, regions: np.ndarray, unseen: int) -> np.ndarray:
        """Map regions from the model's input to the image. Cropped-off pixels get `unseen`."""
        if not self._window.is_known:
            raise InputError(f"{WHY_UNKNOWN} Explain the transformed tensors to get their masks.")
        return labels_in_image(regions, self._window, self._size, unseen)
