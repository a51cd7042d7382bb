"""Validating any method's concepts, from arrays."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from eclad_rapids.backend.device import choose_device, open_device
from eclad_rapids.errors import InputError
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.validation.distances import Totals, add_totals, measure
from eclad_rapids.validation.results import Validation
from eclad_rapids.validation.totals import choose_thresholds, validation_from_totals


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
    >>> import eclad_rapids as eclad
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
