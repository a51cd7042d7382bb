"""Lazy dask views of a store's arrays, and the matrices that upsample its layers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dask.array as da
import numpy as np

from eclad_rapids.lads.upsampling import Matrices, densify
from eclad_rapids.store.group import Store


def layer_array_name(group: str, layer: str) -> str:
    """Return the name of a layer's array in a group of the store."""
    return f"{group}/{quote(layer, safe='@')}"


def write_matrices(store: Store, matrices: Sequence[Matrices]) -> None:
    """Store each layer's two upsampling matrices."""
    for position, (y, x) in enumerate(matrices):
        store.put(f"upsampling/y_{position}", y, "y", f"y_{position}")
        store.put(f"upsampling/x_{position}", x, "x", f"x_{position}")


def _read_block(
    path: Path,
    identity: str,
    name: str,
    before: tuple[int, ...],
    after: tuple[int, ...],
    block_info: Any,
) -> np.ndarray:
    """Read one dask block of `lazy`, from a store that must still hold the same run."""
    rows = slice(*block_info[None]["array-location"][0])
    store = Store(path)
    store.require_same_run(identity)
    return store.read(name, *before, rows, *after)


def lazy(store: Store, name: str, *after: int, before: tuple[int, ...] = ()) -> da.Array:
    """Return a dask array whose first axis is the images, read block by block.

    `before` and `after` are fixed indices for the axes before and just after the images' axis.
    """
    store.require_same_run()
    array = store.array(name)
    axis = len(before)
    rest = array.shape[axis + 1 + len(after) :]
    chunks = da.core.normalize_chunks((array.chunks[axis], *rest), (array.shape[axis], *rest))
    meta = np.empty((0,) * len(chunks), array.dtype)
    return da.map_blocks(
        _read_block, store.path, store.identity, name, before, after, chunks=chunks, meta=meta
    )


def upsampled(store: Store, group: str, layers: Sequence[str], *others: int) -> da.Array:
    """Return the layers at full size, joined as (image, y, x, channel), one image to a chunk."""
    parts = []
    for position, layer in enumerate(layers):
        matrices = Matrices(*(store.read(f"upsampling/{axis}_{position}") for axis in "yx"))
        native = lazy(store, layer_array_name(group, layer), *others).rechunk({0: 1})
        chunks = (native.chunks[0], (len(matrices.y),), (len(matrices.x),), native.chunks[3])
        parts.append(native.map_blocks(densify, matrices, chunks=chunks, meta=native._meta))
    return da.concatenate(parts, axis=3)
