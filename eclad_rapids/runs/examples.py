"""A bounded set of example images, kept in the store so that a report needs nothing else."""

from collections.abc import Iterator

import numpy as np

from eclad_rapids.runs.regions import as_masks
from eclad_rapids.store.group import Store

WHOLE_IMAGE = -1  # in `examples/concept`, for an image that shows all concepts at once


def dimmed(pixels: np.ndarray, mask: np.ndarray, attenuation: float) -> np.ndarray:
    """Dim what lies outside the mask to `attenuation` of its brightness (Eq. 3)."""
    return np.where(mask[..., None], pixels, (pixels * attenuation).round().astype(np.uint8))


class Examples:
    """Reads the example images that `write_examples` put in a run's store."""

    def __init__(self, store: Store, region_array: str, n_concepts: int) -> None:
        self._pixels = store.read("examples/pixels")
        self._regions = store.read(f"examples/{region_array}")
        self._n_concepts = n_concepts
        columns = (store.read(f"examples/{name}") for name in ("concept", "image", "picture_index"))
        self._rows = list(zip(*columns, strict=True))

    def of(self, concept: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each example's position in the run, its pixels, and its (concept, y, x) masks."""
        for shown_concept, image, picture in self._rows:
            if shown_concept == concept:
                masks = as_masks(self._regions[picture][None], self._n_concepts)[0]
                yield image, self._pixels[picture], masks
