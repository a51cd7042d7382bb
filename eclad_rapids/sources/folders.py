"""Finding images in folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.boxes.formats import annotations_at
from eclad_rapids.sources.decoding import has_dicom_header, has_image_header
from eclad_rapids.sources.file_names import (
    files_below,
    is_clutter,
    is_image_name,
    matches,
    report_pattern,
)
from eclad_rapids.sources.files import ImageFiles, image_files
from eclad_rapids.sources.shipped_masks import masks_among, possible_masks
from eclad_rapids.sources.splits import refuse_splits, split_in_name, splits_warning, top_folder


class UnlabelledError(InputError):
    """Some or all of the images have no label, which only some commands and tasks can accept."""


def list_images(folder: Path, pattern: str | None = None) -> list[str]:
    """Return the sorted relative paths of the images below a folder, without any masks."""
    return _without_masks(folder, _images_among(folder, sorted(files_below(folder)), pattern))


def _images_among(folder: Path, files: Sequence[str], pattern: str | None) -> list[str]:
    """Keep the files that are images and match `pattern`, and log what is left out."""
    names = [name for name in files if is_image_name(name) or _is_unnamed_image(folder / name)]
    if len(names) < len(files):
        others = sorted(set(files) - set(names))
        log.info("Not images, and so left out of %s: %s", folder, some_of(others, 3))
        if listing := next((x for x in others if x.endswith("coco.json")), None):
            log.warning("To use the boxes in %s, give that file as the data.", folder / listing)
    chosen = [name for name in names if matches(name, pattern)]
    report_pattern(pattern, len(chosen), len(names))
    return chosen


def _is_unnamed_image(path: Path) -> bool:
    """Say whether a file without a suffix is an image. A DICOM identifier ends in a number."""
    if path.suffix[1:].isdecimal():
        return has_dicom_header(path)
    return not path.suffix and (has_dicom_header(path) or has_image_header(path))


def _without_masks(folder: Path, names: list[str]) -> list[str]:
    """Leave out the masks unless every file is one, and warn of files that may be masks."""
    masks = masks_among(folder, names)
    if suspects := possible_masks([name for name in names if name not in masks]):
        log.warning(
            "%d files of %s are named as masks of others, but do not look like masks, and so are "
            "used as images: %s. To leave them out, give --pattern or a manifest.",
            len(suspects),
            folder,
            some_of(suspects, 3),
        )
    if not 0 < len(masks) < len(names):
        return names
    log.warning(
        "Leaving out %d files of %s that are masks by their names and their looks: %s. If they "
        "are images, list them in a manifest.",
        len(masks),
        folder,
        some_of(sorted(masks), 3),
    )
    return [name for name in names if name not in masks]


def find_class_folders(root: Path, pattern: str | None = None, kind: str = "class") -> ImageFiles:
    """Find images in one subfolder per class, at any depth inside it."""
    advice = f"Give a folder with one subfolder of images per {kind}, or a manifest saved as CSV."
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}. {advice}")
    files = sorted(files_below(root))
    with_masks = _images_among(root, files, pattern)
    names = _without_masks(root, with_masks)
    loose = [name for name in names if not top_folder(name)]
    names = [name for name in names if top_folder(name)]
    folders = [
        entry.name
        for entry in sorted(root.iterdir())
        if entry.is_dir() and not is_clutter(entry.name) and not _links_to_ancestor(entry)
    ]
    if not folders:
        if loose:
            raise UnlabelledError(f"{root} holds images but no {kind} folders. {advice}")
        raise InputError(f"{root} holds no {kind} folders. {advice}")
    refuse_splits(root, folders, [name for name in files if is_image_name(name)])
    if empty := sorted(set(folders) - set(map(top_folder, with_masks))):
        inside = [name for name in files if top_folder(name) == empty[0]]
        raise InputError(f"The {kind} folder {root / empty[0]} {_why_empty(inside, pattern)}")
    if not names:
        raise InputError(f"The subfolders of {root} hold only masks. {advice}")
    if loose:
        log.warning("In no class folder, and so left out: %s", some_of(loose))
    found = image_files(root, names, [top_folder(name) for name in names])
    if doubt := splits_warning(root, names):
        log.warning("%s", doubt)
    return replace(found, layout_warning=doubt)


def find_split_folders(data: object, pattern: str | None) -> ImageFiles | None:
    """Find images in folders such as `train/CLASS/` and `test/CLASS/`, if there are such."""
    if not is_path(data) or not (root := as_path(data)).is_dir() or annotations_at(root):
        return None
    splits = [x.name for x in root.iterdir() if x.is_dir() and not is_clutter(x.name)]
    if len(set(map(split_in_name, splits)) - {""}) < 2 or not all(map(split_in_name, splits)):
        return None
    if not any(map(is_image_name, files_below(root))):
        return None
    names, classes = list[str](), list[str]()
    for split in splits:
        found = find_class_folders(root / split, pattern)
        names += [f"{split}/{name}" for name in found.names]
        classes += map(top_folder, found.names)
    columns = pd.DataFrame({"split": list(map(top_folder, names))}, names)
    return replace(image_files(root, names, classes), columns=columns)


def _links_to_ancestor(entry: Path) -> bool:
    return entry.parent.resolve().is_relative_to(entry.resolve())


def _why_empty(files: Sequence[str], pattern: str | None) -> str:
    """Return the end of a message that says why a folder with these files has no images."""
    if pattern is not None and any(map(is_image_name, files)):
        return f"holds no images that match --pattern {pattern!r}. Change that, or move it away."
    if all(name.endswith(".json") for name in files) and files:
        return f"holds no images. If {files[0]} has boxes as COCO's JSON, give that as the data."
    if suffixes := sorted({"".join(Path(name).suffixes[-2:]) for name in files} - {""}):
        return (
            f"holds no images, only {some_of(suffixes)} files. Convert them to PNG or TIFF, "
            "read them with a Dataset in Python, or move the folder away."
        )
    return "holds no images. Add some, or move the folder away."


def find_images(root: Path, pattern: str | None = None) -> ImageFiles:
    """Find the images of any folder. Each one's class is its top subfolder, if it is in one."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give a folder of images, or a manifest.")
    if not (names := list_images(root, pattern)):
        raise InputError(f"{root} {_why_empty(list(files_below(root)), pattern)}")
    return image_files(root, names, [top_folder(name) for name in names])
