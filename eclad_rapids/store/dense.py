"""Lazy dask views of a store's arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dask.array as da
import numpy as np

from eclad_rapids.lads.upsampling import Matrices, densify
from eclad_rapids.store.group import Index, Store


def layer_array(group: str, layer: str) -> str:
    return f"{group}/{quote(layer, safe='@')}"


def write_matrices(store: Store, matrices: Sequence[Matrices]) -> None:
    for position, (y, x) in enumerate(matrices):
        store.put(f"upsampling/y_{position}", y, "y", f"y_{position}")
        store.put(f"upsampling/x_{position}", x, "x", f"x_{position}")


def _read_block(path: Path, name: str, others: tuple[Index, ...], block_info: Any) -> np.ndarray:
    rows = slice(*block_info[None]["array-location"][0])
    return Store(path).read(name, rows, *others)


def lazy(store: Store, name: str, *others: int) -> Any:
    """An array over images, read block by block. `others` fixes the axes after the first."""
    array = store.array(name)
    rest = array.shape[1 + len(others) :]
    chunks = da.core.normalize_chunks((array.chunks[0], *rest), (array.shape[0], *rest))
    meta = np.empty((0,) * len(chunks), array.dtype)
    return da.map_blocks(_read_block, store.path, name, others, chunks=chunks, meta=meta)


def upsampled(store: Store, group: str, layers: Sequence[str], *others: int) -> Any:
    """The layers at full size and side by side, (image, y, x, channel), one image to a chunk."""
    parts = []
    for position, layer in enumerate(layers):
        matrices = Matrices(*(store.read(f"upsampling/{axis}_{position}") for axis in "yx"))
        native = lazy(store, layer_array(group, layer), *others).rechunk({0: 1})
        chunks = (native.chunks[0], (len(matrices.y),), (len(matrices.x),), native.chunks[3])
        parts.append(native.map_blocks(densify, matrices, chunks=chunks, meta=native._meta))
    return da.concatenate(parts, axis=3)
