"""The *rare groups*, in which a cause points the wrong way: what they hold, and what they lack."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._files import replacing, to_csv
from eclad_rapids._formatting import listed
from eclad_rapids._remote import as_path
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.answers import OTHERS
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.repairs.masked_images import MaskedImages

# A rule of thumb for what a rare group needs: a share of its cause's class, and a least number.
_WANTED_SHARE, _WANTED, _IN_STEPS_OF = 0.25, 30, 10
_MAX_NAMED = 4


def _groups(
    plan: Plan, causes: Sequence[Cause], images: MaskedImages, has: np.ndarray
) -> Iterator[tuple[dict[str, Any], np.ndarray, int]]:
    """Yield each cause's two rare groups, with their images' flags and the size of its class."""
    names = plan.class_names
    for cause, has_it in zip(causes, has.T, strict=True):
        is_cued, own = images.are_of(plan.task, cause.cued_class), names[cause.cued_class]
        rest = names[1 - cause.cued_class] if plan.task.are_opposites(len(names)) else OTHERS
        for name, flags, with_it in ((own, is_cued, False), (rest, ~is_cued, True)):
            row = {"class": name, "cause": cause.label, "has_it": with_it}
            yield row, flags & (has_it == with_it), int(is_cued.sum())


def to_collect(
    plan: Plan, causes: Sequence[Cause], images: MaskedImages, has: np.ndarray
) -> list[dict[str, Any]]:
    """Return the entries that `Repair.to_collect` describes, from the images for training."""
    found = []
    for row, flags, size in _groups(plan, causes, images, has):
        if (lacking := max(_WANTED, _WANTED_SHARE * size) - flags.sum()) > 0:
            more = _IN_STEPS_OF * math.ceil(lacking / _IN_STEPS_OF)
            found.append(row | {"images": int(flags.sum()), "more": more})
    return found


def _words(row: Mapping[str, Any]) -> str:
    return f"{'with' if row['has_it'] else 'without'} {row['cause']}"


def collection_sentence(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return "Collect more images of every class, since no group is rare."
    names = (each["class"] if each["class"] == OTHERS else f"“{each['class']}”" for each in rows)
    parts = [
        f"about {row['more']:,} more images of {name} {_words(row)}"
        for row, name in zip(rows, names, strict=True)
    ]
    return f"Collect {listed(parts[:_MAX_NAMED])}."


def write_rare_groups(
    path: Path,
    plan: Plan,
    causes: Sequence[Cause],
    parts: Mapping[str, tuple[MaskedImages, np.ndarray]],
) -> Path | None:
    """Write a manifest of each split's images in the rare groups, unless none of them is a file."""
    tables = []
    for split, (images, has) in parts.items():
        source, groups = images.source, list(_groups(plan, causes, images, has))
        is_rare = np.any([flags for _, flags, _ in groups], axis=0) & (source.location is not None)
        positions = images.positions[is_rare]
        labels = {"label": np.take(source.class_names, source.classes[positions])}
        if source.labels is not None:
            titles = plan.task.targets or plan.class_names
            labels = dict(zip(titles, source.labels[positions].astype(float).T, strict=True))
        words = [
            "; ".join(_words(row) for row, flags, _ in groups if flags[image])
            for image in np.flatnonzero(is_rare)
        ]
        paths = [str(as_path(source.address(position)).absolute()) for position in positions]
        tables.append(pd.DataFrame({"path": paths, **labels, "split": split, "rare_group": words}))
    if not (tables := [each for each in tables if len(each)]):
        path.unlink(missing_ok=True)  # It would be of an earlier repair.
        return None
    with replacing(path) as partial:
        partial.write_text(to_csv(pd.concat(tables)), encoding="utf-8")
    return path
