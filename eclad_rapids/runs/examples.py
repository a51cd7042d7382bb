"""A bounded set of example images, kept in the store so that a report needs nothing else."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy import ndimage

from eclad_rapids.runs.regions import as_masks, masks_of, merge_regions
from eclad_rapids.store.group import Store

WHOLE_IMAGE = -1  # in `examples/concept`, for an image that shows all concepts at once
HARD_CASE = -2  # there, for an image that the model gets wrong or is unsure of
_SIDE = 64  # Masks are thinned out to about this many pixels on a side.
_MIN_PICTURES = 4
_SAME_PLACE_FROM = 0.6  # the overlap between images of different classes, beyond chance
_HALO_REACH = 1 / 4  # of the image's side
_MOSTLY = 0.75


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


class Layout:
    """Recognises a concept that only marks a place in the image, or is a halo around another.

    It looks at the examples alone, whatever the run's size. `classes` has each image's class.
    """

    def __init__(self, examples: Examples, classes: np.ndarray) -> None:
        self._examples = examples
        self._classes = classes

    def marks_position(self, concept: int) -> bool:
        """Say whether a concept covers the same place in an image, whatever its class."""
        images, masks = self._examples.small_masks([WHOLE_IMAGE], [concept], _SIDE)
        flat = masks.reshape(len(masks), -1).astype(float)
        differ = self._classes[images][:, None] != self._classes[images]
        area = flat.mean()
        if len(images) < _MIN_PICTURES or not differ.any() or area in (0, 1):
            return False
        overlap = (flat @ flat.T)[differ].mean() / flat.shape[1]
        return bool((overlap - area**2) / (area - area**2) >= _SAME_PLACE_FROM)

    def core_of(self, concept: int, candidates: Sequence[int]) -> int | None:
        """Return the first of the `candidates` that a concept is a halo of, if there is one."""
        shown = [WHOLE_IMAGE, concept]
        _, masks = self._examples.small_masks(shown, [concept, *candidates], _SIDE)
        masks = masks[masks[:, 0].any(axis=(1, 2))]
        if len(masks) < _MIN_PICTURES:
            return None
        for position, candidate in enumerate(candidates, start=1):
            if np.mean([is_halo(image[0], image[position]) for image in masks]) >= _MOSTLY:
                return candidate
        return None


def is_halo(ring: np.ndarray, core: np.ndarray) -> bool:
    """Say whether one mask stays near another, and lies on at least three of its four sides."""
    if not core.any() or (ring & core).sum() > (1 - _MOSTLY) * core.sum():
        return False
    sides = np.zeros(ring.shape, int)
    for axis in (0, 1):
        passed = ring.cumsum(axis)
        sides += passed > 0
        sides += passed < ring.sum(axis, keepdims=True)
    is_near = ndimage.distance_transform_edt(~core)[ring] <= _HALO_REACH * max(ring.shape)
    return bool((sides[core] >= 3).mean() >= 0.5 and is_near.mean() >= _MOSTLY)
