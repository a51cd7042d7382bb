"""From each image's evidence to the share that lies outside the masks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids.audits.experiments import Evidence
from eclad_rapids.errors import InputError
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.lads.importance import mean_or_zero

_FAINT = 0.25  # of the strongest class's evidence per image
_CARRIES = 0.05  # of a class's evidence


def by_class(found: Sequence[Evidence], images: ImageSource) -> pd.DataFrame:
    if not found:
        raise InputError("No audited image has anything marked in its mask. Check --masks.")
    groups: dict[int, list[Evidence]] = {}
    for image in sorted(found, key=lambda image: image.place):
        groups.setdefault(images.classes[image.place], []).append(image)
    rows = []
    for position, group in groups.items():
        total = np.sum([image.total for image in group])
        outside = mean_or_zero(np.sum([image.outside for image in group], axis=0), total)
        area = np.mean([image.area_outside for image in group], axis=0)
        # By density, since the halo around a shortcut may hold more in all than its source.
        order = np.argsort(-mean_or_zero(outside, area), kind="stable")
        rows.append(
            {
                "class": images.class_names[position],
                "images": len(group),
                "strength": total / len(group),
                "evidence_outside": outside.sum(),
                "area_outside": area.sum(),
                "concepts": order[outside[order] >= _CARRIES].tolist(),
            }
        )
    table = pd.DataFrame(rows)
    table["strength"] = mean_or_zero(table["strength"].to_numpy(), table["strength"].max())
    # A class that is told by the absence of another's feature has only noise to locate.
    return table.assign(judged=table["strength"] >= _FAINT)


def pictures(
    found: Sequence[Evidence], images: ImageSource, positions: np.ndarray
) -> dict[str, tuple[np.ndarray, tuple[str, ...]]]:
    """The store's arrays for the images that have kept their maps."""
    shown = [(image.place, *image.maps) for image in found if image.maps is not None]
    pixels = np.stack([preview(images, index) for index, _, _ in shown])
    size = pixels.shape[1:3]
    maps = (Image.fromarray(evidence.astype(np.float32)) for _, evidence, _ in shown)
    evidence = np.array([full.resize(size[::-1], Image.Resampling.BOX) for full in maps])
    allowed = resize_labels(np.stack([mask for _, _, mask in shown]), size)
    return {
        "image": (positions[[index for index, _, _ in shown]], ("picture",)),
        "pixels": (pixels, ("picture", "y", "x", "colour")),
        "evidence": (evidence, ("picture", "y", "x")),
        "allowed": (allowed.astype(np.uint8), ("picture", "y", "x")),
    }
