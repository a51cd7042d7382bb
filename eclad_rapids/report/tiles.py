"""A store's example images, ready for a page."""

from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from eclad_rapids.report import pictures
from eclad_rapids.runs.examples import WHOLE_IMAGE
from eclad_rapids.runs.regions import as_labels
from eclad_rapids.runs.stored_run import StoredRun

Tile = dict[str, str]


class Tiles:
    """A run's example images, drawn as the small pictures that a page embeds."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._images = run.images()
        self._examples = run.examples()

    def by_class(self, concept: int) -> dict[str, list[Tile]]:
        """Return a concept's examples, with the concept highlighted, by the name of their class."""
        tiles: dict[str, list[Tile]] = {}
        for image, pixels, masks in self._examples.of(concept):
            row = self._images.iloc[image]
            source = pictures.jpeg_uri(pictures.highlighted(pixels, masks[concept]))
            tiles.setdefault(row["class"], []).append({"name": row["name"], "src": source})
        return tiles

    def commonest(self, concept: int, limit: int) -> list[Tile]:
        """Return up to `limit` examples, taken in turn from the concept's main classes."""
        tiles = self.by_class(concept)
        order = self._run.summary.classes_to_show(concept)
        turns = zip_longest(*(tiles.get(self._run.plan.class_names[k], []) for k in order))
        return list(islice(filter(None, chain.from_iterable(turns)), limit))

    def whole_images(self, colours: np.ndarray) -> list[dict[str, Any]]:
        """Return the whole-image examples, both plain and coloured by concept."""
        ranking = self._run.summary.ranking
        return [
            {
                **self._images.iloc[image].to_dict(),
                "plain": pictures.jpeg_uri(pixels),
                "coloured": pictures.jpeg_uri(
                    pictures.overlay(pixels, as_labels(masks, ranking), colours)
                ),
            }
            for image, pixels, masks in self._examples.of(WHOLE_IMAGE)
        ]
