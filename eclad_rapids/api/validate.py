"""`validate` and `validate_masks`: scoring concepts against ground truth, in files or arrays."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._progress import track
from eclad_rapids.api.results.run import reopen_run
from eclad_rapids.api.results.validation import Validation, validation_from_means
from eclad_rapids.backend.device import choose_device, open_device
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.options.checks import ValidateOptions
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.ground_truth import find_masks
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.mask_legend import read_legend, require_primitives
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store
from eclad_rapids.validation.blocks import (
    ValidatedMasks,
    census_of_block,
    distance_library,
    measure_block,
)
from eclad_rapids.validation.correctness import MEASURES, SECTION, choose_thresholds
from eclad_rapids.validation.distances import Totals, add_totals, measure


@takes_options(ValidateOptions)
def validate(options: ValidateOptions) -> Validation:
    """Score a run's concepts against masks of the things that are known to be in the images.

    The validation is kept in the run's store, in place of any earlier one.

    Returns
    -------
    Validation
        The distances between concepts and masks, and the scores that sum them up.

    Examples
    --------
    >>> eclad.validate(run).primitives["name"].tolist()
    ['A', 'B', 'plus', 'background']
    """
    path = reopen_run(options.run).path
    with sole_writer(path.resolve()):
        run = StoredRun.open(path)
        run.require_model()
        if not run.n_concepts:
            raise InputError(f"{path} has no concepts to validate. `eclad info` says why.")
        thresholds = choose_thresholds(
            run.plan.preprocessing.size, options.threshold, options.threshold_pixels
        )
        images = np.arange(run.plan.n_images)
        if options.max_per_class is not None:
            images = images[
                at_most_per_class(run.classes(), options.max_per_class, run.settings["seed"])
            ]
        files = find_masks(run, options.masks, options.unmasked, images)
        job = Job(
            command="validate",
            path=run.path,
            worker=RunWorker,
            extra=ValidatedMasks(images, files),
            batch_size=run.plan.block_size,
        )
        blocks = run.plan.blocks_holding(images)
        with (
            collecting_fallbacks() as fallbacks,
            open_pool(options) as pool,
            pool.session(job) as session,
        ):
            start = time.perf_counter()
            counts = track(session.map(census_of_block, blocks), "Checking masks", len(blocks))
            legend = read_legend(files.folder, options, counts)
            parts = session.map(measure_block, blocks, legend)
            totals = add_totals(track(parts, "Measuring distances", len(blocks)))
            details = {
                "masks": str(files.folder),
                "mask_type": "labels" if legend.white is None else "binary",
                "n_images": len(images),
                "distance_transform": session.call(distance_library),
                "seconds": round(time.perf_counter() - start, 3),
                "fallbacks": as_attribute(fallbacks),
            }
        importances = run.store.read("relative_importance")
        result = validation_from_totals(
            totals, importances, legend.important, legend.names, thresholds
        )
        _write(Store.open_finished(run.path, writable=True), result, details)
    return replace(result, _review=run.review)


def _write(store: Store, result: Validation, details: dict[str, Any]) -> None:
    arrays = {
        name: (getattr(result, name).to_numpy(), ("primitive", "concept")) for name in MEASURES
    }
    scores = {"summed": asdict(result.summed), "per_pixel": asdict(result.per_pixel)}
    primitives = result.primitives.reset_index().to_dict("records")
    store.replace_section(SECTION, arrays, details | scores | {"primitives": primitives})


def validate_masks(
    masks: Iterable[ArrayLike],
    importances: ArrayLike,
    primitives: Iterable[ArrayLike],
    *,
    important: Collection[int],
    names: Mapping[int, str] | None = None,
    threshold: float | None = None,
    threshold_pixels: float | None = None,
    device: DeviceName = "auto",
) -> Validation:
    """Score the concepts of any method, given as arrays, against ground truth.

    Parameters
    ----------
    masks : iterable of array-like
        For each image, booleans of shape (concept, y, x). They may overlap. This and `primitives`
        may be generators.
    importances : array-like
        One number for each concept, on any scale.
    primitives : iterable of array-like
        For each image, integers of shape (y, x) that say which known thing each pixel shows.
    important : collection of int
        The numbers of the primitives that decide the class.
    names : mapping of int to str, default=None
        The primitives' names.
    threshold : float, default=None
        The summed distance (DST) below which a concept can be aligned. Default: 1,000,000 at
        224 px, scaled to the masks' size.
    threshold_pixels : float, default=None
        The same limit for the distance in pixels. Default: a tenth of the diagonal.
    device : {'auto', 'cpu', 'cuda'}, default='auto'
        What to compute on.

    Returns
    -------
    Validation
        The distances between concepts and primitives, and the scores that sum them up.

    Examples
    --------
    >>> import numpy as np
    >>> primitives = np.zeros((1, 8, 8), int)
    >>> primitives[0, :4, :4] = 1
    >>> masks = np.stack([primitives == 1, primitives == 0], axis=1)  # two perfect concepts
    >>> result = eclad.validate_masks(masks, [1.0, 0.25], primitives, important=[1])
    >>> result.per_pixel.ic
    0.75
    """
    importances = np.asarray(importances, dtype=np.float64)
    if importances.ndim != 1 or not len(importances) or not np.isfinite(importances).all():
        raise InputError("`importances` must hold one finite number for each concept.")
    totals: Totals = {}
    size = None
    with closing(open_device(choose_device(device))) as opened, opened.computing():
        for index, (image_masks, image_primitives) in enumerate(zip_longest(masks, primitives)):
            if image_masks is None or image_primitives is None:
                raise InputError(f"One of `masks` and `primitives` ends early, at image {index}.")
            concepts, label_map = np.asarray(image_masks), np.asarray(image_primitives)
            size = size or label_map.shape
            _check_image(index, concepts, label_map, (len(importances), *size))
            on_device = opened.from_host(concepts.astype(bool)[None])
            totals = add_totals([totals, measure(on_device, label_map[None], opened)])
    if size is None:
        raise InputError("`masks` and `primitives` are empty. Give at least one image.")
    thresholds = choose_thresholds((size[0], size[1]), threshold, threshold_pixels)
    return validation_from_totals(totals, importances, important, names or {}, thresholds)


def _check_image(
    index: int, concepts: np.ndarray, label_map: np.ndarray, shape: tuple[int, ...]
) -> None:
    if len(shape) != 3 or concepts.shape != shape or label_map.shape != shape[1:]:
        raise InputError(
            f"Image {index} has masks of shape {concepts.shape} and primitives of shape "
            f"{label_map.shape}. They must be ({shape[0]}, y, x) and (y, x), with one size for all."
        )
    if concepts.dtype != bool and not np.isin(concepts, (0, 1)).all():
        raise InputError(f"The masks of image {index} are not boolean. Threshold them first.")
    if label_map.dtype.kind not in "biu":
        raise InputError(
            f"The primitives of image {index} must be integers, not {label_map.dtype}."
        )


def validation_from_totals(
    totals: Totals,
    importances: np.ndarray,
    important: Collection[int],
    names: Mapping[int, str],
    thresholds: tuple[float, float],
) -> Validation:
    """Average the totals over the images that hold each primitive, and build the validation."""
    numbers = sorted(totals)
    require_primitives(important, numbers)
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
