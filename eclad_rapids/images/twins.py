"""Finding *twins*: images that are copies of each other, exactly or nearly.

A near copy may be resized, compressed again or exposed differently. It is found by its *signature*,
which is the detail of a small grey thumbnail. Mirrored, turned and cropped copies are not found.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator

ORDERS = 16  # how many times the images are sorted, each time by another hash

_SIDE, _BLUR = 32, 2  # of a thumbnail, and of what is taken from it to leave the detail
_UNIT = 16  # the root mean square of a signature, which then fits into bytes
_MIN_CORRELATION = 0.95
# In any one cell. One background with two different things on it is not a copy.
_MAX_DIFFERENCE = 1.5 * _UNIT
_HASH_BITS, _NEIGHBOURS, _AT_ONCE = 48, 8, 4096
_MIN_CROWD = 20


def signatures(pixels: torch.Tensor) -> np.ndarray:
    """Return the (image, value) int8 signatures of (image, y, x, channel) pixels on the host."""
    grey = torch.stack([image.float().mean(dim=2) for image in pixels])[:, None]
    small = functional.interpolate(grey, (_SIDE, _SIDE), mode="bilinear", antialias=True)[:, 0]
    detail = small.numpy() - ndimage.gaussian_filter(small.numpy(), _BLUR, axes=(1, 2))
    detail = detail.reshape(len(pixels), -1)
    scale = _UNIT / detail.std(axis=1, keepdims=True).clip(0.05)
    return (detail * scale).round().clip(-127, 127).astype(np.int8)


def are_twins(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Say for each row of two arrays of signatures whether they are near copies."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    is_alike = np.vecdot(first, second) > _MIN_CORRELATION * lengths
    return is_alike & (abs(first - second).max(axis=1) <= _MAX_DIFFERENCE)


def near_copies(found: np.ndarray, order: int) -> np.ndarray:
    """Return (link, 2) positions of near copies, from one of the `ORDERS` of the signatures.

    Sorting by a random hash brings similar signatures together, so each is compared with a few
    neighbours only. The time is then nearly linear, however many images are alike.
    """
    rng = random_generator(0, Stream.TWIN_HASHES, order)
    planes = rng.standard_normal((found.shape[1], _HASH_BITS), np.float32)
    # What all images share would otherwise give them all the same first bits.
    offset = found[:: max(1, len(found) // _AT_ONCE)].mean(axis=0, dtype=np.float32) @ planes
    starts = range(0, len(found), _AT_ONCE)
    bits = np.concatenate([found[start : start + _AT_ONCE] @ planes > offset for start in starts])
    ranked = np.lexsort(np.packbits(bits, axis=1).T[::-1])
    links = [np.empty((0, 2), int)]
    for start in starts:
        part = ranked[start : start + _AT_ONCE + _NEIGHBOURS]
        rows = found[part]
        for step in range(1, _NEIGHBOURS + 1):
            is_twin = are_twins(rows[:-step], rows[step:])
            links.append(np.column_stack([part[:-step], part[step:]])[is_twin])
    return _links_within(groups_from(len(found), links))


def _links_within(groups: np.ndarray) -> np.ndarray:
    """Return the fewest links that join the images with the same number."""
    _, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    links = np.column_stack([firsts[inverse], np.arange(len(groups))])
    return links[links[:, 0] != links[:, 1]]


def groups_from(n_images: int, links: Iterable[np.ndarray]) -> np.ndarray:
    """Give each image a number that it shares with those that any chain of links joins it to."""
    first, second = np.concatenate(list(links)).T
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (n_images, n_images))
    return connected_components(graph, directed=False)[1]


def merged_groups(*groupings: np.ndarray) -> np.ndarray:
    """Number the images so that those with the same number in any of the groupings share one."""
    return groups_from(len(groupings[0]), map(_links_within, groupings))


def twin_groups(digests: np.ndarray, near: Iterable[np.ndarray]) -> tuple[np.ndarray, bool]:
    """Give twins the same number, from the files' digests and the links of `near_copies`.

    If most images look like one another, as from a fixed camera, only exact copies count. The
    second value says whether that was so.
    """
    exact = merged_groups(digests)
    groups = merged_groups(exact, groups_from(len(digests), near))
    largest = groups == np.bincount(groups).argmax()
    are_too_alike = len(np.unique(exact[largest])) > max(_MIN_CROWD, len(groups) / 2)
    return (exact if are_too_alike else groups), bool(are_too_alike)
