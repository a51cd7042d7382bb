"""Masks that are drawn from boxes and outlines, in place of files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.boxes.annotations import Annotations
from eclad_rapids.sources.boxes.formats import read_annotations
from eclad_rapids.sources.file_names import without_suffix
from eclad_rapids.sources.masks import MaskFiles


@dataclass(frozen=True)
class DrawnMasks(MaskFiles):
    """Each image's things in white, whatever their class. `files` are names in the annotations."""

    annotations: Annotations

    @cached_property
    def is_loose(self) -> bool:
        return any(x is None for each in self.annotations.images.values() for x in each.outlines)

    def content(self, index: int) -> bytes:
        return np.packbits(np.asarray(self._picture(index))).tobytes()

    def _picture(self, index: int) -> Image.Image:
        height, width = self.image_sizes[index].tolist()
        picture, sides = Image.new("L", (width, height)), np.array([width, height])
        if (name := self.files[index]) is None:
            return picture
        self.annotations.require_size(name, (height, width))
        own, draw = self.annotations.images[name], ImageDraw.Draw(picture)
        for box, outline in zip(own.boxes, own.outlines, strict=True):
            if isinstance(outline, dict):
                picture.paste(255, mask=_decoded(outline).resize(picture.size))
            elif outline is None:
                first, last = (box[:4].reshape(2, 2) * sides).round()
                draw.rectangle([*first, *np.maximum(first, last - 1)], 255)
            else:
                for points in filter(lambda points: len(points) > 1, outline):
                    draw.polygon((points * sides - 0.5).round().ravel().tolist(), 255)
        return picture


def _decoded(runs: dict[str, object]) -> Image.Image:
    from pycocotools import mask

    packed = mask.frPyObjects(runs, *runs["size"]) if isinstance(runs["counts"], list) else runs  # type: ignore[misc]
    return Image.fromarray(mask.decode(packed) > 0)


def drawn_masks(
    path: Path, names: Sequence[str], sizes: np.ndarray, windows: np.ndarray
) -> DrawnMasks:
    """Give each of a run's images the annotations whose path ends most like its own.

    An ending that two of the images share says nothing, unless it is one's whole name.
    """
    annotations, by_ending = read_annotations(path), defaultdict(list)
    for listed in annotations.images:
        for ending in _endings(listed):
            by_ending[ending].append(listed)
    uses = Counter(ending for name in set(names) for ending in _endings(name))
    files: list[str | None] = []
    for name in names:
        whole, *shorter = _endings(name)
        endings = [whole, *(each for each in shorter if uses[each] == 1)]
        found = next((by_ending[each] for each in endings if each in by_ending), [])
        # Of `a.jpg` and `b/a.jpg`, the first has the nearer path to the name `a.jpg`.
        depths = [len(_endings(each)) for each in found]
        found = [each for each, depth in zip(found, depths, strict=True) if depth == min(depths)]
        found = [each for each in found if each.endswith(name)] or found
        if len(found) > 1:
            raise InputError(f"In {path}, {name} could be {some_of(found)}. Rename one of them.")
        files.append(found[0] if found else None)
    return DrawnMasks(annotations.path, files, sizes, windows, annotations)


def _endings(name: str) -> list[tuple[str, ...]]:
    parts = PurePosixPath(without_suffix(name)).parts
    return [parts[start:] for start in range(len(parts))]
