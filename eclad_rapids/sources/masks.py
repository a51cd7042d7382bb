"""Finding and reading ground-truth masks, in the layouts that people keep them in."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.decoding import decode, reading
from eclad_rapids.sources.file_names import files_below, is_image_name, without_suffix
from eclad_rapids.sources.shipped_masks import is_named_as_mask, pairing_key
from eclad_rapids.sources.windows import Window, coverage_in_window, labels_in_window

_MVTEC_FOLDER, _MVTEC_SUFFIX, _MVTEC_GOOD = "ground_truth", "_mask", "good"
_WHITE = 255


def mask_folder(given: Path | None, data_root: Path | None) -> Path:
    """Return the folder that holds the masks.

    That is `components` or `ground_truth` inside `--masks`, or else `--masks` itself. Without
    `--masks`, it is a folder of such a name beside the data, or else the data's own.
    """
    if given is not None:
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

    def is_given(self) -> np.ndarray:
        """Say for each image whether it has a mask."""
        return np.array([file is not None for file in self.files], bool)

    def content(self, index: int) -> bytes:
        with reading(path := self.folder / str(self.files[index])):
            return path.read_bytes()

    def _values(self, index: int) -> np.ndarray:
        """Return a mask's numbers as saved: grey levels, or a palette's positions."""
        file, size = self.files[index], tuple(self.image_sizes[index].tolist())
        if file is None:
            return np.zeros(size, np.uint8)
        path = self.folder / file
        with reading(path):
            picture = decode(path.read_bytes())
            values = _single_channel(picture)
        if values.shape != size:
            raise InputError(
                f"The mask {path} is {picture.width} × {picture.height}, but its image is "
                f"{size[1]} × {size[0]}. Save the mask at the size of the upright image."
            )
        return values

    def levels(self, index: int) -> set[int]:
        """Return the distinct values in a mask."""
        return set(np.flatnonzero(np.bincount(self._values(index).ravel())).tolist())

    def read(self, index: int, size: tuple[int, int], white: int | None) -> np.ndarray:
        """Return each pixel's primitive number, at `size`. Given `white`, the mask is binary."""
        values = self._values(index)
        window = Window(*self.windows[index])
        if white is None:
            return labels_in_window(values, window, size)
        inside = values > white // 2
        if values.any() and not inside.any():
            raise InputError(
                f"The mask {self.folder / str(self.files[index])} reaches {values.max()} only, "
                f"where others reach {white}. Mark every region in white, or use --mask-type "
                "labels."
            )
        coverage = coverage_in_window(inside, window, size)
        if not coverage.any():
            return np.zeros(size, np.uint8)
        # Half of the peak, not of full coverage, so that a thin crack survives shrinking.
        return (coverage >= coverage.max() / 2).astype(np.uint8)


def _single_channel(picture: Image.Image) -> np.ndarray:
    """Return a mask as (y, x): positions in its palette if that has colours, else grey levels."""
    if picture.mode == "P":
        colours = np.asarray(picture.convert("RGB"))
        if (colours != colours[..., :1]).any():
            return np.asarray(picture)
    if picture.mode == "F" or picture.mode.startswith("I"):
        values = np.asarray(picture)
        if not np.array_equal(values, values.astype(np.uint16)):
            raise ValueError("a mask must hold whole numbers from 0 to 65,535")
        return values.astype(np.uint16)
    if picture.mode in ("L", "1"):
        return np.asarray(picture.convert("L"))
    colours = np.asarray(picture.convert("RGBA"))
    if (colours[..., 1:3] != colours[..., :1]).any() or (colours[..., 3] != _WHITE).any():
        raise ValueError("it has colours or transparency, and a mask must be grey or use a palette")
    return colours[..., 0]
