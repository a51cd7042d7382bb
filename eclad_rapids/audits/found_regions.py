"""Where a segmenter or a detector finds its classes, set against concepts and against masks."""

from typing import Any

import numpy as np
from scipy import ndimage

from eclad_rapids.audits.session import AuditSession
from eclad_rapids.audits.worker import AuditWorker

_REACH = 0.04  # of the side. What lies this near to a thing belongs to it, as its edge does.


def share_outside(
    worker: AuditWorker, concept: int, images: np.ndarray, masks: np.ndarray
) -> float:
    """Return how much of a concept typically lies away from where the model finds its class."""
    found = worker.run.found_classes(images) == worker.run.summary.class_to_test(concept)
    reach = _REACH * max(masks.shape[1:])
    pairs = zip(found, masks, strict=True)
    shares = [(ndimage.distance_transform_edt(~own)[mask] > reach).mean() for own, mask in pairs]
    return float(np.median(shares))


def overlap_with_masks(session: AuditSession, marked: np.ndarray) -> dict[str, Any]:
    """Compare all that the model finds with all that the masks of some images mark."""
    parts = session.by_block("Comparing with the masks", _count_pixels, marked, marked)
    shared, union, in_masks = np.sum(parts, axis=0).tolist()
    return {
        "images": len(marked),
        "iou": shared / max(1, union),
        "covered": shared / max(1, in_masks),
    }


def _count_pixels(worker: AuditWorker, block: int, positions: np.ndarray) -> list[int]:
    chosen = worker.in_block(block, positions)
    found = worker.run.found_classes(chosen) >= 0
    marked = np.stack([worker.region.marked(position) for position in chosen])
    return [int(each.sum()) for each in (found & marked, found | marked, marked)]
