"""Choosing which of a source's images a run uses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from eclad_rapids._progress import log, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.datasets import ListedLabelError
from eclad_rapids.sources.source import Decoded, Source


def at_most_per_class(classes: np.ndarray, limit: int, seed: int) -> list[int]:
    """Draw up to `limit` images of each class at random, and return their sorted positions.

    Taking the first ones would be biased, as they often come from one day or production lot.
    """
    rng = random_generator(seed, Stream.IMAGE_DRAW)
    kept = [rng.permutation(np.flatnonzero(classes == k))[:limit] for k in np.unique(classes)]
    return np.sort(np.concatenate(kept)).tolist()


def limited_per_class(images: Source, limit: int | None, seed: int) -> Source:
    """Apply `--max-per-class`, and say how many images that leaves out."""
    if limit is None:
        return images
    kept = at_most_per_class(images.classes, limit, seed)
    if len(kept) < len(images):
        log.info("--max-per-class leaves out %d of %d images", len(images) - len(kept), len(images))
    return images.subset(kept)


def with_digests(images: Source, *, skip_unreadable: bool = False) -> tuple[Source, Sequence[str]]:
    """Decode every image once, so that none can stop the run late or change unnoticed.

    Return the readable images with their digests, and the names of those that were skipped.
    """

    def digest_of(index: int) -> int | None:
        try:
            return images.read(index).digest
        except InputError as error:
            if not skip_unreadable or isinstance(error, ListedLabelError):
                raise
            return None

    with ThreadPoolExecutor() as threads:
        pending = threads.map(digest_of, range(len(images)))
        digests = list(track(pending, "Checking the images", len(images)))
    readable = np.array([digest is not None for digest in digests])
    skipped = [images.names[index] for index in np.flatnonzero(~readable).tolist()]
    if skipped:
        log.warning("Skipping %d unreadable images: %s", len(skipped), some_of(skipped))
    empty = [] if readable.any() else ["the folder"]
    if images.labels is None and images.class_names:  # A label, unlike a class, may have no image.
        lost = np.setdiff1d(images.classes, images.classes[readable])
        empty = [images.class_names[k] or "the folder" for k in lost]
    if empty:
        raise InputError(
            f"No image of {some_of(empty)} can be read. Run without --skip-unreadable to see why."
        )
    kept = images.subset(np.flatnonzero(readable).tolist())
    kept_digests = np.array([digest for digest in digests if digest is not None], np.uint64)
    return replace(kept, digests=kept_digests), skipped


def skipped_warnings(skipped: Sequence[str]) -> list[str]:
    if not skipped:
        return []
    return [f"{len(skipped)} unreadable images were skipped: {some_of(skipped, 20)}."]


def readable_sample(images: Source, count: int) -> dict[int, Decoded]:
    """Decode up to `count` images from all over the list, and return them by index.

    An unreadable one is left for the run to report or skip, unless none can be read.
    """
    found = {}
    for index in np.unique(np.linspace(0, len(images) - 1, count).round().astype(int)).tolist():
        with suppress(InputError):
            found[index] = images.read(index)
    return found or {0: images.read(0)}
