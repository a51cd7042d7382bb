"""The head that reads each task's output."""

from typing import Any

from eclad_rapids.models import tasks
from eclad_rapids.models.heads import EmbeddingHead, Head, MultiLabelHead, RegressionHead
from eclad_rapids.models.logit_location import LogitLocation
from eclad_rapids.models.spatial_heads import DetectionHead, SegmentationHead

_HEADS: dict[str, Any] = {
    tasks.CLASSIFICATION: Head,
    tasks.MULTILABEL: MultiLabelHead,
    tasks.REGRESSION: RegressionHead,
    tasks.SEGMENTATION: SegmentationHead,
    tasks.DETECTION: DetectionHead,
    tasks.EMBEDDING: EmbeddingHead,
}


def head_for(
    task: tasks.Task,
    outputs: tuple[int, ...],
    location: LogitLocation,
    size: tuple[int, int],
    score: str = "logit",
) -> Head:
    """Return the head of a task whose classes are these outputs. `size` is the input's."""
    extra = {"size": tasks.found_size(size)} if task.is_spatial else {}
    return _HEADS[task.name](outputs=outputs, score=score, location=location, task=task, **extra)
