"""A concept's examples from the store alone, for a study's page and for a plot."""

from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from eclad_rapids.runs.stored_run import StoredRun


class Tile(NamedTuple):
    """Holds one example of a concept, as the model was shown it."""

    image: int  # its position in the run
    name: str
    pixels: np.ndarray
    mask: np.ndarray


def typical_tiles(run: StoredRun, concept: int, limit: int) -> list[Tile]:
    """Return up to `limit` examples, taken in turn from the concept's main classes."""
    names, classes = run.store.read("image_name"), run.classes()
    by_class: dict[int, list[Tile]] = {k: [] for k in run.summary.classes_to_show(concept).tolist()}
    for image, pixels, masks in run.examples().of(concept):
        tile = Tile(image, str(names[image]), pixels, masks[concept])
        by_class.setdefault(classes[image], []).append(tile)
    turns = zip_longest(*by_class.values())
    return list(islice(filter(None, chain.from_iterable(turns)), limit))
