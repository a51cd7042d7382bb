"""Finding and reading ground-truth masks, in the layouts that people keep them in."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.boxes.formats import annotations_at
from eclad_rapids.sources.decoding import decode, reading
from eclad_rapids.sources.file_names import files_below, is_image_name, without_suffix
from eclad_rapids.sources.mask_legend import MaskLegend
from eclad_rapids.sources.mask_pixels import MaskCensus, brightness_of, shades_of
from eclad_rapids.sources.shipped_masks import is_named_as_mask, pairing_key
from eclad_rapids.sources.windows import Window, coverage_in_window, labels_in_window

_MVTEC_FOLDER, _MVTEC_SUFFIX, _MVTEC_GOOD = "ground_truth", "_mask", "good"


def mask_folder(given: Path | None, data_root: Path | None) -> Path:
    """Return the folder that holds the masks, or the annotations that `--masks` names.

    That is `components` or `ground_truth` inside `--masks`, or else `--masks` itself. Without
    `--masks`, it is a folder of such a name beside the data, or else the data's own.
    """
    if given is not None:
        if (annotations := annotations_at(given)) is not None:
            return annotations.resolve()
        if not given.is_dir():
            raise InputError(f"{given} is not a folder. Check the path given to --masks.")
        inner = (given / name for name in ("components", _MVTEC_FOLDER))
        return next((folder for folder in inner if folder.is_dir()), given).resolve()
    if data_root is None or not data_root.is_dir():
        raise InputError("The run's images are in no folder to look beside. Give --masks.")
    siblings = (data_root.parent / name for name in ("components", _MVTEC_FOLDER))
    return next((folder for folder in siblings if folder.is_dir()), data_root)


def match_masks(
    folder: Path,
    names: Sequence[str],
    classes: Sequence[str],
    images_here: Collection[str],
    unmasked: Collection[str],
    *,
    some_suffice: bool = False,
) -> list[str | None]:
    """Return the name of each image's mask.

    That is the file with the image's path and stem, perhaps with `_mask` after the stem. Failing
    that, it is the file whose path differs only in words such as "masks" and "images".
    None stands for an empty mask, in the `unmasked` classes and in MVTec's "good".
    `images_here` are files in `folder` that are images, and so not masks.
    With `some_suffice`, any image may lack a mask as long as one has one.
    """
    by_stem, by_key = defaultdict(list), defaultdict(list)
    for file in sorted(files_below(folder)):
        if is_image_name(file) and file not in images_here:
            by_stem[without_suffix(file)].append(file)
            if is_named_as_mask(file):
                by_key[pairing_key(file)].append(file)
    is_mvtec = any(stem.endswith(_MVTEC_SUFFIX) for stem in by_stem)
    is_mvtec = is_mvtec and not any(stem.startswith(f"{_MVTEC_GOOD}/") for stem in by_stem)
    matched: list[str | None] = []
    missing = []
    for name, class_name in zip(names, classes, strict=True):
        stem = without_suffix(name)
        found = by_stem.get(stem, []) + by_stem.get(stem + _MVTEC_SUFFIX, [])
        found = found or by_key.get(pairing_key(name), [])
        if len(found) > 1:
            raise InputError(f"{name} has several masks in {folder}: {some_of(found)}. Keep one.")
        if not (found or class_name in unmasked or (is_mvtec and class_name == _MVTEC_GOOD)):
            missing.append(name)
        matched.append(found[0] if found else None)
    if missing and not (some_suffice and any(matched)):
        raise InputError(
            f"There is no mask for {some_of(missing, 3)}. Expected "
            f"{folder / without_suffix(missing[0])}.png or {_MVTEC_SUFFIX}.png. Add it, give the "
            "right --masks, or name the classes that have no masks with --unmasked."
        )
    return matched


@dataclass(frozen=True)
class MaskFiles:
    """The mask file of each image, and the window of it that the model sees."""

    folder: Path
    files: Sequence[str | None]
    image_sizes: np.ndarray  # (image, 2)
    windows: np.ndarray  # (image, 4)

    @property
    def is_loose(self) -> bool:
        """Whether some things are marked by a box, which holds more than the thing."""
        return False

    def is_given(self) -> np.ndarray:
        """Say for each image whether it has a mask."""
        return np.array([file is not None for file in self.files], bool)

    def content(self, index: int) -> bytes:
        with reading(path := self.folder / str(self.files[index])):
            return path.read_bytes()

    def _picture(self, index: int) -> Image.Image:
        file, (height, width) = self.files[index], self.image_sizes[index].tolist()
        if file is None:
            return Image.new("L", (width, height))
        with reading(path := self.folder / file):
            picture = decode(path.read_bytes())
        if picture.size != (width, height):
            raise InputError(
                f"The mask {path} is {picture.width} × {picture.height}, but its image is "
                f"{width} × {height}. Save the mask at the size of the upright image."
            )
        return picture

    def census(self, index: int) -> MaskCensus:
        if self.files[index] is None:
            return MaskCensus()
        picture = self._picture(index)
        with reading(self.folder / str(self.files[index])):
            return MaskCensus.of(picture)

    def read(self, index: int, size: tuple[int, int], legend: MaskLegend) -> np.ndarray:
        """Return each pixel's primitive number at `size`, which is 0 or 1 in a binary mask."""
        if self.files[index] is None:
            return np.full(size, legend.background or 0)
        picture, window = self._picture(index), Window(*self.windows[index])
        with reading(self.folder / str(self.files[index])):
            is_position = legend.is_by_position and picture.mode == "P"
            values = np.asarray(picture) if is_position else shades_of(picture)
        if (white := legend.white) is None:
            return labels_in_window(values, window, size, legend.background or 0)
        values = brightness_of(values)
        inside = values > white // 2
        if values.any() and not inside.any():
            raise InputError(
                f"The mask {self.folder / str(self.files[index])} reaches {values.max()} only, "
                f"where others reach {white}. Mark every region in white, or use --mask-type "
                "labels."
            )
        is_inverse = legend.background == 1
        coverage = coverage_in_window(inside != is_inverse, window, size)
        # Half of the peak, not of full coverage, so that a thin crack survives shrinking.
        is_marked = (coverage >= coverage.max() / 2) & (coverage > 0)
        return (is_marked != is_inverse).astype(np.uint8)
