"""Choosing which of a source's images a run uses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.sources import ImageSource


def at_most_per_class(classes: np.ndarray, limit: int, seed: int) -> list[int]:
    """Sorted positions of a seeded draw. A folder's first names often share a day or a lot."""
    rng = np.random.default_rng([seed, 1])
    kept = [rng.permutation(np.flatnonzero(classes == k))[:limit] for k in np.unique(classes)]
    return np.sort(np.concatenate(kept)).tolist()


def without_unreadable(images: ImageSource) -> tuple[ImageSource, Sequence[str]]:
    """Decode everything once. Gives the readable images and the names of the others."""

    def is_readable(index: int) -> bool:
        try:
            images.read(index)
        except InputError:
            return False
        return True

    with ThreadPoolExecutor() as threads:
        checks = threads.map(is_readable, range(len(images)))
        readable = np.array(list(track(checks, "Checking images", len(images))))
    skipped = [images.names[index] for index in np.flatnonzero(~readable).tolist()]
    if skipped:
        log.warning("Skipping %d unreadable images: %s", len(skipped), some_of(skipped))
    lost = np.setdiff1d(images.classes, images.classes[readable])
    if empty := [images.class_names[k] or "the folder" for k in lost]:
        raise InputError(
            f"No image of {some_of(empty)} can be read. Run without --skip-unreadable to see why."
        )
    return images.subset(np.flatnonzero(readable).tolist()), skipped
