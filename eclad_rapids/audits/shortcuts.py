"""Summing up the images' evidence: each class's share outside the masks, and pictures of it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids.audits.evidence_outside import Evidence
from eclad_rapids.audits.session import Arrays
from eclad_rapids.errors import InputError
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.lads.importance import mean_or_zero

# A class is judged if its evidence per image is at least this share of the strongest class's.
_MIN_STRENGTH = 0.25
# A concept is listed if its evidence outside the masks is at least this share of the class's total.
_MIN_CONCEPT_SHARE = 0.05


def by_class(found: Sequence[Evidence], images: ImageSource, *, has_noise: bool) -> pd.DataFrame:
    """Return the table that `Audit.shortcuts` describes, with `class` as a column.

    `has_noise` is false if a class with no evidence of its own is known to have maps of zeros.
    """
    if not found:
        raise InputError("No audited image has anything marked in its mask. Check --masks.")
    groups: dict[int, list[Evidence]] = {}
    for image in sorted(found, key=lambda image: image.position):
        groups.setdefault(images.classes[image.position], []).append(image)
    rows = []
    for position, group in groups.items():
        total = np.sum([image.total for image in group])
        outside = mean_or_zero(np.sum([image.outside for image in group], axis=0), total)
        area = np.mean([image.area_outside for image in group], axis=0)
        # Rank by density: the halo around a shortcut may hold more evidence than the shortcut.
        order = np.argsort(-mean_or_zero(outside, area), kind="stable")
        rows.append(
            {
                "class": images.class_names[position],
                "images": len(group),
                "strength": total / len(group),
                "evidence_outside": outside.sum(),
                "area_outside": np.mean([image.share_outside for image in group]),
                "concepts": order[outside[order] >= _MIN_CONCEPT_SHARE].tolist(),
            }
        )
    table = pd.DataFrame(rows)
    table["strength"] = mean_or_zero(table["strength"].to_numpy(), table["strength"].max())
    # A class that the model recognises by the absence of another's feature has no evidence of its
    # own, so its map is only noise.
    strength = table["strength"]
    return table.assign(judged=strength >= _MIN_STRENGTH if has_noise else strength > 0)


def pictures(found: Sequence[Evidence], images: ImageSource) -> Arrays:
    """Return the arrays to store, with their dimensions, for the images that kept their maps."""
    shown = [(image.position, *image.maps) for image in found if image.maps is not None]
    pixels = np.stack([preview(images, index) for index, _, _ in shown])
    size = pixels.shape[1:3]
    maps = (Image.fromarray(evidence.astype(np.float32)) for _, evidence, _ in shown)
    evidence = np.array([full.resize(size[::-1], Image.Resampling.BOX) for full in maps])
    allowed = resize_labels(np.stack([mask for _, _, mask in shown]), size)
    return {
        "image": (np.array([index for index, _, _ in shown]), ("picture",)),
        "pixels": (pixels, ("picture", "y", "x", "colour")),
        "evidence": (evidence, ("picture", "y", "x")),
        "allowed": (allowed.astype(np.uint8), ("picture", "y", "x")),
    }
