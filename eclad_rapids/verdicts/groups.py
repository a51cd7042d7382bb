"""Where a cause is: its share of each class, and how the model does with it and without it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eclad_rapids.runs.stored_run import StoredRun

_MAX_CLASSES = 10  # beyond which those that a cause is not about are taken together
_MAX_RARE = 50


class Presence(NamedTuple):
    """Holds the positions of the images in which a cause was sought, and whether each has it."""

    images: np.ndarray
    has: np.ndarray


def where_it_is(run: StoredRun, presence: Presence | None, own: Sequence[str]) -> dict[str, Any]:
    """Return the `share`, `groups` and `rare_images` of a cause of the `own` classes."""
    if presence is None:
        return {"share": None, "groups": [], "rare_images": []}
    (images, has), names = presence, run.plan.class_names
    labels = run.groups()[images]
    counts, sizes = labels[np.flatnonzero(has)].sum(axis=0), labels.sum(axis=0)
    share = {names[k]: float(counts[k] / sizes[k]) for k in np.flatnonzero(counts)}
    if not (run.plan.task.is_labelled and run.plan.task.has_model):
        return {"share": share, "groups": [], "rare_images": []}

    listed = names if len(names) <= _MAX_CLASSES else own
    columns = labels[:, [names.index(name) for name in listed]].toarray().T > 0
    members: dict[str | None, np.ndarray] = dict(zip(listed, columns, strict=True))
    members[None] = ~columns.any(axis=0)
    is_wrong, groups, is_rare = run.is_wrong()[images], [], np.zeros(len(images), bool)
    for name, is_member in members.items():
        for has_it in (True, False) if is_member.any() else ():
            group = is_member & (has == has_it)
            accuracy = float(1 - is_wrong[group].mean()) if group.any() else None
            # In these the cause points the wrong way.
            rare = has_it != (name in own) and 2 * int(group.sum()) <= int(is_member.sum())
            row = {"class": name, "has_it": has_it, "images": int(group.sum())}
            groups.append(row | {"accuracy": accuracy, "is_rare": rare})
            is_rare |= group & rare
    chosen = images[is_rare][np.argsort(~is_wrong[is_rare], kind="stable")][:_MAX_RARE]
    rare_images = run.rows_of("image_name", chosen).tolist() if len(chosen) else []
    return {"share": share, "groups": groups, "rare_images": rare_images}
