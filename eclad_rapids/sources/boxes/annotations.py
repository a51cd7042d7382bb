"""The boxes and outlines that a dataset gives its images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eclad_rapids.errors import EcladError, InputError, first_line
from eclad_rapids.sources.windows import Size, Window

_SLACK = 0.05  # of a side, by which a box may reach past the image, or its proportions may differ
_MOSTLY = 0.5  # the share of a box that a window must show for it to count there


class Annotated(NamedTuple):
    """Holds one image's ground truth. Places are shares of its width and height."""

    boxes: np.ndarray  # (box, 6): x0, y0, x1, y1, its class's number, and 1 if it is not scored
    outlines: Sequence[Any] = ()  # for each box: None, (point, 2) polygons, or COCO's run lengths
    size: Size | None = None  # that the annotations say the image has
    splits: tuple[str, ...] = ()  # that list it, with any for training first


@dataclass(frozen=True)
class Annotations:
    """Holds a dataset's ground truth, by the images' names."""

    path: Path
    class_names: Mapping[int, str]  # by their numbers
    images: Mapping[str, Annotated]
    locate: Callable[[Sequence[str]], list[Path]] | None = field(compare=False)
    """Finds the files that some names stand for. None if the names start at a known folder."""
    are_outputs: bool = False  # whether models usually have the classes' numbers as outputs

    def require_size(self, name: str, size: Size) -> None:
        """Refuse an image with other proportions than its boxes were drawn for."""
        stated = self.images[name].size
        if stated and abs(np.log(stated[0] * size[1] / (stated[1] * size[0]))) > _SLACK:
            raise InputError(
                f"{name} is {size[1]} × {size[0]} when upright, but {self.path} says "
                f"{stated[1]} × {stated[0]}, so its boxes would lie elsewhere. Correct one of them."
            )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever is amiss in a file of annotations into a message that names it."""
    try:
        yield
    except EcladError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        OverflowError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot read {path} as {kind}: {cause}. Correct that.") from error


def checked_boxes(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Return rows as `Annotated.boxes`, and raise ValueError if one is no box in the image."""
    boxes = np.array(rows, np.float32).reshape(-1, 6)
    corners = boxes[:, :4]
    if not ((abs(corners - 0.5) <= 0.5 + _SLACK).all() and (boxes[:, :2] <= boxes[:, 2:4]).all()):
        raise ValueError("a box lies outside its image, or has a negative side")
    corners[:] = corners.clip(0, 1)
    return boxes


def boxes_in_window(boxes: np.ndarray, window: Window, size: Size) -> np.ndarray:
    """Return the boxes that a window shows, in shares of it. One mostly outside is not scored."""
    start = np.tile([window.left, window.top], 2)
    sides = np.tile([window.right - window.left, window.bottom - window.top], 2)
    whole = (boxes[:, :4] * np.tile(size[::-1], 2) - start) / sides
    cut = whole.clip(0, 1)
    before, after = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (whole, cut))
    is_unscored = (boxes[:, 5] > 0) | (after < _MOSTLY * before)
    return np.column_stack([cut, boxes[:, 4], is_unscored])[after > 0]
