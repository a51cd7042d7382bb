"""Finding the ground-truth masks of a run's images."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from eclad_rapids._files import StrPath
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.boxes.drawn_masks import drawn_masks
from eclad_rapids.sources.boxes.formats import annotations_at
from eclad_rapids.sources.masks import MaskFiles, mask_folder, match_masks
from eclad_rapids.sources.tiles import image_names
from eclad_rapids.sources.windows import WHY_UNKNOWN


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
    folder = mask_folder(run.annotations if masks is None else as_path(masks), run.image_root)
    everything = image_names(table["name"], run.plan.preprocessing)
    names, classes = [everything[k] for k in images], run.answers.label_texts(images).tolist()
    sizes, windows = (run.store.read(name)[images] for name in ("image_size", "image_window"))
    if np.isnan(windows).any():
        raise InputError(f"{WHY_UNKNOWN} Transform the masks yourself, and use `validate_masks`.")
    if annotations_at(folder) is not None:
        drawn = drawn_masks(folder, everything, sizes, windows)
        return replace(drawn, files=[drawn.files[k] for k in images])
    images_here = set(everything) if _holds_the_images(folder, run) else set()
    files = match_masks(folder, names, classes, images_here, unmasked, some_suffice=some_suffice)
    return MaskFiles(folder, files, sizes, windows)


def _holds_the_images(folder: Path, run: StoredRun) -> bool:
    """Say whether the run's images are in a folder.

    The first image's content decides, since the data may have moved since the run.
    """
    if run.image_root is None or not (there := run.source(folder)).exists(0):
        return False
    return there.digest(0) == run.store.read("image_digest")[0]
