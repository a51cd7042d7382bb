"""The results of `consistency` and `fairness`, read from their stores."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import mpl_figure
from eclad_rapids.errors import require_range, some_of
from eclad_rapids.scores.terms import ATTRIBUTIONS, INCONCLUSIVE, INSEPARABLE, NO_DETECTION
from eclad_rapids.store import dense
from eclad_rapids.store.group import Store
from eclad_rapids.store.uploads import store_at


class ScoreResult:
    """The base class of `Consistency` and `Fairness`, which reads a finished store."""

    kind: ClassVar[str]

    def __init__(self, path: StrPath) -> None:
        """Open a finished store."""
        self._store = Store.open_finished(store_at(path).absolute(), self.kind)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    @property
    def path(self) -> Path:
        """The path of the store."""
        return self._store.path

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the store's attributes, which record how the score was made."""
        return copy.deepcopy(self._store.attributes)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the result."""
        return list(self._store.attributes["warnings"])

    @property
    def without_detection(self) -> list[str]:
        """The images that were left out because a detector found nothing in them."""
        return self.read("image_name")[(self.read("output") == NO_DETECTION).any(axis=0)].tolist()

    def read(self, name: str) -> np.ndarray:
        """Read one of the store's arrays, and test its checksums.

        Parameters
        ----------
        name : str
            The array's name. `attributes["arrays"]` lists them all.

        Returns
        -------
        numpy.ndarray
            The whole array.
        """
        return self._store.read(name)

    def _current_store(self) -> Store:
        """Return the store, unless another result has replaced it since it was opened."""
        self._store.require_same_run()
        return self._store

    def _predictions(self) -> pd.DataFrame:
        """Tabulate the explained label and its confidence, for each model and image."""
        attributes, outputs = self._store.attributes, self.read("output")
        columns = {
            "model": np.repeat(attributes["model_names"], outputs.shape[1]),
            "name": self.read("image_name").tolist() * len(outputs),
            "label": [attributes["output_names"].get(str(output)) for output in outputs.ravel()],
            "confidence": self.read("confidence").ravel(),
        }
        return pd.DataFrame(columns)


class Consistency(ScoreResult):
    """How well five attribution methods agree. `consistency` returns one.

    Parameters
    ----------
    path : str or PathLike
        The store that `consistency` wrote.

    Examples
    --------
    >>> result = eclad.consistency(model, data, size=48, steps=4, overwrite=True)
    >>> result.matrix.shape, result.maps().shape
    ((5, 5), (8, 5, 48, 48))
    """

    kind = "consistency"

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import consistency_html

        return consistency_html(self)

    def plot(self) -> "mpl_figure.Figure":
        """Draw how well each pair of methods agrees, for the first model.

        Returns
        -------
        matplotlib.figure.Figure
            The table `matrix`, in shades of blue.
        """
        from eclad_rapids.report.notebook import consistency_figure

        return consistency_figure(self)

    @property
    def models(self) -> pd.DataFrame:
        """A table with one row for each of the weights that were compared.

        It has the `score` with its 95% interval from `low` to `high`, the `baseline`, the score
        `above_baseline`, how many `images` were scored, and how many were `without_detection`.
        """
        return pd.DataFrame(self.attributes["results"])

    @property
    def score(self) -> float:
        """The first model's mean cosine between two methods' maps. 1 is full agreement."""
        return float(self.models["score"][0])

    @property
    def baseline(self) -> float:
        """The first model's score by chance, which is after each map's pixels are shuffled."""
        return float(self.models["baseline"][0])

    @property
    def matrix(self) -> pd.DataFrame:
        """The first model's mean cosine for each pair of methods."""
        return pd.DataFrame(np.nanmean(self.read("cosine")[0], axis=0), ATTRIBUTIONS, ATTRIBUTIONS)

    @property
    def images(self) -> pd.DataFrame:
        """A table of each model's `label`, `confidence`, `score` and `baseline` in each image."""
        scores = {name: self.read(name).ravel() for name in ("score", "baseline")}
        return self._predictions().assign(**scores)

    def maps(self, model: int = 0) -> da.Array:
        """Return the five attribution maps of every image, each scaled to a peak of 1.

        Parameters
        ----------
        model : int, default=0
            The row of `models` to take them from.

        Returns
        -------
        dask.array.Array
            Of shape (image, method, y, x), read when they are needed.
        """
        return dense.lazy(self._store, "maps", before=(model,))


class Fairness(ScoreResult):
    """Whether a model leans to one concept over another. `fairness` returns one.

    Parameters
    ----------
    path : str or PathLike
        The store that `fairness` wrote.
    fail_beyond : float, default=None
        Set `failed` if a pair of concepts leans further than this from 0.5.

    Examples
    --------
    >>> from pathlib import Path
    >>> import torch
    >>> from PIL import Image
    >>> from torch import nn
    >>> for colour in ("green", "red"):
    ...     Path("colours", colour).mkdir(parents=True, exist_ok=True)
    ...     for number in range(10):
    ...         Image.new("RGB", (32, 32), colour).save(f"colours/{colour}/{number}.png")
    >>> model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> model[0].weight.data = torch.eye(2, 3)[..., None, None]  # Output 0 is the level of red.
    >>> result = eclad.fairness(model, "colours", "colours", size=32, label="0", fail_beyond=0.2)
    >>> result.pairs["verdict"].tolist(), result.failed
    (['leans to red'], True)
    """

    kind = "fairness"

    def __init__(self, path: StrPath, *, fail_beyond: float | None = None) -> None:
        require_range("fail_beyond", fail_beyond, 0, 0.499)
        super().__init__(path)
        self._fail_beyond = fail_beyond

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import fairness_html

        return fairness_html(self)

    def plot(self) -> "mpl_figure.Figure":
        """Draw each pair's score with its interval, where 0.5 is no lean.

        Returns
        -------
        matplotlib.figure.Figure
            With a row for each of up to 30 pairs, the strongest lean first.
        """
        from eclad_rapids.report.notebook import fairness_figure

        return fairness_figure(self)

    @property
    def failed(self) -> bool:
        """Whether `fail_beyond` was given, and a pair leans further, or could not be tested."""
        return self.failure is not None

    @property
    def failure(self) -> str | None:
        """Why the model has `failed`, or None."""
        if (limit := self._fail_beyond) is None:
            return None
        pairs = self.pairs
        if (pairs["lean"] > limit).any():
            return f"A pair leans beyond {limit}."
        if "sways" not in pairs:
            return "An earlier release made this score, with no experiment. Add --overwrite."
        for pair in pairs[pairs["verdict"] == INCONCLUSIVE].itertuples():
            return (
                f"A shift between {pair.a} and {pair.b} changes {abs(pair.flips):.0%} of the "
                "answers, so a lean cannot be ruled out. Give more images, and examples that look "
                "like them."
            )
        # A model that neither tells apart nor responds to what plainly differs is blind to it.
        is_blind = pairs["pixels_differ"] & ~pairs["sways"]
        unknown = pairs[(pairs["verdict"] == INSEPARABLE) & ~is_blind]
        for pair in unknown.itertuples():
            return (
                f"The examples of {pair.a} and {pair.b} cannot be told apart, so a lean could not "
                "be tested. Give more examples, or clearer ones."
            )
        if unscored := self.attributes["unscored"]:
            return f"Too few images are given {some_of(unscored)} to score that. Choose a --label."
        return None

    @property
    def pairs(self) -> pd.DataFrame:
        """A table with one row for each explained `label` and pair of concepts `a` and `b`.

        A `score` above 0.5 leans to `a`, and one below to `b`. It is the mean over the layers.
        Beside it are the `verdict`, the score's `spread` and its 90% interval from `low` to `high`,
        the `accuracy` with which the two concepts are told apart, the `strength` of the effect, the
        share of answers that a shift from `b` to `a` `flips`, and the `lean` that `fail_beyond` is
        compared with.
        """
        return pd.DataFrame(self.attributes["pairs"])

    @property
    def layers(self) -> pd.DataFrame:
        """The table of `pairs`, with a row for each `layer`."""
        return pd.DataFrame(self.attributes["layers"])

    @property
    def images(self) -> pd.DataFrame:
        """A table with each image's explained `label` and its `confidence`."""
        return self._predictions().drop(columns="model")
