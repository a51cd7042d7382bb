"""The sample of pixels on which k-means is first fitted."""

import numpy as np

from eclad_rapids._random import Stream, random_generator

_PIXELS_PER_IMAGE = 100
_MIN_PIXELS, _MAX_PIXELS = 4_000, 20_000
_MIN_PIXELS_PER_CONCEPT = 20


def sample_size(n_images: int, n_concepts: int) -> int:
    default = min(max(_PIXELS_PER_IMAGE * n_images, _MIN_PIXELS), _MAX_PIXELS)
    return max(default, _MIN_PIXELS_PER_CONCEPT * n_concepts)


def sample_positions(n_images: int, size: tuple[int, int], count: int, seed: int) -> np.ndarray:
    """Draw `count` rows of (image, y, x), spread evenly over the images and sorted by image."""
    rng = random_generator(seed, Stream.SAMPLED_PIXELS)
    images = (np.arange(count) * n_images + rng.integers(n_images)) // count
    return np.column_stack([images, rng.integers(size, size=(count, 2))])
