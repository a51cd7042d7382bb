"""A finished run, read from its store."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import mpl_figure
from eclad_rapids.api.results.explanation import Explanation
from eclad_rapids.errors import InputError, require_range, some_of
from eclad_rapids.options.extraction import ExplainOptions
from eclad_rapids.options.reviews import FindOptions
from eclad_rapids.options.signatures import method_takes_options
from eclad_rapids.runs.examples import dimmed
from eclad_rapids.runs.performance import confusion_matrix
from eclad_rapids.runs.regions import merge_regions
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store import dense


def open_run(path: StrPath) -> "Run":
    """Open a finished run. No code that the store names is run.

    Parameters
    ----------
    path : str or PathLike
        The store that `extract` wrote.

    Returns
    -------
    Run
        The run's concepts.

    Raises
    ------
    StoreError
        If the path holds no finished run.

    Examples
    --------
    >>> eclad.open_run("run.zarr").settings["n_concepts"]
    3
    """
    return Run(path)


def reopen_run(run: "Run | StrPath") -> StoredRun:
    """Open a run's store again, so that it has any validation, audit or review added meanwhile."""
    if isinstance(run, Run):
        run._stored.store.require_same_run()
        return StoredRun.open(run.path)
    return StoredRun.open(run)


def refresh_run(run: "Run | StrPath") -> None:
    """Let a `Run` that the user holds see what has been added to its store."""
    if isinstance(run, Run):
        run._stored = reopen_run(run)


class Run:
    """The concepts of one extraction, read from its store. `extract` and `open_run` return one.

    Parameters
    ----------
    path : str or PathLike
        The store that `extract` wrote.

    Examples
    --------
    >>> list(run.concepts.columns[:4])
    ['importance', 'evidence_for', 'area', 'presence']
    >>> run.masks().shape
    (8, 3, 48, 48)
    >>> run.read("relative_importance").shape
    (3,)
    """

    def __init__(self, path: StrPath) -> None:
        self._stored = StoredRun.open(path)

    def __repr__(self) -> str:
        plan = self._stored.plan
        n_concepts = self._stored.n_concepts - len(self._stored.review.merges)
        return (
            f"<Run {self.path}: {n_concepts} concepts, {plan.n_images} images, "
            f"{f'{plan.n_classes} classes' if plan.task.has_accuracy else plan.task.name}>"
        )

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import run_html

        return run_html(self._stored)

    def plot(self, top: int = 5) -> "mpl_figure.Figure":
        """Draw the first concepts, each outlined in some typical images.

        Parameters
        ----------
        top : int, default=5
            How many concepts to draw, by measured effect or else by importance.

        Returns
        -------
        matplotlib.figure.Figure
            With a row for each concept.
        """
        from eclad_rapids.report.notebook import run_figure

        require_range("top", top, 1)
        return run_figure(self._stored, top)

    @property
    def path(self) -> Path:
        """The path of the run's store."""
        return self._stored.store.path

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the store's attributes, which record how the run was made."""
        return copy.deepcopy(self._stored.store.attributes)

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decided the result."""
        return self._stored.settings

    @property
    def task(self) -> str:
        """What the model does, such as "classification" or "detection"."""
        return self._stored.plan.task.name

    @property
    def class_names(self) -> list[str]:
        """The names of the classes, in the order of the `class` axis.

        A regressor has two for each output, such as "higher age" and "lower age".
        """
        return list(self._stored.plan.class_names)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that the concepts were found in."""
        return [layer.name for layer in self._stored.plan.layers]

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the result."""
        return list(self._stored.store.attributes["warnings"])

    @property
    def fallbacks(self) -> list[dict[str, str]]:
        """The slower alternatives that the run fell back on, each with a `kind` and a `message`."""
        return self.attributes.get("fallbacks", [])

    @property
    def concepts(self) -> pd.DataFrame:
        """A table with one row per concept: by outcome and effect, or else by importance.

        `importance` is relative: the strongest concept has a size of 1. `evidence_for` is the class
        that the concept speaks for, if any. `area` is the share of an image that it covers on
        average, and `presence` the share of images that it appears in.

        Then come, for each class, `area[class]`, `presence[class]`, `sensitivity[class]` and
        `contrastive_sensitivity[class]`. In place of the last two, the evidence method has `class`
        and `share`, ACE has `class`, `tcav` and `p_value`, and ConceptSHAP has `shapley_value`.

        Last come `outcome`, which is "confirmed", "without effect", "inconclusive" or
        "untested", and `caveat`, which is "rare", "both ways", "position", "halo" or
        missing. Only a confirmed or untested concept with no caveat has an `evidence_for`.

        A review fills in `name`, `judgement`, and `merged`, which lists the concepts that were
        merged into this one. Those have no rows. The area and the presence are then the union's,
        and the other figures are the strongest part's.
        """
        return self._stored.merged.concepts()

    @property
    def review(self) -> pd.DataFrame:
        """A table of what `review` has stored, with a row for each `subject`.

        A row is `about` a "concept", a "finding", an "image" or the "run". It may have a `name`, a
        concept that it is `merged_into`, a `judgement` with whom it is `by`, and a `note`.
        Several notes each follow their author's name. If someone has judged otherwise, the
        judgement is "unexpected", and is `disputed_by` that person.
        """
        return self._stored.review.table()

    @property
    def no_local_evidence(self) -> list[str]:
        """The classes in whose images no region stands out. Only the evidence method finds any."""
        return self._stored.no_local_evidence

    @property
    def images(self) -> pd.DataFrame:
        """A table with one row per image: `name`, `class`, the `predicted` output, and `correct`.

        A manifest's other columns follow, as text. One that has any of those four names gets the
        suffix `_manifest`. Last come `predicted_name`, which can be compared with `class`, and
        `confidence`, the prediction's probability. If the manifest uses either name, the model's
        column gets the suffix `_model`.

        Images without labels have no `class` or `correct`. Where an image can have several
        classes, their names are joined by |, and `probability[class]` takes the place of
        `predicted`. A regressor has a column of labels for each target, and then
        `predicted[target]` and `error[target]`.
        """
        return self._stored.images()

    @property
    def accuracy(self) -> float:
        """The share of images whose class is the highest of all the model's outputs.

        Only a classifier's run on labelled images has one. Any other raises InputError.
        """
        return self._stored.accuracy

    @property
    def performance(self) -> pd.DataFrame:
        """A table of how well the model does, with the number of `images` of each class or target.

        A classifier has each class's `sensitivity`, which is also its `accuracy`, and its
        `specificity` and `auc` against the rest. An embedding has the share of images that lie
        `nearest` to their own class's mean. A regressor has `mae`, its mean absolute error, and
        `r2`. The other tasks have how often a class is `given`, its `precision` and `recall`, and a
        classifier's last three. Without labels, a class's images are those that the model gives
        it, and a regressor has the `mean` and the `std` of its outputs.
        """
        return self._stored.answers.performance()

    @property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix, which counts the images of each `class` by what is `predicted`.

        Only a classifier's run on labelled images has one. Any other raises InputError.
        """
        self._stored.require_accuracy()
        return confusion_matrix(self._stored.plan, self._stored.answers)

    @method_takes_options(FindOptions)
    def find(self, options: FindOptions) -> pd.DataFrame:
        """List images by concept, words, class, error or confidence, and save them or their masks.

        Only a first search by `text` needs the images. Masks are saved at each image's own size.

        Returns
        -------
        pandas.DataFrame
            The rows of `images` that pass every filter. Errors come first, from the most confident
            down, and then the other images from the least confident up. With a concept, the order
            is by its `area`, and that column is added with `concept` and `concept_name`. With
            `text` it is by `text_match`, a cosine that ranks the images and is no probability.

        Examples
        --------
        >>> run.find(concept=0)["area"].is_monotonic_decreasing
        True
        >>> bool(run.find(wrong=True)["correct"].any())
        False
        """
        from eclad_rapids.api.find import find_in

        return find_in(self._stored, options)

    def read(self, name: str) -> np.ndarray:
        """Read one of the store's arrays, and test its checksums. No review changes them.

        Parameters
        ----------
        name : str
            The array's name, such as "centroids". `attributes["arrays"]` lists them all.

        Returns
        -------
        numpy.ndarray
            The whole array.
        """
        if name not in self._stored.store and name not in self._stored.store.attributes["arrays"]:
            known = some_of(self._stored.store.array_names(), 15)
            raise InputError(f"The run has no array {name!r}. It has {known}.")
        return self._stored.store.read(name)

    def verify(self) -> None:
        """Read every chunk, and raise StoreError if one is missing or damaged."""
        self._stored.store.verify(checksums=True)

    def labels(self) -> da.Array:
        """Return each pixel's concept. A method whose concepts overlap has only `masks`.

        Returns
        -------
        dask.array.Array
            Concept numbers of shape (image, y, x), read when they are needed. A pixel that has no
            concept holds the largest value of the array's type.
        """
        if self._stored.traits.overlapping:
            raise self._method_has_no("labels")
        return self._regions()

    def masks(self) -> da.Array:
        """Return where each concept is.

        Returns
        -------
        dask.array.Array
            Booleans of shape (image, concept, y, x), read when they are needed. A concept that
            has been merged into another has given that one its pixels.
        """
        regions = self._regions()
        concepts = np.arange(self._stored.n_concepts)[:, None, None]
        return regions[:, None] == concepts if regions.ndim == 3 else regions != 0

    def _regions(self) -> da.Array:
        regions = dense.lazy(self._stored.store, self._stored.traits.region_array)
        if merges := self._stored.review.merges:
            return regions.map_blocks(partial(merge_regions, merges=merges), meta=regions._meta)
        return regions

    def evidence(self) -> da.Array:
        """Return each image's evidence map, for the class that the model gives it.

        If it gives several, this is the largest of their maps.

        Returns
        -------
        dask.array.Array
            Of shape (image, y, x), with a peak of 1 in each image, read when they are needed.
        """
        if not self._stored.traits.has_evidence_maps:
            raise InputError("This run has no evidence maps. Extract with --method evidence.")
        return dense.lazy(self._stored.store, "evidence").astype(np.float32) / 255

    def lads(self) -> da.Array:
        """Return each pixel's local aggregated descriptor: all layers' activations at its place.

        Returns
        -------
        dask.array.Array
            Of shape (image, y, x, channel), upsampled when they are needed.
        """
        self._require_descriptors()
        return dense.upsampled(self._stored.store, "lads", self.layers)

    def gradients(self, class_: str | int) -> da.Array:
        """Return the gradients of one class's score with respect to the activations.

        Parameters
        ----------
        class_ : str or int
            The class, by its name or its position in `class_names`.

        Returns
        -------
        dask.array.Array
            Of the same shape as `lads()`.
        """
        self._require_descriptors()
        task = self._stored.plan.task
        if not task.has_answers:
            raise InputError(f"A run of {task.title} has no score, and so no gradients.")
        if not self._stored.plan.stores_gradients:
            raise InputError(
                "This run was scored in forward mode, which computes no gradients. "
                "Extract again with --scoring backward to store them."
            )
        names = self.class_names
        if class_ not in names and class_ not in range(len(names)):
            raise InputError(f"No class {class_!r}. Give one of {some_of(names)}, or its position.")
        position = names.index(class_) if isinstance(class_, str) else int(class_)
        target, is_lower = divmod(position, task.classes_per_target)
        gradients = dense.upsampled(self._stored.store, "gradients", self.layers, target)
        return -gradients if is_lower else gradients

    def _method_has_no(self, what: str) -> InputError:
        method = self._stored.plan.settings.method
        return InputError(
            f"A run of --method {method} has no {what}. Its masks() has the concepts."
        )

    def _require_descriptors(self) -> None:
        if not self._stored.traits.uses_lads:
            raise self._method_has_no("LADs or gradients")
        if not self._stored.plan.stores_lads:
            raise InputError(
                "This run was made with --descriptors recompute, so it holds no LADs or "
                "gradients. Extract again with --descriptors store."
            )

    def examples(self, concept: int, *, attenuation: float = 0.5) -> dict[str, np.ndarray]:
        """Return the images that are typical of a concept, with everything else dimmed.

        Parameters
        ----------
        concept : int
            The concept's number.
        attenuation : float, default=0.5
            The share of its brightness that a pixel outside the concept keeps.

        Returns
        -------
        dict of str to numpy.ndarray
            For each image's name, its uint8 pixels of shape (y, x, 3).
        """
        require_range("concept", concept, 0, self._stored.n_concepts - 1)
        require_range("attenuation", attenuation, 0, 1)
        names, concept = self.read("image_name"), self._stored.review.whole(concept)
        return {
            str(names[image]): dimmed(pixels, masks[concept], attenuation)
            for image, pixels, masks in self._stored.merged.examples().of(concept)
        }

    @method_takes_options(ExplainOptions)
    def explain(self, options: ExplainOptions) -> list[Explanation]:
        """Locate the run's concepts in new images, and score them there.

        Returns
        -------
        list of Explanation
            One for each image.

        Examples
        --------
        >>> [each.name for each in run.explain(model, data / "B")][:2]
        ['B_00000.png', 'B_00001.png']
        """
        from eclad_rapids.api.explain import explain_images

        images = self._stored.new_images(options.images, options.pattern)
        return list(explain_images(self._stored, options, images))
