"""Moving masks between an image and the model's input, which shows a window of it."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

Size = tuple[int, int]  # height, width


class Window(NamedTuple):
    """The part of an image that the model sees, in the upright image's pixels.

    Padding takes it past the image's edges.
    """

    top: float
    left: float
    bottom: float
    right: float

    @classmethod
    def whole(cls, size: Size) -> "Window":
        return cls(0, 0, *size)

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.top)

    @property
    def spans(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (self.top, self.bottom), (self.left, self.right)


UNKNOWN_WINDOW = Window(math.nan, math.nan, math.nan, math.nan)
WHY_UNKNOWN = (
    "The transform does more than resize, crop and pad, or it changes intensities unevenly, so "
    "masks cannot be mapped between the image and the model's input."
)


def labels_in_window(
    labels: np.ndarray, window: Window, size: Size, padding: int = 0
) -> np.ndarray:
    """Resample the window of an image's labels to `size`, over the last two axes.

    Each new pixel gets the label under its centre, or `padding` if that lies beside the image.
    """
    y, x = (
        np.floor(start + (np.arange(new) + 0.5) * (stop - start) / new).astype(int)
        for (start, stop), new in zip(window.spans, size, strict=True)
    )
    rows, columns = y.clip(0, labels.shape[-2] - 1), x.clip(0, labels.shape[-1] - 1)
    found = labels[..., rows[:, None], columns]
    found[..., y != rows, :] = found[..., x != columns] = padding
    return found


def shrunk_to(size: Size, max_side: int) -> Size:
    """Return a size with the same proportions and no side over `max_side`. It never grows."""
    shrink = max(1, max(size) / max_side)
    return max(1, round(size[0] / shrink)), max(1, round(size[1] / shrink))


def resize_labels(labels: np.ndarray, size: Size) -> np.ndarray:
    if labels.shape[-2:] == tuple(size):
        return labels
    return labels_in_window(labels, Window.whole(labels.shape[-2:]), size)


def labels_in_image(labels: np.ndarray, window: Window, size: Size, unseen: int) -> np.ndarray:
    """Map a window's labels back onto an image of `size`. Pixels outside it get `unseen`."""
    y, x = (
        np.floor((np.arange(new) + 0.5 - start) * old / (stop - start)).astype(int).clip(-1, old)
        for (start, stop), old, new in zip(window.spans, labels.shape[-2:], size, strict=True)
    )
    border = [(0, 0)] * (labels.ndim - 2) + [(1, 1)] * 2
    return np.pad(labels, border, constant_values=unseen)[..., y[:, None] + 1, x + 1]


def coverage_in_window(mask: np.ndarray, window: Window, size: Size) -> np.ndarray:
    """Resample the window of a boolean mask to `size`, as the share of each pixel it covers."""
    top, left = math.floor(window.top), math.floor(window.left)
    around = (left, top, math.ceil(window.right), math.ceil(window.bottom))
    box = (window.left - left, window.top - top, window.right - left, window.bottom - top)
    picture = Image.fromarray(mask.astype(np.float32)).crop(around)
    return np.asarray(picture.resize(size[::-1], Image.Resampling.BOX, box))
