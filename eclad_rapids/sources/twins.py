"""Finding *twins*: images that are copies of each other, exactly or nearly.

A near copy may be resized, compressed again, exposed differently, mirrored or turned by quarters.
It is found by its *signature*, the detail of a small grey thumbnail. Cropped copies are not found.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.constants import blurred, constant
from eclad_rapids.backend.device import Device
from eclad_rapids.sources.padding import extents_of, stretched
from eclad_rapids.sources.preprocessing import Preprocessing

_ORDERS = 16  # how many times the images are sorted, each time by another hash
_SIDE, _BLUR = 32, 2  # of a thumbnail, and of what is taken from it to leave the detail
_UNIT = 16  # the root mean square of a signature, which then fits into bytes
_MIN_CORRELATION = 0.95
# In any one cell. One background with two different things on it is not a copy.
_MAX_DIFFERENCE = 1.5 * _UNIT
_HASH_BITS, _NEIGHBOURS, _BAND, _MEAN_OF = 48, 8, 32, 4096
_MIN_CROWD = 20
_PIXELS_AT_ONCE = 2**23


def _shrinking_matrix(length: int) -> torch.Tensor:
    identity = torch.eye(length)[None, None]
    return functional.interpolate(identity, (_SIDE, length), mode="bilinear", antialias=True)[0, 0]


def looks_of(pixels: torch.Tensor, used: Preprocessing | None = None) -> dict[str, torch.Tensor]:
    """Return each (y, x, channel) image's int8 `signature`, and its mean `brightness`.

    Any padding that the preprocessing `used` has added is left out.
    """
    down, across = (constant(_shrinking_matrix, pixels.device, n) for n in pixels.shape[1:3])
    narrow, brightness = [], []
    for part in pixels.split(max(1, _PIXELS_AT_ONCE // pixels[0].numel())):
        whole = stretched(part, extents_of(part, used)) if used and used.fill else part
        rows = whole.flatten(2).float()
        narrow.append((down @ rows).unflatten(2, pixels.shape[2:]).mean(dim=3))
        brightness.append(rows.mean(dim=(1, 2)))
    small = torch.cat(narrow) @ across.T
    small = small - small.mean(dim=(1, 2), keepdim=True)  # TF32 would round a high level's detail.
    detail = (small - blurred(small, _BLUR)).flatten(1)
    scale = _UNIT / detail.std(dim=1, keepdim=True, correction=0).clamp(min=0.05)
    signature = (detail * scale).round().clamp(-127, 127).to(torch.int8)
    return {"signature": signature, "brightness": torch.cat(brightness)}


def _orientations() -> torch.Tensor:
    """Return the order of a signature's cells in each of the eight ways to mirror and turn it."""
    cells = torch.arange(_SIDE**2).view(_SIDE, _SIDE)
    return torch.stack([side.rot90(k).flatten() for side in (cells, cells.T) for k in range(4)])


def _hash_planes(order: int) -> torch.Tensor:
    """Return random planes that are symmetric, so that every orientation gets the same hash."""
    rng = random_generator(0, Stream.TWIN_HASHES, order)
    planes = torch.from_numpy(rng.standard_normal((_SIDE**2, _HASH_BITS), np.float32))
    return planes[_orientations()].sum(dim=0)


def near_copies(found: torch.Tensor, order: int, at_once: int) -> torch.Tensor:
    """Return (link, 2) positions of near copies, from one order of the signatures.

    Sorting by a random hash brings similar signatures together, so each is compared with a few
    neighbours only. The time is then nearly linear, however many images are alike.
    """
    planes = constant(_hash_planes, found.device, order)
    # What all images share would otherwise give them all the same first bits.
    offset = found[:: max(1, len(found) // _MEAN_OF)].float().mean(dim=0) @ planes
    values = 2 ** torch.arange(_HASH_BITS - 1, -1, -1, device=found.device)
    hashes = [
        ((part.float() @ planes > offset) * values).sum(dim=1) for part in found.split(at_once)
    ]
    ranked, links = torch.cat(hashes).argsort(stable=True), []
    for start in range(0, len(found), at_once):
        part = ranked[start : start + at_once + _NEIGHBOURS]
        links.append(part[_alike_neighbours(found[part].float())])
    return torch.cat(links)


def _alike_neighbours(rows: torch.Tensor) -> torch.Tensor:
    """Return (link, 2) rows that are near copies of one of the next few."""
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % _BAND + _NEIGHBOURS))
    lengths = torch.linalg.vector_norm(padded, dim=1)
    orders, steps = constant(_orientations, rows.device), range(1, _NEIGHBOURS + 1)
    windows, products = padded.unfold(0, _BAND + _NEIGHBOURS, _BAND), []
    for order in orders:
        # Bands of the matrix of all products, which hold each row's with its next few.
        bands = padded[:-_NEIGHBOURS].index_select(1, order).unflatten(0, (-1, _BAND)) @ windows
        products.append(torch.stack([bands.diagonal(k, 1, 2).flatten() for k in steps], dim=1))
    best, turns = torch.stack(products).max(dim=0)
    bounds = lengths[:-_NEIGHBOURS, None] * lengths[1:].unfold(0, _NEIGHBOURS, 1)
    first, step = (best > _MIN_CORRELATION * bounds).nonzero().T
    links = torch.stack([first, first + step + 1, turns[first, step]], dim=1)
    differences = [
        (rows[x[:, 0]].gather(1, orders[x[:, 2]]) - rows[x[:, 1]]).abs().amax(dim=1)
        for x in links.split(len(rows))
    ]
    return links[torch.cat(differences) <= _MAX_DIFFERENCE][:, :2]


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


def twin_groups(
    digests: np.ndarray, signatures: torch.Tensor, device: Device
) -> tuple[np.ndarray, bool]:
    """Give twins the same number, from the files' digests and their signatures on a device.

    If most images look like one another, as from a fixed camera, only exact copies count. The
    second value says whether that was so.
    """
    exact = merged_groups(digests)
    at_once, groups = max(1, device.slice_bytes // (4 * _SIDE**2)), exact
    for order in range(_ORDERS):
        with device.computing():
            links = near_copies(signatures, order, at_once)
        groups = groups_from(len(exact), [_links_within(groups), device.download({0: links})[0]])
    largest = groups == np.bincount(groups).argmax()
    are_too_alike = len(np.unique(exact[largest])) > max(_MIN_CROWD, len(groups) / 2)
    return (exact if are_too_alike else groups), bool(are_too_alike)
