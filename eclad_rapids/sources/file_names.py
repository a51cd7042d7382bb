"""Listing the files below a folder, and telling images from other files by name."""

import os
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from eclad_rapids._progress import log
from eclad_rapids._remote import RemotePath
from eclad_rapids.errors import InputError

_READABLE = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "bmp", "gif", "webp", "jp2", "avif"),
    *("pgm", "ppm", "pbm", "pnm"),
    *("dcm", "dicom", "ima"),
}
# These count as images, so that reading one gives an error that names it and none is just skipped.
_UNREADABLE = {"heic", "heif", "nii", "svs", "exr", "dng", "cr2", "nef", "jxl"}
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "dicomdir"}


def is_clutter(name: str) -> bool:
    """Say whether a file or folder is hidden, or is one that a system leaves behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def is_image_name(name: str) -> bool:
    suffix = name.rpartition(".")[2].lower()
    return suffix in _READABLE or suffix in _UNREADABLE


def without_suffix(name: str) -> str:
    """Return a name without its suffix. The last number of a DICOM identifier is none."""
    stem, _, suffix = name.rpartition(".")
    return stem if stem and not (suffix.isdecimal() or "/" in suffix) else name


def matches(path: str, pattern: str | None) -> bool:
    """Apply `--pattern` to a file's name, or to the end of its path if the pattern has a slash."""
    if pattern is None:
        return True
    path, pattern = path.lower(), pattern.lower()
    if "/" in pattern:
        return fnmatchcase(f"/{path}", f"*/{pattern}")
    return fnmatchcase(path.rpartition("/")[2], pattern)


def report_pattern(pattern: str | None, kept: int, total: int) -> None:
    if kept < total:
        log.info("--pattern %r leaves out %d of %d images", pattern, total - kept, total)


def files_below(folder: Path) -> Iterator[str]:
    """Yield the relative paths of all files that are not an operating system's clutter."""

    if isinstance(folder, RemotePath):
        yield from folder.files(is_clutter)
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for parent, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        inside = Path(parent).relative_to(folder)
        subfolders[:] = [
            name
            for name in subfolders
            if not (is_clutter(name) or _is_redundant_link(folder, inside / name))
        ]
        prefix = "".join(f"{part}/" for part in inside.parts)
        yield from (prefix + name for name in files if not is_clutter(name))


def stamp_of(file: Path) -> object:
    """Return facts that are quick to get and change if a file does, or None if there are none."""
    if isinstance(file, RemotePath):
        facts = {name.lower(): value for name, value in file.facts().items()}
        return facts.get("etag")
    status = file.stat()
    if time.time() - max(status.st_mtime, status.st_ctime) < _CLOCK_TICK_SECONDS:
        return None  # A second change within the same tick would leave no trace.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_redundant_link(root: Path, subfolder: Path) -> bool:
    """Say, and warn, if a subfolder is a link to files that a walk from `root` reaches anyway."""
    link = root / subfolder
    if not link.is_symlink():
        return False
    target = link.resolve()
    above = [(root / parent).resolve() for parent in subfolder.parents]
    is_loop = any(folder.is_relative_to(target) for folder in above)
    # A link at the top is a class or a folder of masks, and may well share another's files.
    is_alias = len(above) > 1 and any(
        target.is_relative_to(folder) and not any(map(is_clutter, target.relative_to(folder).parts))
        for folder in above
    )
    if is_loop or is_alias:
        log.warning("Not following the link %s, since %s is read once already.", link, target)
    return is_loop or is_alias
