"""Masks that are drawn from boxes and outlines, in place of files."""

from collections import defaultdict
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
    """Give each image the annotations whose path ends most like its own, whatever the suffix."""
    annotations, by_ending = read_annotations(path), defaultdict(list)
    for listed in annotations.images:
        for ending in _endings(listed):
            by_ending[ending].append(listed)
    files: list[str | None] = []
    for name in names:
        found = next((by_ending[x] for x in _endings(name) if x in by_ending), [])
        if len(found) > 1 and name not in found:
            raise InputError(f"In {path}, {name} could be {some_of(found)}. Rename one of them.")
        files.append(name if name in found else found[0] if found else None)
    return DrawnMasks(annotations.path, files, sizes, windows, annotations)


def _endings(name: str) -> list[tuple[str, ...]]:
    parts = PurePosixPath(without_suffix(name)).parts
    return [parts[start:] for start in range(len(parts))]
