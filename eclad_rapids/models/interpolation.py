"""Upsampling matrices, read off PyTorch's own interpolation."""

from collections.abc import Sequence

import numpy as np
import torch

from eclad_rapids.lads.upsampling import Matrices


def upsampling_matrices(
    native: tuple[int, int], size: tuple[int, int], mode: str, align_corners: bool
) -> Matrices:
    """Return the row and column matrices that resize a `native` grid to `size` as PyTorch does."""

    def along_axis(cells: int, pixels: int) -> np.ndarray:
        identity = torch.eye(cells, dtype=torch.float64)[None, None]
        corners = None if mode == "nearest" else align_corners
        stretched = torch.nn.functional.interpolate(
            identity, (pixels, cells), mode=mode, align_corners=corners
        )
        return stretched[0, 0].numpy()

    return Matrices(along_axis(native[0], size[0]), along_axis(native[1], size[1]))


def centred_matrices(
    native: tuple[int, int], size: tuple[int, int], mode: str, centres: Sequence[float]
) -> Matrices:
    """Return the upsampling matrices for cells that lie at `centres`.

    Pixels beyond the outermost cells take those cells' values.
    """

    def along_axis(cells: int, pixels: int, first: float, step: float) -> np.ndarray:
        identity = torch.eye(cells, dtype=torch.float64)[None, :, None]
        places = (torch.arange(pixels, dtype=torch.float64) + 0.5 - first) / step
        x = (2 * places.clip(0, cells - 1) + 1) / cells - 1
        grid = torch.stack([x, torch.zeros_like(x)], dim=1)[None, None]
        read = torch.nn.functional.grid_sample(identity, grid, mode, "border", align_corners=False)
        # Without rounding, noise would make a pixel seem to read more cells than it does.
        return read[0, :, 0].T.numpy().round(12)

    first_y, first_x, step_y, step_x = centres
    return Matrices(
        along_axis(native[0], size[0], first_y, step_y),
        along_axis(native[1], size[1], first_x, step_x),
    )
