"""Concept colours, overlays and embedded images."""

import base64
import colorsys
import io

import numpy as np
from matplotlib import colormaps
from PIL import Image
from scipy import ndimage

from eclad_rapids.runs.regions import no_concept
from eclad_rapids.runs.things import TINY_BELOW

_OVERLAY_OPACITY = 0.45
_POINTED_SIDE, _RIM = 288, 10  # pixels
_TINY_REACH = 0.09  # of a side
_OUTLINE, _GLOW, _HATCH = (255, 230, 0), (255, 0, 0), (255, 0, 255)


def concept_colours(ranking: np.ndarray) -> np.ndarray:
    """Return (concept, 3) uint8 colours, with the boldest for the first in `ranking`."""
    paired = colormaps["tab20"](np.arange(20))[:, :3]
    boldest_first = 2 * np.array([3, 1, 4, 0, 2, 9, 6, 8, 5, 7])
    # Past the first twenty, hues step by the golden angle.
    further = [
        colorsys.hsv_to_rgb(i * 0.618 % 1, 0.75, 0.6 + i % 3 * 0.17) for i in range(len(ranking))
    ]
    palette = np.vstack([paired[boldest_first], paired[boldest_first + 1], *further])
    return (palette[np.argsort(ranking)] * 255).round().astype(np.uint8)


def hex_colours(ranking: np.ndarray) -> list[str]:
    """Return the `concept_colours` as CSS has them."""
    return [f"#{colour.tobytes().hex()}" for colour in concept_colours(ranking)]


def overlay(pixels: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Paint the concepts' colours over the image.

    The image is made grey first, or its own colours would be mistaken for theirs.
    """
    grey = Image.fromarray(pixels).convert("L").convert("RGB")
    if not len(colours):
        return np.asarray(grey)
    in_concept = (labels != no_concept(labels.dtype))[..., None]
    painted = np.where(in_concept, colours.take(labels, axis=0, mode="clip"), np.asarray(grey))
    return np.asarray(Image.blend(grey, Image.fromarray(painted), _OVERLAY_OPACITY))


def outlined(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw a line around a mask, but not in its pinholes, where it would hide what is there."""
    picture, mask = pixels.copy(), mask | ndimage.binary_closing(mask, np.ones((3, 3)))
    picture[ndimage.binary_dilation(mask) & ~mask] = _OUTLINE
    return picture


def pointed_at(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Enlarge a picture, and draw a bold line around a mask that shows on any ground."""
    size = (
        np.round(np.array(mask.shape[::-1]) * _POINTED_SIDE / max(mask.shape)).astype(int).tolist()
    )
    picture = np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    if not mask.any():
        return picture
    large = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
    if mask.mean() < TINY_BELOW:
        large = ndimage.maximum_filter(large, 2 * round(_POINTED_SIDE * _TINY_REACH) + 1)
    # Out by two rims and back by one, so that no line runs through narrow gaps.
    wide = ndimage.distance_transform_edt(~large) <= 2 * _RIM
    around = wide if wide.all() else ndimage.distance_transform_edt(wide) > _RIM
    depth = ndimage.distance_transform_edt(np.pad(around, 1))[1:-1, 1:-1]
    picture[around & (depth <= _RIM)] = 0
    picture[(depth > _RIM / 5) & (depth <= 4 * _RIM / 5)] = _OUTLINE
    return picture


def changed_region(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (y, x) mask of where two pictures differ most."""
    change = np.abs(first.astype(float) - second).max(axis=2)
    smooth = ndimage.gaussian_filter(change, max(change.shape) / 100)
    return smooth > smooth.max() / 4


def hatched(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw stripes over a mask. Unlike a plain colour, they cannot be mistaken for a concept."""
    y, x = np.ogrid[: mask.shape[0], : mask.shape[1]]
    stripes = (y + x) // max(1, max(mask.shape) // 150) % 3 == 0
    return np.where((mask & stripes)[..., None], np.array(_HATCH, np.uint8), pixels)


def heat_overlay(pixels: np.ndarray, amounts: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw the image in grey, in red where `amounts` is high, with a line around `mask`."""
    grey = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    opacity = 0.85 * (amounts / (amounts.max() or 1))[..., None]
    picture = (grey * (1 - opacity) + opacity * _GLOW).round().astype(np.uint8)
    return outlined(picture, mask)


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def jpeg_uri(pixels: np.ndarray | Image.Image, quality: int = 78, **settings: str) -> str:
    buffer = io.BytesIO()
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(buffer, "JPEG", quality=quality, **settings)
    return data_uri(buffer.getvalue(), "image/jpeg")


def fine_uri(pixels: np.ndarray | Image.Image) -> str:
    """Encode a picture whose small or faint details matter."""
    return jpeg_uri(pixels, 92, subsampling="4:4:4")


def outlined_figure(pixels: np.ndarray, mask: np.ndarray | None) -> dict[str, str]:
    """Return a cause's outlined picture with its caption. Without a mask, it is the whole image."""
    caption = "It concerns the whole image" if mask is None else "Where it is"
    mask = np.ones(pixels.shape[:2], bool) if mask is None else mask
    return {"src": fine_uri(pointed_at(pixels, mask)), "caption": caption}
