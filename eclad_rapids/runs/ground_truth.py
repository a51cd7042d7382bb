"""A run's ground-truth masks: where they are, and what their values mean."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.decoding import digest
from eclad_rapids.images.masks import MaskFiles, mask_folder, mask_type_of, match_masks
from eclad_rapids.images.windows import WHY_UNKNOWN
from eclad_rapids.runs.stored_run import StoredRun

PRIMITIVES_FILE = "primitives.json"


class MaskLegend(NamedTuple):
    """Says what the values in the masks mean, and which primitives decide the class."""

    white: int | None  # the pixel value of white, or None if the masks are label maps
    names: dict[int, str]
    important: Collection[int]


def find_masks(
    run: StoredRun,
    masks: StrPath | None,
    unmasked: Collection[str],
    images: np.ndarray,
    *,
    some_suffice: bool = False,
) -> MaskFiles:
    """Find the mask files of the images at these positions in the run."""
    unmasked = [unmasked] if isinstance(unmasked, str) else unmasked
    if unknown := set(unmasked) - set(run.plan.class_names):
        raise InputError(
            f"--unmasked takes {some_of(run.plan.class_names)}, not {some_of(unknown)}."
        )
    table = run.images()
    folder = mask_folder(None if masks is None else Path(masks), run.image_root)
    chosen = table.iloc[images]
    images_here = set(table["name"]) if _holds_the_images(folder, run, table["name"]) else set()
    names, classes = chosen["name"].tolist(), run.answers.label_texts(images).tolist()
    files = match_masks(folder, names, classes, images_here, unmasked, some_suffice=some_suffice)
    sizes, windows = (run.store.read(name)[images] for name in ("image_size", "image_window"))
    if np.isnan(windows).any():
        raise InputError(f"{WHY_UNKNOWN} Transform the masks yourself, and use `validate_masks`.")
    return MaskFiles(folder, files, sizes, windows)


def _holds_the_images(folder: Path, run: StoredRun, names: Sequence[str]) -> bool:
    """Say whether the run's images are in a folder.

    The first image's content decides, since the data may have moved since the run.
    """
    first = folder / names[0]
    return first.is_file() and digest(first.read_bytes()) == run.store.read("image_digest")[0]


def _read_manifest(path: Path) -> tuple[dict[int, str], set[int]]:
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
        names, listed = _read_manifest(folder.parent / PRIMITIVES_FILE)
        require_known(important or (), names)
        return MaskLegend(None, names, important or listed)
    levels: set[int] = set().union(*each)
    if levels == {0}:
        raise InputError(f"Every mask in {folder} is empty. Check --masks.")
    mask_type = mask_type_of(levels, folder) if mask_type == "auto" else mask_type
    if mask_type == "binary":
        log.info("Reading %s as black-and-white masks: white is primitive 1", folder)
        require_known(important or (), [0, 1])
        return MaskLegend(max(levels), {1: "marked region"}, important or {1})
    log.info("Reading %s as label maps of %s", folder, some_of(sorted(levels), 12))
    if not (important or all_matter) and len(levels - {0}) > 1:
        raise InputError(
            f"The masks hold the primitives {some_of(sorted(levels), 12)}. "
            "Say which of them decide the class, for example --important 1,2."
        )
    require_known(important or (), levels)
    return MaskLegend(None, {}, important or levels - {0})


def require_known(important: Collection[int], numbers: Collection[int]) -> None:
    """Refuse any important primitive that is not among the `numbers` in the masks."""
    if unknown := sorted(set(important) - set(numbers)):
        raise InputError(
            f"No mask holds the primitive {some_of(unknown)}. They hold "
            f"{some_of(sorted(numbers), 12)}. Correct --important."
        )
