"""What the values in the masks mean."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, some_of

PRIMITIVES_FILE = "primitives.json"
_MANY_LEVELS = 32  # Anti-aliased edges have more greys than a label map has primitives.


class MaskLegend(NamedTuple):
    """Says what the values in the masks mean, and which primitives decide the class."""

    white: int | None  # the pixel value of white, or None if the masks are label maps
    names: dict[int, str]
    important: Collection[int]


def _read_primitives(path: Path) -> tuple[dict[int, str], set[int]]:
    """Return the primitives' names by number, and the numbers of the important ones."""
    try:
        primitives = json.loads(path.read_bytes())["primitives"]
        names = {int(entry["number"]): str(entry["name"]) for entry in primitives}
        if not all(isinstance(entry["important"], bool) for entry in primitives):
            raise ValueError('"important" must be true or false')
        return names, {int(entry["number"]) for entry in primitives if entry["important"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). It must list `primitives`, each with a "
            "`number`, a `name` and `important`."
        ) from error


def read_legend(
    folder: Path,
    mask_type: str,
    important: Collection[int] | None,
    each: Iterable[set[int]],
    *,
    all_matter: bool = False,
) -> MaskLegend:
    """Work out what the values in the masks mean.

    `each` yields sets of the pixel values in the masks. It is read only if no manifest describes
    them. With `all_matter`, every value but 0 is important by default.
    """
    important = None if important is None else set(np.ravel(list(important)).tolist())
    is_synthetic = folder.name == "components" and (folder.parent / PRIMITIVES_FILE).is_file()
    if is_synthetic and mask_type != "binary":
        names, listed = _read_primitives(folder.parent / PRIMITIVES_FILE)
        require_primitives(important or (), names)
        return MaskLegend(None, names, important or listed)
    levels: set[int] = set().union(*each)
    if levels == {0}:
        raise InputError(f"Every mask in {folder} is empty. Check --masks.")
    mask_type = mask_type_of(levels, folder) if mask_type == "auto" else mask_type
    if mask_type == "binary":
        log.info("Reading %s as black-and-white masks: white is primitive 1", folder)
        require_primitives(important or (), [0, 1])
        return MaskLegend(max(levels), {1: "marked region"}, important or {1})
    log.info("Reading %s as label maps of %s", folder, some_of(sorted(levels), 12))
    if not (important or all_matter) and len(levels - {0}) > 1:
        raise InputError(
            f"The masks hold the primitives {some_of(sorted(levels), 12)}. "
            "Say which of them decide the class, for example --important 1,2."
        )
    require_primitives(important or (), levels)
    return MaskLegend(None, {}, important or levels - {0})


def require_primitives(important: Collection[int], numbers: Collection[int]) -> None:
    """Refuse any important primitive that is not among the `numbers` in the masks."""
    if unknown := sorted(set(important) - set(numbers)):
        raise InputError(
            f"No mask holds the primitive {some_of(unknown)}. They hold "
            f"{some_of(sorted(numbers), 12)}. Correct --important."
        )


def mask_type_of(levels: Collection[int], folder: Path) -> str:
    """Tell label maps from black-and-white masks by the values in all of them."""
    has_white, count = max(levels) == 255, len(levels)
    if has_white and (set(levels) <= {0, 255} or count > _MANY_LEVELS):
        return "binary"
    if not has_white and count <= _MANY_LEVELS:
        return "labels"
    raise InputError(
        f"The masks in {folder} hold the values {some_of(sorted(levels), 8)}, which could be "
        "primitive numbers or shades of grey. Say which with --mask-type labels or binary."
    )
