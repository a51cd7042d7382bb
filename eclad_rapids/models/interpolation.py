"""Upsampling matrices, read off PyTorch's own interpolation."""

import numpy as np
import torch

from eclad_rapids.lads.upsampling import Matrices

MODES = ("nearest", "bilinear", "bicubic")


def upsampling_matrices(
    native: tuple[int, int], size: tuple[int, int], mode: str, align_corners: bool
) -> Matrices:
    def along_axis(cells: int, pixels: int) -> np.ndarray:
        identity = torch.eye(cells, dtype=torch.float64)[None, None]
        corners = None if mode == "nearest" else align_corners
        stretched = torch.nn.functional.interpolate(
            identity, (pixels, cells), mode=mode, align_corners=corners
        )
        return stretched[0, 0].numpy()

    return Matrices(along_axis(native[0], size[0]), along_axis(native[1], size[1]))
