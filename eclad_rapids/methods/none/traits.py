"""What the rest of the package needs to know about a run with no model."""

import numpy as np

from eclad_rapids.pipeline.traits import ConceptScores, Traits

TRAITS = Traits(
    title="no method",
    importance_note="",
    read_scores=lambda _store, _class_names, presence: ConceptScores(np.zeros(presence.shape), {}),
    takes_any_task=True,
    overlapping=False,
    captured=("labels", "pixel_count"),
    stages={},
)
