"""What keeps a comparison from ruling out that the later model is worse."""

from collections.abc import Iterator, Sequence

import numpy as np

from eclad_rapids._formatting import counted, percent
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.comparison.overlap import evenly_spread
from eclad_rapids.errors import quoted
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.windows import resize_labels

FEW_IMAGES = 20

_MANY_CHANGES = 0.1  # as a share of the answers
_ALIKE_FROM, _CLASS_ALIKE_FROM = 0.8, 0.5  # as an IoU
_GRID = (64, 64)


def blind_spots(
    runs: tuple[StoredRun, StoredRun],
    positions: tuple[np.ndarray, np.ndarray],
    audits: Sequence[StoredAudit],
    n_changed: int,
) -> Iterator[str]:
    """Yield a sentence for each. `positions` are those of the shared images in each run."""
    (first, second), n_shared = runs, len(positions[0])
    task, has_masks = second.plan.task, [audit.shortcuts is not None for audit in audits]
    if n_shared < min(FEW_IMAGES, max(run.plan.n_images for run in runs)):
        yield f"The runs share only {counted(n_shared, 'image')}, in which few changes can show."
    if has_masks == [True, False]:
        yield "Only the earlier run was tested with masks. Audit the later one with them too."
    if lost := [name for name in first.plan.class_names if name not in second.plan.class_names]:
        yield f"The later run lacks {quoted(lost)}, so nothing shows how its model does there."
    if task.is_spatial:
        yield from _other_regions(runs, positions, has_masks=has_masks == [True, True])
    is_labelled = task.is_labelled and first.plan.task.is_labelled
    if not is_labelled and n_changed > _MANY_CHANGES * n_shared and has_masks != [True, True]:
        yield (
            f"{percent(n_changed / n_shared)} of the answers have changed. Without labels, "
            "nothing says which model is right."
        )


def _other_regions(
    runs: tuple[StoredRun, StoredRun], positions: tuple[np.ndarray, np.ndarray], *, has_masks: bool
) -> Iterator[str]:
    """Compare what two segmenters or detectors find, and call it, in a sample of the images."""
    sample = evenly_spread(runs[0].classes()[positions[0]])
    old, new = (
        resize_labels(run.rows_of("found_class", rows[sample]), _GRID)
        for run, rows in zip(runs, positions, strict=True)
    )
    if not has_masks and (overlap := _iou(old > 0, new > 0)) < _ALIKE_FROM:
        yield (
            f"What the two models find overlaps with an IoU of only {overlap:.2f}. Without masks "
            "for both runs, nothing says which is right."
        )
        return
    if has_masks:  # They judge where a model finds something, but not what it calls that.
        old, new = (found[(old > 0) & (new > 0)] for found in (old, new))
    old_names, new_names = (run.plan.class_names for run in runs)
    moved = [
        name
        for k, name in enumerate(old_names, start=1)
        if name in new_names
        and _iou(old == k, new == new_names.index(name) + 1) < _CLASS_ALIKE_FROM
    ]
    if moved:
        yield f"The two models mostly disagree on {quoted(moved)}, and nothing says which is right."


def _iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / either) if (either := (first | second).sum()) else 1
