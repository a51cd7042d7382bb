"""A bounded set of example images, kept in the store so that a report needs nothing else."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from eclad_rapids.runs.regions import as_masks, masks_of, merge_regions
from eclad_rapids.store.group import Store

WHOLE_IMAGE = -1  # in `examples/concept`, for an image that shows all concepts at once
HARD_CASE = -2  # there, for an image that the model gets wrong or is unsure of


def dimmed(pixels: np.ndarray, mask: np.ndarray, attenuation: float) -> np.ndarray:
    """Dim what lies outside the mask to `attenuation` of its brightness (Eq. 3)."""
    return np.where(mask[..., None], pixels, (pixels * attenuation).round().astype(np.uint8))


class Examples:
    """Reads the example images that `write_examples` put in a run's store."""

    def __init__(
        self, store: Store, region_array: str, n_concepts: int, merges: Mapping[int, int]
    ) -> None:
        self._store = store
        self._region_array = region_array
        self._n_concepts = n_concepts
        self._merges = merges

    @cached_property
    def _pixels(self) -> np.ndarray:
        return self._store.read("examples/pixels")

    @cached_property
    def _regions(self) -> np.ndarray:
        return merge_regions(self._store.read(f"examples/{self._region_array}"), self._merges)

    @cached_property
    def _rows(self) -> list[tuple[int, int, int]]:
        names = ("concept", "image", "picture_index")
        concepts, *others = (self._store.read(f"examples/{name}").tolist() for name in names)
        wholes = [self._merges.get(concept, concept) for concept in concepts]
        return list(dict.fromkeys(zip(wholes, *others, strict=True)))

    def images_of(self, concept: int) -> list[int]:
        """Return the positions in the run of a concept's examples."""
        return [image for shown, image, _ in self._rows if shown == concept]

    def previews(self) -> dict[int, np.ndarray]:
        """Return the pixels of every example, by its position in the run."""
        return {image: self._pixels[picture] for _, image, picture in self._rows}

    def small_masks(
        self, shown: Collection[int], concepts: Sequence[int], side: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples of the `shown` concepts, thinned out to about `side` pixels.

        They come as positions in the run, and as (image, concept, y, x) masks of the `concepts`.
        """
        pictures = {image: picture for concept, image, picture in self._rows if concept in shown}
        step = max(1, max(self._regions.shape[-2:]) // side)
        small = self._regions[..., ::step, ::step]
        masks = [masks_of(small[picture], concepts) for picture in pictures.values()]
        return np.array(list(pictures)), np.stack(masks)

    def of(self, concept: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each example's position in the run, its pixels, and its (concept, y, x) masks."""
        for shown_concept, image, picture in self._rows:
            if shown_concept == concept:
                masks = as_masks(self._regions[picture][None], self._n_concepts)[0]
                yield image, self._pixels[picture], masks
