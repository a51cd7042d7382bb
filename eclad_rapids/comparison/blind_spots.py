"""What keeps a comparison from ruling out that the later model is worse."""

from collections.abc import Iterator, Sequence

import numpy as np

from eclad_rapids._formatting import counted, percent
from eclad_rapids.audits.results import Audit
from eclad_rapids.comparison.overlap import evenly_spread
from eclad_rapids.images.windows import resize_labels
from eclad_rapids.runs.stored_run import StoredRun

FEW_IMAGES = 20

_MANY_CHANGES, _ALIKE_FROM = 0.1, 0.8  # as a share of the answers, and as an IoU
_GRID = (64, 64)


def blind_spots(
    runs: tuple[StoredRun, StoredRun],
    positions: tuple[np.ndarray, np.ndarray],
    audits: Sequence[Audit],
    n_changed: int,
) -> Iterator[str]:
    """Yield a sentence for each. `positions` are those of the shared images in each run."""
    (first, second), n_shared = runs, len(positions[0])
    task, has_masks = second.plan.task, [audit.shortcuts is not None for audit in audits]
    if n_shared < min(FEW_IMAGES, max(run.plan.n_images for run in runs)):
        yield f"The runs share only {counted(n_shared, 'image')}, in which few changes can show."
    if has_masks == [True, False]:
        yield "Only the earlier run was tested with masks. Audit the later one with them too."
    overlap = _overlap_of_answers(runs, positions) if task.is_spatial else 1
    if overlap < _ALIKE_FROM and has_masks != [True, True]:
        yield (
            f"What the two models find overlaps with an IoU of only {overlap:.2f}. Without masks "
            "for both runs, nothing says which is right."
        )
    is_labelled = task.is_labelled and first.plan.task.is_labelled
    if not is_labelled and n_changed > _MANY_CHANGES * n_shared and has_masks != [True, True]:
        yield (
            f"{percent(n_changed / n_shared)} of the answers have changed. Without labels, "
            "nothing says which model is right."
        )


def _overlap_of_answers(
    runs: tuple[StoredRun, StoredRun], positions: tuple[np.ndarray, np.ndarray]
) -> float:
    """Return the IoU of all that two segmenters or detectors find, in a sample of the images."""
    sample = evenly_spread(runs[0].classes()[positions[0]])
    old, new = (
        resize_labels(run.rows_of("found_class", rows[sample]), _GRID) > 0
        for run, rows in zip(runs, positions, strict=True)
    )
    return float((old & new).sum() / (old | new).sum()) if (old | new).any() else 1
