"""Finding images in folders."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.sources import ImageFiles

_READABLE = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "bmp", "gif", "webp"),
    *("pgm", "ppm", "pbm", "pnm", "jp2", "avif"),
}
# Listed so that they are refused by name when read, not passed over like a text file.
_UNREADABLE = {"dcm", "dicom", "heic", "heif", "nii", "svs", "exr", "dng", "cr2", "nef", "jxl"}
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def is_image_name(name: str) -> bool:
    suffix = name.rpartition(".")[2].lower()
    return suffix in _READABLE or suffix in _UNREADABLE


def files_below(folder: Path) -> Iterator[str]:
    """The relative paths of all files that are not an operating system's clutter."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for parent, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        subfolders[:] = [name for name in subfolders if not _is_clutter(name)]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in files if not _is_clutter(name))


def list_images(folder: Path, pattern: str | None = None) -> list[str]:
    """The sorted relative paths of the images below a folder."""
    files = sorted(files_below(folder))
    if pattern is not None:
        files = [n for n in files if fnmatchcase(n.rpartition("/")[2].lower(), pattern.lower())]
    names = [name for name in files if is_image_name(name)]
    if len(names) < len(files):
        others = [name for name in files if not is_image_name(name)]
        log.info("Not images, and so left out of %s: %s", folder, some_of(others, 3))
    _refuse_twins(folder, names)
    return names


def _refuse_twins(folder: Path, names: Sequence[str]) -> None:
    stems = Counter(name.rpartition(".")[0] for name in names)
    twins = [name for name in names if stems[name.rpartition(".")[0]] > 1]
    if twins:
        raise InputError(
            f"{folder} holds files that differ only in their suffix ({some_of(twins, 2)}), as "
            "images and their masks do. Say which are the images, for example "
            f"--pattern '*{Path(twins[0]).suffix}'."
        )


def _class_names(root: Path, kind: str) -> list[str]:
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(
            f"{root} {problem}. Give a folder with one subfolder of images per {kind}"
            + (", or a manifest saved as CSV." if kind == "class" else ".")
        )
    entries = sorted(entry for entry in root.iterdir() if not _is_clutter(entry.name))
    names = [entry.name for entry in entries if entry.is_dir()]
    loose = [entry.name for entry in entries if entry.is_file() and is_image_name(entry.name)]
    if not names:
        raise InputError(
            f"{root} holds {'images but ' if loose else ''}no {kind} folders. "
            f"Give a folder with one subfolder of images per {kind}."
        )
    splits = [name for name in names if name.lower() in _SPLITS]
    nested = [name for name in splits if any(map(Path.is_dir, (root / name).iterdir()))]
    if nested or len(splits) > 1:
        likely = min(nested or splits, key=lambda name: not name.lower().startswith("train"))
        raise InputError(
            f"{root} holds {some_of(names)}, which look like parts of a dataset and not like "
            f"classes. You probably mean {root / likely}."
        )
    if loose:
        log.warning("In no class folder, and so left out: %s", some_of(loose))
    return names


def find_class_folders(root: Path, pattern: str | None = None, kind: str = "class") -> ImageFiles:
    """One class per subfolder, with its images at any depth."""
    class_names = _class_names(root, kind)
    names: list[str] = []
    classes: list[str] = []
    for class_name in class_names:
        found = list_images(root / class_name, pattern)
        if not found:
            matching = f" that match --pattern {pattern!r}" if pattern else ""
            raise InputError(
                f"The {kind} folder {root / class_name} holds no images{matching}. "
                "Add some, or move the folder away."
            )
        names += [f"{class_name}/{name}" for name in found]
        classes += [class_name] * len(found)
    return image_files(root, names, classes)


def find_images(root: Path, pattern: str | None = None) -> ImageFiles:
    """Any folder of images. Each one's class is its top subfolder, if it is in one."""
    if not root.is_dir() or not (names := list_images(root, pattern)):
        problem = "holds no images" if root.is_dir() else "is not a folder"
        raise InputError(f"{root} {problem}. Give a folder of images.")
    classes = [name.partition("/")[0] if "/" in name else "" for name in names]
    return image_files(root, names, classes)


def image_files(
    root: Path, names: Sequence[str], classes: Sequence[str], *, numbered: bool = False
) -> ImageFiles:
    """Put the images in a run's order: by class, then by name."""
    if garbled := [name for name in names if name.encode(errors="replace").decode() != name]:
        raise InputError(f"These names are not UTF-8: {some_of(map(ascii, garbled))}. Rename them.")
    order = sorted(set(classes), key=int if numbered else str)
    positions = {name: position for position, name in enumerate(order)}
    numbers, names = zip(*sorted(zip(map(positions.get, classes), names, strict=True)), strict=True)
    unprepared = (list(names), tuple(order), np.array(numbers), Preprocessing())
    return ImageFiles(*unprepared, root.resolve(), numbered=numbered)
